"""What a job has produced so far, gathered from its worker's reports."""

import mmap
import time
from collections import defaultdict
from collections.abc import Iterable

from inferry.core.chat import ToolCall
from inferry.core.events import ToolCallDelta, Update
from inferry.core.generation import Choice, Timings, Usage
from inferry.core.images import FinishedImage, StageUpdate
from inferry.core.reports import Accepted, Borrowed, LogitsRow, LogitsShape, Report, Scheduled
from inferry.service.budget import Reservation
from inferry.system import memory

# Roughly what Python spends on an update, and on a log probability with its JSON.
UPDATE_BYTES = 500
LOGPROB_BYTES = 400


class JobOutput:
    """What a job has produced so far. Its size is charged to the job's reservation."""

    def __init__(self, reservation: Reservation) -> None:
        self.updates: list[Update] = []
        self.stages: list[StageUpdate] = []  # An image job has these, and no updates.
        self.pictures: list[FinishedImage] = []
        self.accepted = False  # Whether the worker has found the request valid.
        self.unenforced: list[str] = []  # What the worker then left unconstrained.
        self.shape: LogitsShape | None = None
        self.logits: mmap.mmap | None = None
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.tokenizer_seconds = 0.0
        self.submitted_at = time.monotonic()
        self.scheduled_at: float | None = None
        self.first_token_at: float | None = None
        self._reservation = reservation

    def add(self, report: Report) -> None:
        """Takes one of the worker's reports. Raises where the budget has no room for it."""
        match report:
            case Accepted():
                self._reservation.grow(report.held_bytes, "the request's images or vectors")
                self.tokenizer_seconds = report.seconds
                self.prompt_tokens = report.prompt_tokens
                self.unenforced = report.unenforced
                self.accepted = True
            case Scheduled():
                self.scheduled_at = self.scheduled_at or time.monotonic()
                self.cached_tokens += report.cached_tokens
            case Update():
                scored = sum(1 + len(each.top) for each in report.logprobs + report.prompt_logprobs)
                size = UPDATE_BYTES + LOGPROB_BYTES * scored + len(report.prompt_text)
                self._reservation.grow(size, "the reply")
                self.updates.append(report)
                self.completion_tokens += len(report.tokens)
                if report.tokens:
                    self.first_token_at = self.first_token_at or time.monotonic()
            case Borrowed():
                self._reservation.grow(report.size, report.what)
            case StageUpdate():
                self._reservation.grow(UPDATE_BYTES, "the reply")
                self.stages.append(report)
            case FinishedImage():
                self._reservation.grow(len(report.png), "the reply")
                self.pictures.append(report)
            case LogitsShape():
                size = report.rows * report.vocab_size * 4
                self._reservation.grow(size, f"a result of logits for {report.rows} positions")
                self.logits = memory.allocate(size)
                self.shape = report
            case LogitsRow() if self.logits is not None:
                size = len(report.data)
                for row in report.rows:
                    self.logits[row * size : (row + 1) * size] = report.data

    def usage(self) -> Usage:
        return Usage(
            self.prompt_tokens,
            self.cached_tokens,
            self.completion_tokens,
            self.drafted_tokens,
            self.accepted_tokens,
        )

    def timings(self, now: float) -> Timings:
        first = self.first_token_at or now
        return Timings(
            total=now - self.submitted_at,
            first_token=self.first_token_at and first - self.submitted_at,
            prefill=first - (self.scheduled_at or first),
            decode=now - first,
        )


def gather(updates: Iterable[Update], count: int) -> list[Choice]:
    """Joins a job's updates into its `count` choices."""
    by_choice: list[list[Update]] = [[] for _ in range(count)]
    for update in updates:
        by_choice[update.choice].append(update)
    return list(map(_choice_of, by_choice))


def _choice_of(updates: list[Update]) -> Choice:
    last = updates[-1] if updates else Update()
    return Choice(
        text="".join(update.text for update in updates),
        tokens=[token for update in updates for token in update.tokens],
        reasoning="".join(update.reasoning for update in updates),
        tool_calls=_calls_of([delta for update in updates for delta in update.tool_calls]),
        logprobs=[each for update in updates for each in update.logprobs],
        prompt_text="".join(update.prompt_text for update in updates),
        prompt_logprobs=[each for update in updates for each in update.prompt_logprobs],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )


def _calls_of(deltas: list[ToolCallDelta]) -> list[ToolCall]:
    arguments = defaultdict(list)
    for delta in deltas:
        arguments[delta.index].append(delta.arguments)
    return [
        ToolCall(delta.id, delta.name or "", "".join(arguments[delta.index]))
        for delta in deltas
        if delta.id is not None
    ]
