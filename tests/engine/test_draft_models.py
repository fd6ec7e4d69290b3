"""No drafter changes a reply. Most tests run a worker's whole runtime in this process."""

import random
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from PIL import Image

from inferry.api import inputs
from inferry.backends.choice import open_model
from inferry.backends.draft_files import open_draft
from inferry.core.events import Update
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Finished
from inferry.engine.speculation.cost import StepCost
from inferry.engine.speculation.hit_rates import HitRates
from inferry.service.job_output import gather
from inferry.service.runtimes import Opened, Services, make_runtime
from inferry.service.wire import Grant
from tests.support import PROSE, heads
from tests.support.families import FAMILIES

CONTEXT = 512
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "boolean"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
# Each request takes one from each list.
SAMPLING = [{"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 1, "top_k": 5}]
PENALTIES = [{}, {"repetition_penalty": 1.3}, {"presence_penalty": 1, "frequency_penalty": 0.5}]
SHAPES = [
    {"ignore_eos": True, "logprobs": 3},
    {"stop": ["e t", "th", "\n"], "logprobs": 0},
    {"regex": "[ab]{30}", "logprobs": 1},
    {"json_schema": {"type": "array", "items": PARAMETERS, "minItems": 2}},
    {"tools": TOOLS, "tool_choice": "required"},
    {"n": 3, "logit_bias": {70: 12, 71: 12}},
]


class Worker:
    """A model's runtime, which the test steps."""

    def __init__(self, source, **values):
        options = ModelOptions.of(source, values | {"disk_cache": False})
        checkpoint, choice = open_model(options, id)
        draft = open_draft(checkpoint, options, id)
        self.runtime = make_runtime(Opened(checkpoint, choice, options, Limits(), draft))
        self._woken = threading.Event()
        self._updates = defaultdict(list)
        self.finished = {}
        services = Services(self._hear, id, self._woken.set, ThreadPoolExecutor(4))
        pages = 2 * self.runtime.needs.cache.pages_to_keep(CONTEXT)
        self.engine, _ = self.runtime.load(Grant(CONTEXT, pages, 1, 0), services)

    def replies(self, requests):
        """Runs them together."""
        keys = range(len(self.finished), len(self.finished) + len(requests))
        for key, request in zip(keys, requests, strict=True):
            self.runtime.prepare(request).begin(key)
        while len(self.finished) < keys.stop:
            self._woken.clear()
            if not self.engine.step():
                self._woken.wait(0.01)
        replies = [
            gather(self._updates[key], each.n) for key, each in zip(keys, requests, strict=True)
        ]
        for choice in (choice for reply in replies for choice in reply):  # A call's id is random.
            choice.tool_calls = [(call.name, call.arguments) for call in choice.tool_calls]
        return replies

    def _hear(self, step_reports):
        for key, report in step_reports.reports:
            if isinstance(report, Update):
                self._updates[key].append(report)
            elif isinstance(report, Finished):
                assert not report.failure, report.failure.message
                self.finished[key] = report


@pytest.fixture
def guesses(monkeypatch):
    """Counts the drafter's right and wrong guesses. The policy's costs ignore the clock."""
    counts = Counter()
    record = HitRates.record

    def counting(self, confidence, *, right):
        counts[right] += 1
        record(self, confidence, right=right)

    monkeypatch.setattr(HitRates, "record", counting)
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    return counts


def random_request(rng, shape, sees):
    start = rng.choice([0, 0, rng.randrange(20000)])  # Some prompts share their opening.
    options = rng.choice(SAMPLING) | rng.choice(PENALTIES) | shape
    options |= {"seed": rng.randrange(2**31), "max_tokens": rng.randint(25, 60)}
    if sees:
        pixels = np.random.default_rng(options["seed"]).integers(0, 256, (40, 50, 3), np.uint8)
        options |= {"images": [Image.fromarray(pixels)], "detail": "low"}
    return inputs.generate_request(PROSE[start : start + rng.randint(5, 500)], options)


def without_drafts(request):
    sampling = msgspec.structs.replace(request.sampling, drafts=False)
    return msgspec.structs.replace(request, sampling=sampling)


def check_replies(guesses, main, draft, sees=False, **options):
    plain = Worker(main, draft="none", **options)
    drafting = Worker(main, draft=draft, **options)
    policy = drafting.engine._drafts
    policy.step_cost.reading = 1.0  # As for a large model, so that drafts pay.
    rng = random.Random(0)
    shapes = [shape for shape in SHAPES if not (sees and "tools" in shape)] * 2
    rng.shuffle(shapes)
    requests = [random_request(rng, shape, sees) for shape in shapes]
    for first, end in [(0, 1), (1, 2), (2, 5), (5, None)]:
        batch = requests[first:end]
        assert drafting.replies(batch) == plain.replies([*map(without_drafts, batch)])
        if first == 1:
            drafting.engine.trim()
            drafting.runtime.backend.trim()

    assert policy.model, "the drafter failed"
    assert min(guesses[True], guesses[False]) > 10, guesses
    drafted = sum(each.drafted_tokens for each in drafting.finished.values())
    accepted = sum(each.accepted_tokens for each in drafting.finished.values())
    assert 0 < accepted < drafted
    assert not any(each.drafted_tokens for each in plain.finished.values())
    assert "draft output head" in drafting.runtime.backend.take_profile()


# Where the two are one twin, the draft model has it in 8 bits, and so is often right.
@pytest.mark.parametrize(
    ("main", "draft", "kv"),
    [
        ("gemma3", "gemma3", "q8"),  # Windows.
        ("qwen3_5_moe", "qwen3_5_moe", "q16"),  # Recurrent layers and experts.
        ("granite", "lfm2", "f32"),
    ],
)
def test_a_draft_model(guesses, tmp_path, main, draft, kv):
    folders = {name: FAMILIES[name].save(tmp_path / name) for name in {main, draft}}
    check_replies(guesses, folders[main], folders[draft], quant="f32", kv=kv)


def test_a_model_that_sees(guesses, seeing, tiny):
    check_replies(guesses, seeing, tiny, sees=True)


def test_a_prediction_head(guesses, tmp_path):
    check_replies(guesses, heads.save(tmp_path, "qwen3_5").twin, None)


def test_in_a_worker_the_clock_decides_and_still_no_reply_changes(session, tmp_path):
    model = session.text(heads.save(tmp_path, "qwen3_5").twin, threads=1)
    prompts = [PROSE[: 50 * count] for count in range(1, 5)]
    for sampling, shape in zip(SAMPLING, SHAPES, strict=False):
        options = sampling | shape | {"seed": 3, "max_tokens": 40}
        on = model.generate(prompts, **options)
        off = model.generate(prompts, **options, drafts=False)
        assert [each.choices for each in on] == [each.choices for each in off]
    info = model.load()
    assert (info.draft, info.kv) == ("prediction head", "q16")
