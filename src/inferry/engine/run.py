"""A sequence together with whatever reads its logits."""

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.backends.base import BackendState, Logits, Media
from inferry.core.reports import LogitsRow, Report
from inferry.engine.sequence import Sequence
from inferry.engine.tiles import Placed


class EncodedPrompt(NamedTuple):
    """A prompt as tokens, with its images."""

    tokens: NDArray[np.int32]
    text: str | None  # None for a prompt of token ids.
    tiles: list[Placed]
    media: Media | None = None


class Run(ABC):
    """One sequence of a job, and what is done with its logits: a choice, or raw logits.

    It asks for logits by adding to its sequence's `logit_positions`, and the engine hands them to
    `accept`. Each method yields the reports that go to the job's caller.
    """

    done = False
    counts_prompt = True  # Of a prompt's several choices, only one counts toward usage.
    keeps_cache = True
    # How long the disk may keep what it computes. None is as long as the limit allows.
    disk_cache_seconds: float | None = 0
    pending: Future[Any] | None = None  # Work in another thread, after which comes `resume`.

    def __init__(self, prompt: EncodedPrompt, logit_positions: Iterable[int]) -> None:
        self.sequence = Sequence(
            prompt.tokens.tolist(),
            list(logit_positions),
            prompt.tiles,
            BackendState(prompt.media),
            prompt_length=len(prompt.tokens),
        )

    def start(self) -> Iterator[Report]:
        yield from ()

    @abstractmethod
    def accept(self, positions: abc.Sequence[int], logits: Logits) -> Iterator[Report]:
        """Takes a row for each position. It may change the rows, and must not keep them."""

    def resume(self) -> Iterator[Report]:
        yield from ()


class LogitsRun(Run):
    """Hands on raw logits, a step's worth at a time."""

    def __init__(self, prompt: EncodedPrompt, positions: list[int]) -> None:
        self._rows: dict[int, list[int]] = {}
        for row, position in enumerate(positions):
            self._rows.setdefault(position, []).append(row)
        super().__init__(prompt, sorted(self._rows))

    def accept(self, positions: abc.Sequence[int], logits: Logits) -> Iterator[Report]:
        for position, row in zip(positions, logits, strict=True):
            yield LogitsRow(self._rows[position], row.tobytes())
        self.done = not self.sequence.logit_positions
