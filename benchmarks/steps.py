"""The milliseconds of a step of 1 to 8 tokens, and of one draft step, taken in turns.

    python -m benchmarks.steps MODEL [--draft MODEL]

A step of several tokens is one that checks a draft: it gives every token's logits, and saves every
recurrent state. With no `--draft`, the draft step is that of the model's own prediction head.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from inferry.backends.base import Chunk, Drafter, TextBackend
from inferry.backends.choice import open_model
from inferry.backends.draft_files import open_draft
from inferry.backends.native.backend import NativeBackend
from inferry.core.cache_layout import DRAFT_OPENING, MOST_STEP_TOKENS
from inferry.core.limits import Limits
from inferry.core.options import ModelOptions
from inferry.engine.cache.manager import CacheManager
from inferry.engine.sequence import Sequence
from inferry.system import host

MOST_TOKENS = 8


class Stepped:
    """A model with one text in its cache, which each step lengthens by one token."""

    def __init__(self, model: TextBackend | Drafter, pages: int, length: int) -> None:
        self._model = model
        self._rng = random.Random(0)
        self._cache = CacheManager(model.cache_layout, pages)
        self._sequence = Sequence(self._random_tokens(length + 1), [], prompt_length=length)
        self._cache.reuse_prefix(self._sequence, 0)
        while (start := self._sequence.computed) < length:
            end = min(length, start + MOST_STEP_TOKENS)
            self._model.forward([self._chunk(start, end, 0)._replace(logit_positions=[])])
            self._sequence.computed = end
            self._cache.commit(self._sequence)

    def seconds(self, tokens: int, state_size: int) -> float:
        """With a `state_size`, the step also gives its final states."""
        start = self._sequence.computed
        chunk = self._chunk(start, start + 1, tokens - 1)
        if state_size:
            chunk = chunk._replace(hidden_out=np.zeros((tokens, state_size), np.float32))
        began = time.perf_counter()
        self._model.forward([chunk])
        seconds = time.perf_counter() - began
        self._sequence.computed = start + 1
        self._cache.commit(self._sequence)
        self._sequence.tokens += self._random_tokens(1)
        return seconds

    def _chunk(self, start: int, end: int, drafted: int) -> Chunk:
        assert self._cache.reserve(self._sequence, end, drafted)
        for source, target in self._cache.take_copies():
            self._model.copy_page(source, target)
        tokens = self._sequence.tokens[start:end] + self._random_tokens(drafted)
        width = getattr(self._model, "hidden_size", 0)
        return Chunk(
            tokens,
            start,
            range(start, end + drafted),
            self._cache.page_tables(self._sequence),
            self._cache.state_ends(self._sequence),
            hidden_in=np.ones((len(tokens), width), np.float32) if width else None,
        )

    def _random_tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(self._model.vocab_size), k=count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--quant")
    parser.add_argument("--kv")
    parser.add_argument("--prompt", type=int, default=128, help="Tokens before the first step.")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    values = {name: getattr(arguments, name) for name in ("draft", "quant", "kv")}
    options = ModelOptions.of(arguments.model, values | {"backend": "native"})
    checkpoint, _ = open_model(options, id)
    backend = NativeBackend(checkpoint, options, Limits(), open_draft(checkpoint, options, id))
    longest = arguments.prompt + (arguments.rounds + 2) * MOST_TOKENS
    pages = 3 * backend.cache_layout.pages_to_run(longest)  # With room for each drafted state.
    backend.load(pages, host.usable_cores(), id)

    drafter = backend.drafter
    state_size = drafter.hidden_size if drafter else 0
    model = Stepped(backend, pages, arguments.prompt)
    steps: dict[str, Callable[[], float]] = {
        str(count): partial(model.seconds, count, state_size) for count in range(1, MOST_TOKENS + 1)
    }
    if drafter:
        drafting = Stepped(drafter, drafter.cache_pages, min(arguments.prompt, DRAFT_OPENING))
        steps["One draft token"] = partial(drafting.seconds, 1, state_size)
    rounds = [[step() for step in steps.values()] for _ in range(arguments.rounds + 1)]
    medians = [
        statistics.median(each[1:]) for each in zip(*rounds, strict=True)
    ]  # The first warms.
    print(f"{options.source}: {backend.precision}, {backend.instruction_set}, median milliseconds")
    print("| Tokens |", " | ".join(steps), "|")
    print("|---" * (len(steps) + 1) + "|")
    print("| Step |", " | ".join(f"{1000 * each:.1f}" for each in medians), "|")


if __name__ == "__main__":
    main()
