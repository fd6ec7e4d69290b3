"""Measures a text model's speed through the same path that every request takes."""

import random
import statistics
import time
from collections.abc import Callable
from functools import reduce

import msgspec

from inferry.api.session import Session, supervisor_of
from inferry.api.text import TextModel
from inferry.core.errors import ContextLengthError
from inferry.core.requests import ProfileRequest
from inferry.core.results import Cost, Profile


class Phase(msgspec.Struct, frozen=True):
    """The measured speed of a prefill or a decode."""

    tokens: int
    tokens_per_second: float  # The median.
    runs: list[float]
    bytes_per_second: float  # Of weights and cache, as the native backend counts them.
    costs: dict[str, Cost]  # Of all the runs, by op.


class Meter:
    """Times one model's prefill and decode, on prompts of random tokens."""

    def __init__(self, session: Session, model: TextModel) -> None:
        self._supervisor = supervisor_of(session)
        self._model = model
        self.info = model.load()
        model.generate(self._prompt(1), max_tokens=1)  # Brings the mapped weights in.

    def prefill(self, tokens: int, runs: int) -> Phase:
        return self._measure(tokens, runs, lambda: self._prompt(tokens), max_tokens=1)

    def decode(self, tokens: int, depth: int, streams: int, runs: int) -> Phase:
        if depth + tokens >= self.info.context:
            raise ContextLengthError(
                f"{depth} + {tokens} tokens do not fit the context of {self.info.context}"
            )

        def prompt() -> list[int]:
            # Whole blocks, so that the timed request finds all but its last token in the cache.
            context = self._prompt(depth - depth % 32 + 1)
            self._model.generate(context, max_tokens=1)
            return context

        return self._measure(tokens * streams, runs, prompt, max_tokens=tokens, n=streams)

    def _prompt(self, tokens: int) -> list[int]:
        return random.choices(range(self.info.vocab_size), k=tokens)

    def _measure(
        self,
        tokens: int,
        runs: int,
        make_prompt: Callable[[], list[int]],
        max_tokens: int,
        n: int = 1,
    ) -> Phase:
        times: list[float] = []
        by_op: dict[str, Cost] = {}
        for _ in range(runs):
            prompt = make_prompt()
            self._take_profile()
            start = time.perf_counter()
            self._model.generate(
                prompt,
                max_tokens=max_tokens,
                n=n,
                temperature=1,
                ignore_eos=True,
                drafts=False,
                cache_prompt=False,
            )
            times.append(time.perf_counter() - start)
            for op, cost in self._take_profile().items():
                by_op[op] = by_op.get(op, Cost()).plus(cost)
        native = reduce(Cost.plus, by_op.values(), Cost())
        by_op["Python and sampling"] = Cost(sum(times) - native.seconds)
        speeds = [tokens / seconds for seconds in times]
        return Phase(tokens, statistics.median(speeds), speeds, native.bytes / sum(times), by_op)

    def _take_profile(self) -> dict[str, Cost]:
        job = self._supervisor.submit(self._model.name, ProfileRequest())
        job.wait()
        return job.answer_as(Profile).costs
