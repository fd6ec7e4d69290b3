"""What an engine says about its jobs. The service turns these into events and statistics."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from inferry.core.errors import Failure, InferryError
from inferry.core.events import Update
from inferry.core.images import FinishedImage, StageUpdate
from inferry.core.results import Answer

# A job's key is its rank: the lowest goes first. Those of background jobs begin here.
BACKGROUND_KEYS = 2**48

log = logging.getLogger("inferry")


def failure_of(error: BaseException) -> Failure:
    """The error as a record. If nobody raised it on purpose, its traceback goes to the log."""
    if not isinstance(error, InferryError | MemoryError):
        log.error("unexpected error", exc_info=error)
    return Failure.of(error)


def is_background(key: int) -> bool:
    return key >= BACKGROUND_KEYS


class Accepted(msgspec.Struct, frozen=True, tag=True):
    """The request is valid for this model, and waits for its turn."""

    prompt_tokens: int
    held_bytes: int = 0  # What the worker keeps for it meanwhile: its images, its vectors.
    seconds: float = 0.0  # That tokenizing took.
    # The parts of its tools' schemas that are not enforced, each named as a header can carry it.
    unenforced: list[str] = []


class Scheduled(msgspec.Struct, frozen=True, tag=True):
    """One prompt's prefill begins."""

    cached_tokens: int


class Borrowed(msgspec.Struct, frozen=True, tag=True):
    """From now on, the job needs this much more memory beyond its worker's share, or less."""

    size: int
    what: str


class LogitsShape(msgspec.Struct, frozen=True, tag=True):
    """The shape of the logits that a job will send, row by row."""

    tokens: list[int]  # The whole prompt.
    rows: int
    vocab_size: int


class LogitsRow(msgspec.Struct, frozen=True, tag=True):
    """The logits of one position."""

    rows: list[int]  # Where they go in the result. A position may be asked for more than once.
    data: bytes  # Float32.


class Finished(msgspec.Struct, frozen=True, tag=True):
    """A job's last report."""

    answer: Answer | None = None
    failure: Failure | None = None
    drafted_tokens: int = 0  # Of a generation: those that its steps checked,
    accepted_tokens: int = 0  # and those of them that were right.


Report = (
    Accepted
    | Scheduled
    | Borrowed
    | Update
    | StageUpdate
    | FinishedImage
    | LogitsShape
    | LogitsRow
    | Finished
)


class Work(NamedTuple):
    """A request that is ready for its engine."""

    reports: list[Report]
    begin: Callable[[int], None]  # The engine's thread calls it, with the job's key.


class Step(msgspec.Struct, frozen=True):
    """One pass through the decoder; or, with no sequences, some time in the tower."""

    seconds: float
    sequences: int
    prefill_tokens: int
    decode_tokens: int
    preemptions: int
    tiles: int = 0  # That the tower finished.
    disk_tokens: int = 0  # Of prompts, read from the cache on disk since the last step.
    drafted_tokens: int = 0  # That it checked.
    accepted_tokens: int = 0  # Drafted tokens that were found right since the last step.


class CacheUse(msgspec.Struct, frozen=True):
    """The cache's pages: those that sequences hold, those kept only for reuse, and the rest."""

    used: int = 0
    cached: int = 0
    free: int = 0


class StepReports(msgspec.Struct, frozen=True, tag=True):
    """All that an engine has to say since it last published."""

    reports: list[tuple[int, Report]]  # Each with its job's key.
    steps: list[Step]
    cache: CacheUse
