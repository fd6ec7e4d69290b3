"""The engine steps until a short chat's first token, beside the worst that the limits allow.

The engine runs in this process, so that a chat can arrive between any two steps. Each chat is new
to the cache from its first word on.
"""

import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec

from benchmarks import common
from inferry.api import inputs
from inferry.backends.choice import open_model
from inferry.core.events import Update
from inferry.core.limits import MOST_SEQUENCES, Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Finished, StepReports
from inferry.core.requests import check_request
from inferry.service.budget import Budget
from inferry.service.runtimes import Opened, Services, make_runtime
from inferry.system import host
from tests.support import PROSE

MOST_STEPS = 4
LIMITS = Limits()
ENDLESS = {"ignore_eos": True, "temperature": 1, "loop_guard": False}


class Bench:
    """A worker's runtime, stepped by hand."""

    def __init__(self, name: str, cache_tokens: int | None) -> None:
        options = ModelOptions.of(name, {"cache_tokens": cache_tokens, "disk_cache": False})
        self._runtime = make_runtime(Opened(*open_model(options, id), options, LIMITS))
        budget = Budget(host.usable_memory(), id)
        grant = budget.plan(name, self._runtime.needs, options, host.usable_cores())
        self._woken = threading.Event()
        services = Services(self._hear, id, self._woken.set, ThreadPoolExecutor(MOST_SEQUENCES))
        self.engine, self.info = self._runtime.load(grant, services)
        self._keys = itertools.count(1)
        self.steps = 0
        self.begun: set[int] = set()  # The jobs that have had a token.
        self.ended: set[int] = set()

    def add(self, prompts: list, **options: object) -> int:
        request = inputs.generate_request(prompts[0], options)
        request = msgspec.structs.replace(
            request, prompts=[inputs.prompt_of(each, {}) for each in prompts]
        )
        check_request(request, LIMITS)
        key = next(self._keys)
        self._runtime.prepare(request).begin(key)
        return key

    def step(self) -> None:
        self._woken.clear()
        if not self.engine.step():
            self._woken.wait(0.05)

    def first_token(self) -> tuple[int, float]:
        """The steps and the seconds that a short chat waits."""
        messages = [
            {"role": "system", "content": f"Visit {self.steps}: you are a helpful assistant."},
            {"role": "user", "content": "What is the capital of France? Answer in one sentence."},
        ]
        key = self.add([messages], max_tokens=2, ignore_eos=True)
        steps, start = self.steps, time.perf_counter()
        while key not in self.begun:
            self.step()
        waited = self.steps - steps, time.perf_counter() - start
        while key not in self.ended:
            self.step()
        return waited

    def _hear(self, step_reports: StepReports) -> None:
        self.steps += len(step_reports.steps)
        for key, report in step_reports.reports:
            if isinstance(report, Update) and report.tokens:
                self.begun.add(key)
            if isinstance(report, Finished):
                assert not report.failure, report.failure.message
                self.ended.add(key)


def largest_schema() -> dict:
    """Fields of many choices each, up to the limit on a grammar's length."""
    fields = {}
    characters = 0
    while True:
        number = len(fields)
        field = {"enum": [f"choice {number}.{each} of a very long list" for each in range(250)]}
        characters += len(json.dumps(field)) + 32
        if characters > LIMITS.grammar_characters:
            return {"type": "object", "properties": fields, "required": list(fields)}
        fields[f"field {number}"] = field


def main() -> None:
    arguments = common.parser(__doc__)
    arguments.add_argument("--cache-tokens", type=int, help="The context is no longer than this.")
    arguments.add_argument("--every", type=int, default=8, help="Steps between two chats.")
    options = arguments.parse_args()
    common.describe_machine()
    bench = Bench(options.model, options.cache_tokens)
    context = bench.info.context
    full = [100 + ord(letter) for letter in PROSE[: context - 64]]  # It leaves room for a reply.
    question = [{"role": "user", "content": "Fill in the form."}]
    many = [[number, *full[:200]] for number in range(LIMITS.prompts)]
    schema = {"json_schema": largest_schema(), "temperature": 1, "loop_guard": False}
    neighbours = {
        "a full-context prompt": ([full], ENDLESS),
        "the largest n": ([question], ENDLESS | {"n": LIMITS.n}),
        "the most prompts": (many, ENDLESS),
        "the largest schema": ([question], schema),
        "a full context, the largest n and schema": ([full[1:]], schema | {"n": LIMITS.n}),
    }
    print(f"A context of {context} tokens. Chats arrive through each prefill and its decoding.")
    worst = 0
    for name, (prompts, settings) in neighbours.items():
        key = bench.add(prompts, **settings)
        waits = []
        while_decoding = 0
        while while_decoding < options.runs and key not in bench.ended:
            if key in bench.begun:
                while_decoding += 1
            for _ in range(options.every):
                bench.step()
            waits.append(bench.first_token())
        bench.engine.cancel(key)
        bench.engine.trim()
        steps, seconds = zip(*waits, strict=True)
        worst = max(worst, *steps)
        print(
            f"{name}: {len(waits)} chats waited {common.spread(steps, 0)} steps, "
            f"{common.spread(seconds)} s",
            flush=True,
        )
    assert worst <= MOST_STEPS


if __name__ == "__main__":
    main()
