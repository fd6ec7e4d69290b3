"""One served model: its jobs, its worker if it has one, and its history."""

import time

import msgspec

from inferry.core.errors import Failure, InferryError
from inferry.core.limits import MOST_SEQUENCES
from inferry.core.options import ModelOptions
from inferry.core.reports import Finished, StepReports, is_background
from inferry.core.results import ModelInfo, PipelineResult
from inferry.core.status import (
    JobPhase,
    JobStatus,
    ModelState,
    ModelStatus,
    Statistics,
    WorkerMemory,
    WorkerStatus,
)
from inferry.service import wire
from inferry.service.job_state import JobState
from inferry.service.worker_handle import WorkerHandle
from inferry.system import host

# A worker that lived this long did not "keep crashing".
STABLE_SECONDS = 30
FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30
# Questions such as tokenizing take no place in the batch, so a full batch does not hold them up.
MOST_DISPATCHED = MOST_SEQUENCES + 16


class ServedModel:
    """The supervisor's lock guards it."""

    def __init__(self, name: str, options: ModelOptions) -> None:
        self.name, self.options = name, options
        self.queued: dict[int, JobState] = {}  # In the order of their keys.
        self.running: dict[int, JobState] = {}  # Those that the worker has.
        self.link: WorkerHandle | None = None
        self.info: ModelInfo | None = None  # From the latest load.
        self.statistics = Statistics()
        self.idle_since = time.monotonic()
        self.retry_at = 0.0
        self.pipelines = 0  # The open ones that use it.
        self._recent_crashes = 0

    @property
    def tickets(self) -> list[JobState]:
        return [*self.running.values(), *self.queued.values()]

    @property
    def busy(self) -> bool:
        return bool(self.running or self.queued)

    @property
    def state(self) -> ModelState:
        if self.link is None:
            return "backoff" if self.retry_at > time.monotonic() else "unloaded"
        if self.link.info is None:
            return "loading"
        return "busy" if self.busy else "idle"

    @property
    def in_background(self) -> bool:
        return all(map(is_background, self.running or self.queued))

    def queued_like(self, ticket: JobState) -> int:
        """Background jobs take no other's place, in the queue or in the worker."""
        return sum(is_background(key) == is_background(ticket.key) for key in self.queued)

    def enqueue(self, ticket: JobState) -> None:
        overtakes = ticket.key < next(reversed(self.queued), 0)
        self.queued[ticket.key] = ticket
        if overtakes:
            self.queued = dict(sorted(self.queued.items()))

    def next_ticket(self) -> JobState | None:
        """The first job that the worker has room for."""
        if self.state != "busy" or not self.queued:
            return None
        background = is_background(next(iter(self.queued)))
        running = [each for key, each in self.running.items() if is_background(key) == background]
        if len(running) >= MOST_DISPATCHED:
            return None
        full = sum(ticket.computes for ticket in running) >= MOST_SEQUENCES
        alike = (each for key, each in self.queued.items() if is_background(key) == background)
        return next((each for each in alike if not (full and each.computes)), None)

    def dispatch(self, ticket: JobState) -> None:
        assert self.link
        if not self.running:
            self.link.heard_at = time.monotonic()
        self.running[ticket.key] = self.queued.pop(ticket.key)
        self.link.trimmed = False
        self.link.send(wire.Submit(ticket.key, msgspec.Raw(ticket.request)))

    def receive(self, bulletin: StepReports) -> bool:
        """Returns whether a job has ended."""
        before = len(self.running)
        for step in bulletin.steps:
            self.statistics.add_step(step)
        for key, report in bulletin.reports:
            if (ticket := self.running.get(key)) is None:  # It was cancelled meanwhile.
                continue
            if isinstance(report, Finished):
                ticket.answer = report.answer
                self.end(ticket, "failed" if report.failure else "completed", report.failure)
                continue
            try:
                ticket.output.add(report)
            except (InferryError, OSError) as error:
                self.end(ticket, "failed", Failure.of(error))
            ticket.notify()
        return len(self.running) < before

    def end(self, ticket: JobState, ending: JobPhase, failure: Failure | None = None) -> None:
        """The one place where a job ends."""
        self.queued.pop(ticket.key, None)
        if self.running.pop(ticket.key, None) and self.link and ending != "completed":
            self.link.send(wire.Cancel(ticket.key))
        self.idle_since = time.monotonic()
        totals, output = self.statistics, ticket.output
        totals.completed_jobs += ending == "completed"
        totals.cancelled_jobs += ending == "cancelled"
        totals.failed_jobs += ending == "failed"
        totals.prompt_tokens += output.prompt_tokens
        totals.cached_tokens += output.cached_tokens
        totals.completion_tokens += output.completion_tokens
        if isinstance(ticket.answer, PipelineResult):
            totals.add_result(ticket.answer, ticket.seconds)
        elif ending == "completed" and ticket.computes:
            totals.add_query(ticket.seconds, output.tokenizer_seconds, ticket.prompts)
        if output.first_token_at:
            totals.first_tokens += 1
            totals.first_token_seconds += output.first_token_at - output.submitted_at
        ticket.end(ending, failure)

    def end_all(self, failure: Failure | None = None) -> None:
        """Fails every job, or cancels it."""
        for ticket in self.tickets:
            self.end(ticket, "failed" if failure else "cancelled", failure)

    def crashed(self, link: WorkerHandle, failure: Failure) -> None:
        """Fails the jobs that the worker had begun. The others wait for its replacement."""
        now = time.monotonic()
        self.statistics.crashes += 1
        self._recent_crashes = 1 + self._recent_crashes * (now - link.started_at < STABLE_SECONDS)
        if self._recent_crashes > 1:
            delay = FIRST_BACKOFF_SECONDS * 2 ** min(self._recent_crashes - 2, 16)
            self.retry_at = now + min(delay, LONGEST_BACKOFF_SECONDS)
        if link.info is None:  # They were waiting for this load, which might crash for ever.
            self.end_all(failure)
        for ticket in list(self.running.values()):
            if ticket.output.accepted or ticket.retried:
                self.end(ticket, "failed", failure)
            else:  # It may have been sent to a worker that was dead already.
                ticket.retried = True
        self.queued, self.running = dict(sorted((self.running | self.queued).items())), {}

    def job_status(self, ticket: JobState) -> JobStatus:
        return ticket.status("loading" if self.state == "loading" else "queued")

    def status(self) -> ModelStatus:
        return ModelStatus(
            model=self.name,
            source=self.options.source,
            state=self.state,
            queued_jobs=len(self.queued),
            running_jobs=len(self.running),
            statistics=self.statistics.snapshot(),
        )

    def worker_status(self, link: WorkerHandle) -> WorkerStatus:
        resident, peak = host.process_memory(link.pid)
        block_bytes = link.needs.block_bytes if link.needs else 0
        return WorkerStatus(
            model=self.name,
            pid=link.pid,
            state=self.state,
            backend=link.info.backend if link.info else None,
            quantization=link.info.quantization if link.info else None,
            threads=link.threads,
            queued_jobs=len(self.queued),
            running_jobs=len(self.running),
            memory=WorkerMemory(
                resident_bytes=resident,
                peak_bytes=peak,
                weight_bytes=link.info.weight_bytes if link.info else 0,
                cache_bytes=(link.cache.used + link.cache.cached) * block_bytes,
                reserved_bytes=link.grant.size if link.grant else 0,
            ),
            blocks=link.cache,
            statistics=self.statistics.snapshot(),
        )
