"""One served model: its jobs, its worker if it has one, and its history."""

import math
import time
from collections import Counter

from inferry.core.errors import Failure, InferryError, OverloadedError
from inferry.core.limits import MOST_SEQUENCES
from inferry.core.options import ModelOptions
from inferry.core.reports import Accepted, Finished, StepReports, is_background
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
from inferry.service.job_state import JobState
from inferry.service.job_terms import JobTerms, SlowPart
from inferry.service.worker_handle import WorkerHandle
from inferry.system import host

# A worker that lived this long did not "keep crashing".
STABLE_SECONDS = 30
FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30
# Questions such as tokenizing take no place in the batch, so a full batch does not hold them up.
MOST_DISPATCHED = MOST_SEQUENCES + 16
# Of the jobs that may be slow to prepare, for each reason. The rest wait here, where they cost
# nothing to cancel and leave the worker's places to quick ones.
MOST_PREPARING = 16


class ServedModel:
    """One model under one name: its unfinished jobs, its worker if it has one, and its statistics.

    It outlives its workers. The supervisor's lock guards it.
    """

    def __init__(self, name: str, options: ModelOptions, *, must_generate: bool = False) -> None:
        self.name = name
        self.options = options
        # An unfinished job is in exactly one of these three, by its key.
        self.queued: dict[int, JobState] = {}  # In the order of their keys.
        self.running: dict[int, JobState] = {}  # Those that the worker has.
        self.composite: dict[int, JobState] = {}  # Those that work through other jobs.
        self.worker: WorkerHandle | None = None
        self.info: ModelInfo | None = None  # From the latest load.
        self.statistics = Statistics()
        self.idle_since = time.monotonic()
        self.retry_at = 0.0  # After repeated crashes, no worker starts before this time.
        self.open_pipelines = 0
        self.must_generate = must_generate  # How its worker opens it, if it has two kinds.
        self._terms: dict[int, JobTerms] = {}  # Of the unfinished jobs, by key.
        self._recent_crashes = 0

    @property
    def jobs(self) -> list[JobState]:
        """Every unfinished job."""
        return [*self.composite.values(), *self.worker_jobs]

    @property
    def worker_jobs(self) -> list[JobState]:
        """The unfinished jobs that need a worker."""
        return [*self.running.values(), *self.queued.values()]

    @property
    def busy(self) -> bool:
        """Whether any job needs a worker."""
        return bool(self.running or self.queued)

    @property
    def state(self) -> ModelState:
        if self.worker is None:
            return "backoff" if self.retry_at > time.monotonic() else "unloaded"
        if self.worker.info is None:
            return "loading"
        return "busy" if self.busy else "idle"

    @property
    def awaits_worker(self) -> bool:
        """Whether the worker has something to answer, even if no client waits for that any more."""
        worker = self.worker
        if worker is None:
            return False
        if worker.info is None:
            waits_for_memory = worker.needs is not None and worker.grant is None
            return not waits_for_memory
        return bool(self.running or worker.unanswered_cancels)

    @property
    def in_background(self) -> bool:
        """Whether all that it runs, or else all that it has queued, is background work."""
        return all(map(is_background, self.running or self.queued))

    @property
    def must_change_kind(self) -> bool:
        """Whether its worker is free, and has it as the wrong kind of model for the next job."""
        if self.running or not self.queued:
            return False
        return self._needs_other_kind(next(iter(self.queued)))

    def _needs_other_kind(self, key: int) -> bool:
        has_two_kinds = bool(self.worker and self.worker.needs and self.worker.needs.has_two_kinds)
        return has_two_kinds and self._terms[key].generates not in (None, self.must_generate)

    def choose_kind(self) -> None:
        """Has the next worker suit the first queued job."""
        generates = self._terms[next(iter(self.queued))].generates
        if generates is not None:
            self.must_generate = generates

    def queued_like(self, job: JobState) -> int:
        """How many queued jobs are of this one's kind, background or interactive.

        The two kinds take none of each other's places, in the queue or in the worker.
        """
        return len(_of_kind(self.queued, is_background(job.key)))

    def add(self, job: JobState, terms: JobTerms) -> None:
        self._terms[job.key] = terms
        if job.is_composite:
            self.composite[job.key] = job
            return
        overtakes = job.key < next(reversed(self.queued), 0)
        self.queued[job.key] = job
        if overtakes:
            self.queued = dict(sorted(self.queued.items()))

    def next_job(self) -> JobState | None:
        """The first queued job that the worker has room for."""
        if self.state != "busy" or not self.queued:
            return None
        background = is_background(next(iter(self.queued)))
        running = _of_kind(self.running, background)
        if len(running) >= MOST_DISPATCHED:
            return None
        batch_is_full = len([job for job in running if job.computes]) >= MOST_SEQUENCES
        crowded = self._crowded_preparations(running)
        for key, job in self.queued.items():
            if self._needs_other_kind(key):  # None passes it, so that the worker comes free.
                return None
            must_wait = (batch_is_full and job.computes) or self._terms[key].slow_part in crowded
            if is_background(key) == background and not must_wait:
                return job
        return None

    def _crowded_preparations(self, running: list[JobState]) -> set[SlowPart]:
        preparing = Counter(
            self._terms[job.key].slow_part for job in running if not job.output.accepted
        )
        return {part for part, count in preparing.items() if part and count >= MOST_PREPARING}

    def dispatch(self, job: JobState) -> None:
        """Sends a queued job to the worker."""
        assert self.worker
        if not self.awaits_worker:  # An idle worker's silence was no stall.
            self.worker.stall_clock.resume()
        self.running[job.key] = self.queued.pop(job.key)
        self.worker.trimmed = False
        keep_alive = self._terms[job.key].keep_alive
        if keep_alive is not None:
            self.worker.keep_alive = keep_alive
        self.worker.submit(job.key, job.encoded_request)

    def receive(self, step_reports: StepReports) -> bool:
        """Gives each of the worker's reports to its job. Returns whether that may make room."""
        running_before = len(self.running)
        any_prepared = False
        for step in step_reports.steps:
            self.statistics.add_step(step)
        for key, report in step_reports.reports:
            job = self.running.get(key)
            if job is None:  # It was cancelled meanwhile.
                continue
            if isinstance(report, Finished):
                job.answer = report.answer
                job.output.drafted_tokens = report.drafted_tokens
                job.output.accepted_tokens = report.accepted_tokens
                self.end(job, "failed" if report.failure else "completed", report.failure)
                continue
            if isinstance(report, Accepted):
                any_prepared = True
            try:
                job.output.add(report)
            except (InferryError, OSError) as error:
                self.end(job, "failed", Failure.of(error))
            job.notify()
        return len(self.running) < running_before or (any_prepared and bool(self.queued))

    def end(self, job: JobState, ending: JobPhase, failure: Failure | None = None) -> None:
        """The one place where a job ends, and is counted."""
        self.queued.pop(job.key, None)
        self.composite.pop(job.key, None)
        self._terms.pop(job.key, None)
        was_running = self.running.pop(job.key, None) is not None
        if was_running and self.worker and ending != "completed":
            self.worker.cancel(job.key)
        self.idle_since = time.monotonic()
        self._count(job, ending)
        job.end(ending, failure)

    def _count(self, job: JobState, ending: JobPhase) -> None:
        totals = self.statistics
        if ending == "completed":
            totals.completed_jobs += 1
        elif ending == "cancelled":
            totals.cancelled_jobs += 1
        else:
            totals.failed_jobs += 1
        output = job.output
        totals.prompt_tokens += output.prompt_tokens
        totals.cached_tokens += output.cached_tokens
        totals.completion_tokens += output.completion_tokens
        if isinstance(job.answer, PipelineResult):
            totals.add_result(job.answer, job.seconds)
        elif ending == "completed" and job.computes:
            totals.add_query(job.seconds, output.tokenizer_seconds, job.prompts)
        if output.first_token_at:
            totals.first_tokens += 1
            totals.first_token_seconds += output.first_token_at - output.submitted_at

    def cancel_all(self) -> None:
        for job in self.jobs:
            self.end(job, "cancelled")

    def interrupt_background_jobs(self) -> None:
        """Fails them as overloaded, so that a batch waits and runs its rows again."""
        cause = f"{self.name} was unloaded under this background job"
        failure = Failure.of(OverloadedError(cause, retry_after=1))
        for job in self.worker_jobs:
            if is_background(job.key):
                self.end(job, "failed", failure)

    def fail_worker_jobs(self, failure: Failure) -> None:
        """A composite job is spared: it learns of the failure through its own jobs."""
        for job in self.worker_jobs:
            self.end(job, "failed", failure)

    def crashed(self, worker: WorkerHandle, failure: Failure) -> None:
        """Fails the jobs that the worker had begun. The others wait for its replacement."""
        now = time.monotonic()
        self.statistics.crashes += 1
        if now - worker.started_at >= STABLE_SECONDS:
            self._recent_crashes = 0
        self._recent_crashes += 1
        if self._recent_crashes > 1:
            delay = FIRST_BACKOFF_SECONDS * 2 ** min(self._recent_crashes - 2, 16)
            self.retry_at = now + min(delay, LONGEST_BACKOFF_SECONDS)
        if worker.info is None:  # They were waiting for this load, which might crash for ever.
            self.fail_worker_jobs(failure)
        for job in list(self.running.values()):
            if job.output.accepted or job.retried:
                self.end(job, "failed", failure)
            else:  # It may have been sent to a worker that was dead already.
                job.retried = True
        self.queued = dict(sorted((self.running | self.queued).items()))
        self.running = {}

    def job_status(self, job: JobState) -> JobStatus:
        return job.status("loading" if self.state == "loading" else "queued")

    def status(self) -> ModelStatus:
        return ModelStatus(
            model=self.name,
            source=self.options.source,
            state=self.state,
            queued_jobs=len(self.queued),
            running_jobs=len(self.running),
            statistics=self.statistics.snapshot(),
        )

    def expires_at(self, worker: WorkerHandle) -> float | None:
        """The Unix time at which idleness will unload the worker, if no more jobs come."""
        if worker.keep_alive == math.inf:
            return None
        idle_for = 0.0 if self.busy else time.monotonic() - self.idle_since
        return time.time() + worker.keep_alive - idle_for

    def worker_status(self, worker: WorkerHandle) -> WorkerStatus:
        resident, peak = host.process_memory(worker.pid)
        layout = worker.needs.cache if worker.needs else None
        page_bytes = layout.page_bytes if layout else 0
        return WorkerStatus(
            model=self.name,
            pid=worker.pid,
            state=self.state,
            backend=worker.info.backend if worker.info else None,
            quantization=worker.info.quantization if worker.info else None,
            threads=worker.threads,
            queued_jobs=len(self.queued),
            running_jobs=len(self.running),
            memory=WorkerMemory(
                resident_bytes=resident,
                peak_bytes=peak,
                weight_bytes=worker.info.weight_bytes if worker.info else 0,
                cache_bytes=(worker.cache.used + worker.cache.cached) * page_bytes,
                reserved_bytes=worker.grant.size if worker.grant else 0,
            ),
            blocks=worker.cache,
            expires_at=self.expires_at(worker),
            statistics=self.statistics.snapshot(),
        )


def _of_kind(jobs: dict[int, JobState], background: bool) -> list[JobState]:
    return [job for key, job in jobs.items() if is_background(key) == background]
