"""What a job has produced so far, gathered from its worker's reports."""

import mmap
import time
from collections.abc import Iterable

from inferry.core.chat import ToolCall
from inferry.core.events import Update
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
        return Usage(self.prompt_tokens, self.cached_tokens, self.completion_tokens)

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
    choices = [Choice() for _ in range(count)]
    for update in updates:
        choice = choices[update.choice]
        choice.text += update.text
        choice.tokens += update.tokens
        choice.reasoning += update.reasoning
        choice.logprobs += update.logprobs
        choice.prompt_text += update.prompt_text
        choice.prompt_logprobs += update.prompt_logprobs
        choice.finish_reason = update.finish_reason
        choice.stop_reason = update.stop_reason
        for delta in update.tool_calls:
            if delta.id is not None:
                choice.tool_calls.append(ToolCall(delta.id, delta.name or "", ""))
            call = choice.tool_calls[delta.index]
            choice.tool_calls[delta.index] = ToolCall(
                call.id, call.name, call.arguments + delta.arguments
            )
    return choices
