"""The torch backend under an engine in this process."""

import numpy as np
import torch

from inferry.backends.base import BackendState, Chunk
from inferry.backends.torch.text import TorchBackend
from inferry.chat.model import TextModel
from inferry.checkpoints.folder import Checkpoint
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.core.reports import Finished
from inferry.core.requests import GenerateRequest, TextPrompt
from inferry.core.sampling import Sampling
from inferry.engine.engine import Engine
from tests.support import PROSE, twins

PROMPTS = [
    (PROSE[:80], 12),
    ("Hi there", 5),
    ("One, two, three,", 10),
]  # With their replies' lengths.


class Bench:
    """An engine in this process, which spares each twin a worker's import of PyTorch."""

    def __init__(self, folder, blocks=64, **options):
        checkpoint = Checkpoint(str(folder), folder)
        options = ModelOptions(source=str(folder), **options)
        self.backend = TorchBackend(checkpoint, options, Limits())
        self.backend.load(blocks, 1, id)
        self._model = TextModel(checkpoint, options, self.backend, 512, Limits(), None)
        self.tokens, self.failures, self.steps = {}, {}, []
        self.engine = Engine(self.backend, blocks, self._hear, id)

    def _hear(self, step_reports):
        self.steps += step_reports.steps
        for key, report in step_reports.reports:
            if isinstance(report, Finished):
                self.failures[key] = report.failure
            self.tokens.setdefault(key, []).extend(getattr(report, "tokens", []))

    def add(self, key, prompt, count):
        sampling = Sampling(temperature=0, max_tokens=count, ignore_eos=True)
        request = GenerateRequest(prompts=[TextPrompt(prompt)], sampling=sampling, loop_guard=False)
        self.engine.add(key, 1, self._model.prepare_generation(request).runs)
        self.engine.step()

    def finish(self):
        while self.engine.step():
            pass


@torch.no_grad()
def assert_same_as(reference, bench, folder, generates=True):
    """Compares a prompt's logits in three chunks, and the replies of sequences that run together.

    The reference is a model of transformers. It runs without a cache, and also `generates`.
    """

    def logits(tokens):
        return reference(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()

    tokens, state = list(range(20, 60)), BackendState()
    rows = [
        bench.backend.forward([Chunk(tokens[a:b], a, range(a, b), state=state)])
        for a, b in [(0, 27), (27, 28), (28, 40)]
    ]
    np.testing.assert_allclose(np.concatenate(rows), logits(tokens), rtol=0, atol=0.005)

    for key, (prompt, count) in enumerate(PROMPTS):
        bench.add(key, prompt, count)
    bench.finish()
    assert not any(bench.failures.values()), bench.failures
    for key, (prompt, count) in enumerate(PROMPTS):
        tokens, reply = twins.reference_tokenizer(folder).encode(prompt), bench.tokens[key]
        assert reply == logits(tokens + reply)[-count - 1 : -1].argmax(-1).tolist(), "uncached"
        if generates:
            output = reference.generate(
                input_ids=torch.tensor([tokens]),
                attention_mask=torch.ones(1, len(tokens), dtype=torch.long),
                max_new_tokens=count,
                do_sample=False,
                eos_token_id=None,
                forced_eos_token_id=None,
            )
            assert reply == output[0, len(tokens) :].tolist(), "generated"
