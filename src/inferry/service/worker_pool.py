"""Brings the workers in line with the jobs: starts, memory, dispatch, cores and idleness."""

import logging
import math
import time
from collections.abc import Callable

from inferry.core.checks import format_size
from inferry.core.errors import Failure, InferryError, OverloadedError, WorkerError
from inferry.core.reports import Accepted, LogitsShape, StepReports, is_background
from inferry.core.results import ModelInfo
from inferry.service import wire
from inferry.service.budget import Budget
from inferry.service.job_state import JobState
from inferry.service.served_model import ServedModel
from inferry.service.settings import Settings
from inferry.service.worker_handle import WorkerHandle
from inferry.system import host, process

# Requests give memory back without a word, so a load that waits for room looks again this often.
ROOM_POLL_SECONDS = 0.5

log = logging.getLogger("inferry")


class WorkerPool:
    """All of a session's workers, and the rules by which they share memory and cores.

    Nothing here is scheduled for later. `reconcile` looks at how things stand, does what is due,
    and says when to look again; so no timer from an earlier idle spell can touch new work.
    Wherever jobs compete, the lowest key goes first. The supervisor's lock guards the pool.
    """

    def __init__(
        self,
        settings: Settings,
        start_worker: Callable[[], WorkerHandle],
        reclaim: Callable[[int], None],
    ) -> None:
        self.models: dict[str, ServedModel] = {}
        # A worker that was stopped stays here until it has exited.
        self.workers: dict[WorkerHandle, ServedModel] = {}
        self.budget = Budget(settings.memory, reclaim)
        self.cores = host.usable_cores()
        self._settings = settings
        self._start_worker = start_worker

    def reconcile(self) -> float:
        """Does all that is due, and returns the time at which something may next be."""
        now = time.monotonic()
        due = math.inf
        for model in self.models.values():
            due = min(due, self._run_timers(model, now))
        blocked_key = self._grant_memory()
        self._dispatch(blocked_key)
        self._share_cores()
        due = min(due, self._kill_overdue_workers(now))
        if blocked_key < math.inf:
            due = min(due, now + ROOM_POLL_SECONDS)
        # Last, since what was just started, granted or dispatched can stall too.
        return min([due, *map(self._stalls_at, self.models.values())])

    def stop(self, model: ServedModel, reason: str) -> None:
        if worker := model.worker:
            log.info("unloading %s: %s", model.name, reason)
            model.worker = None
            worker.stop()

    def reclaim(self, size: int) -> None:
        """Stops idle workers, least recently used first, to free `size` bytes for a request.

        A request cannot wait, so these workers are killed, and their memory counts as free at once.
        """
        spare = [
            (worker, model)
            for worker, model in self.workers.items()
            if model.worker is not worker or not model.busy
        ]
        # Those that have been stopped already, and are still saving their caches, go first.
        spare.sort(key=lambda entry: (entry[1].worker is entry[0], entry[1].idle_since))
        for worker, model in spare:
            if size > 0 and worker.grant:
                if model.worker is worker:
                    self.stop(model, "a request needs its memory")
                worker.kill()
                self.budget.change_workers(-worker.grant.size)
                size -= worker.grant.size
                worker.grant = None

    def receive(self, model: ServedModel, worker: WorkerHandle, notice: wire.Notice) -> bool:
        """Takes a worker's message. Returns whether the pool should now reconcile."""
        if _shows_progress(notice):
            worker.stall_clock.restart()
        match notice:
            case StepReports():
                worker.cache = notice.cache
                return model.receive(notice)
            case wire.Dropped():
                worker.unanswered_cancels -= 1
                worker.stall_clock.note_waiting()
                return False
            case wire.Needs():
                worker.needs = notice
            case ModelInfo():
                worker.info = model.info = notice
                model.statistics.loads += 1
                log.info("loaded %s: %s", model.name, notice.summary())
            case wire.LoadFailed():
                self._give_up(model, notice.failure)
            case wire.Broken():
                self._crash(model, worker, notice.cause)
        return True

    def exited(self, worker: WorkerHandle, status: int) -> None:
        model = self.workers.pop(worker)
        if worker.grant:
            self.budget.change_workers(-worker.grant.size)
        if model.worker is worker:  # We did not stop it.
            self._crash(model, worker, process.describe_exit(status))

    def _crash(self, model: ServedModel, worker: WorkerHandle, cause: str) -> None:
        error = WorkerError(f"the worker for {model.name} {cause}")
        log.warning("%s", error)
        model.worker = None
        worker.kill()
        model.crashed(worker, Failure.of(error))

    def _give_up(self, model: ServedModel, failure: Failure) -> None:
        self.stop(model, failure.message)
        model.fail_worker_jobs(failure)

    def _run_timers(self, model: ServedModel, now: float) -> float:
        """Does what time has made due for one model, and returns when more will be."""
        if model.worker and now >= self._stalls_at(model):
            limit = self._settings.limits.describe("stall_seconds")
            self._crash(model, model.worker, f"has stalled, and {limit}")
        if model.must_change_kind:
            self.stop(model, "its next job needs it as another kind of model")
        if model.worker is None:
            return self._start_if_needed(model, now)
        if model.busy:
            return math.inf
        return self._trim_or_unload(model, model.worker, now)

    def _kill_overdue_workers(self, now: float) -> float:
        """Kills those that were stopped and have not exited in time. Returns the next deadline."""
        for worker in self.workers:
            if now >= worker.kill_at:
                worker.kill()
        return min((worker.kill_at for worker in self.workers), default=math.inf)

    def _start_if_needed(self, model: ServedModel, now: float) -> float:
        if not model.queued:
            return math.inf
        if now < model.retry_at:
            return model.retry_at
        try:
            worker = self._start_worker()
        except InferryError as error:
            model.fail_worker_jobs(Failure.of(error))
            return math.inf
        model.worker = worker
        self.workers[worker] = model
        model.choose_kind()
        worker.send(wire.Open(model.options, self._settings.limits, model.must_generate))
        return math.inf

    def _stalls_at(self, model: ServedModel) -> float:
        if model.worker is None or not model.awaits_worker:
            return math.inf
        return model.worker.stall_clock.since + self._settings.limits.stall_seconds

    def _trim_or_unload(self, model: ServedModel, worker: WorkerHandle, now: float) -> float:
        unload_at = model.idle_since + worker.keep_alive
        trim_at = model.idle_since + self._settings.idle_trim
        if now >= unload_at:
            self.stop(model, f"idle for {worker.keep_alive:g} s")
            return math.inf
        if now < trim_at:
            return min(unload_at, trim_at)
        if worker.info and not worker.trimmed:
            worker.trimmed = True
            worker.send(wire.Trim())
        return unload_at

    def _grant_memory(self) -> float:
        """Lets workers load, in the order of their first jobs.

        Returns the key of the first job that must wait for memory, or infinity if none must.
        """
        asking = [
            (next(iter(model.queued)), model, worker, worker.needs)
            for worker, model in self.workers.items()
            if model.worker is worker and model.queued and worker.needs and not worker.grant
        ]
        for key, model, worker, needs in sorted(asking, key=lambda entry: entry[0]):
            threads = model.options.threads or self.cores
            try:
                grant = self.budget.plan(model.name, needs, model.options, threads)
            except InferryError as error:
                self._give_up(model, Failure.of(error))
                continue
            if grant.size > self.budget.room_for_workers:
                if any(other.grant for other in self.workers):
                    self._evict(grant.size, key, model.name)
                    return key
                full = f"waiting requests leave no room in the memory budget to load {model.name}"
                self._give_up(model, Failure.of(OverloadedError(full, retry_after=1)))
                continue
            user_chose_context = model.options.context or model.options.cache_tokens
            if grant.context < needs.max_context and not user_chose_context:
                log.warning(
                    "the memory budget of %s leaves %s a context of %d of its %d tokens",
                    format_size(self.budget.total),
                    model.name,
                    grant.context,
                    needs.max_context,
                )
            self.budget.change_workers(grant.size)
            worker.grant = grant
            worker.threads = threads
            worker.stall_clock.restart()
            worker.send(grant)
        return math.inf

    def _evict(self, size: int, key: int, name: str) -> None:
        """Makes room for the model `name`, which needs `size` bytes for the job `key`.

        It stops workers that have no job ahead of that one, idle and least recently used first.
        """
        shortfall = size - self.budget.room_for_workers
        candidates = []
        for worker, model in self.workers.items():
            if worker.grant and model.worker is worker:
                candidates.append((model, worker.grant.size))
            elif worker.grant:  # It has been stopped, and its memory will soon be free.
                shortfall -= worker.grant.size
        candidates.sort(key=lambda entry: (entry[0].busy, entry[0].idle_since))
        for model, share in candidates:
            if shortfall > 0 and not _has_job_ahead(model, key):
                self.stop(model, f"{name} needs its memory")
                yielded = OverloadedError(
                    f"{name} needed this background job's memory", retry_after=1
                )
                for job in list(model.running.values()):
                    model.end(job, "failed", Failure.of(yielded))
                shortfall -= share

    def _dispatch(self, blocked_key: float) -> None:
        """Sends jobs to workers, by key over all models. None passes one that waits for memory."""
        while True:
            heads = [model.next_job() for model in self.models.values()]
            job = min(filter(None, heads), key=lambda head: head.key, default=None)
            if job is None or job.key > blocked_key:
                return
            if self._active_jobs_beside(job) >= self._settings.max_active_jobs:
                return
            self.models[job.model].dispatch(job)

    def _active_jobs_beside(self, job: JobState) -> int:
        """The running jobs that count against this one. Background jobs hold up only their kind."""
        keys = [key for model in self.models.values() for key in model.running]
        if is_background(job.key):
            return len(keys)
        return len([key for key in keys if not is_background(key)])

    def _share_cores(self) -> None:
        """Workers that compute at once split the cores, so that none spins against another.

        One that has only background jobs keeps a single core beside any other.
        """
        working = [
            model for model in self.models.values() if model.running or model.state == "loading"
        ]
        any_interactive = not all(model.in_background for model in working)
        wishes = []
        for model in working:
            if model.worker and model.worker.grant:
                gives_way = any_interactive and model.in_background
                wishes.append((model.worker, 1 if gives_way else model.worker.grant.threads))
        wishes.sort(key=lambda wish: wish[1])  # So that what one does not want goes to the rest.
        cores_left = self.cores
        for index, (worker, threads) in enumerate(wishes):
            if len(wishes) > 1:
                even_share = max(1, cores_left // (len(wishes) - index))
                threads = min(threads, even_share)
            cores_left -= threads
            if worker.threads != threads:
                worker.threads = threads
                worker.send(wire.UseThreads(threads))


def _shows_progress(notice: wire.Notice) -> bool:
    """A worker whose engine is stuck may still accept jobs and drop them.

    A message with no reports at all is an engine's sign of life.
    """
    if isinstance(notice, StepReports) and notice.reports and not notice.steps:
        return not all(isinstance(report, Accepted | LogitsShape) for _, report in notice.reports)
    return not isinstance(notice, wire.Dropped)


def _has_job_ahead(model: ServedModel, key: int) -> bool:
    """Whether one of the model's jobs has a better claim to memory than the job `key`.

    A running job has, unless it is in the background and that one is not.
    """
    if model.running and (is_background(key) or not model.in_background):
        return True
    return next(iter(model.queued), math.inf) < key
