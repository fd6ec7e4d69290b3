"""Takes jobs from any thread, and keeps the pool of workers under one lock."""

import itertools
import logging
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Callable

import msgspec

from inferry.checkpoints import names
from inferry.core import checks
from inferry.core.errors import (
    BusyError,
    Failure,
    InferryError,
    InvalidRequestError,
    JobNotFoundError,
    ModelNotFoundError,
    OverloadedError,
    ShutdownError,
)
from inferry.core.events import Progress
from inferry.core.options import ModelOptions
from inferry.core.reports import BACKGROUND_KEYS
from inferry.core.requests import Request, check_request, images_of
from inferry.core.status import JobPhase, JobStatus, Status
from inferry.service import wire
from inferry.service.budget import BYTES_PER_PIXEL, USUAL_IMAGE_PIXELS, Reservation
from inferry.service.job_state import JobState
from inferry.service.job_terms import JobTerms
from inferry.service.served_model import ServedModel
from inferry.service.settings import Settings
from inferry.service.worker_handle import WorkerHandle
from inferry.service.worker_pool import WorkerPool

JOB_ID = re.compile(r"[!-~]{1,200}")
EXIT_SECONDS = 10

log = logging.getLogger("inferry")


def check_job_id(job_id: object) -> str:
    if not (isinstance(job_id, str) and JOB_ID.fullmatch(job_id)):
        checks.refuse("a job's id", "1 to 200 visible ASCII characters", job_id)
    return job_id


def _with_hint(source: str, failure: Failure) -> wire.LoadFailed:
    message = failure.message + names.hint(source, failure.exception())
    return wire.LoadFailed(msgspec.structs.replace(failure, message=message))


class Supervisor:
    """A session's one way to its models and jobs: submitting, listing, cancelling and unloading.

    Any thread may call it. Each change is made under one lock, and then the `WorkerPool` brings
    the workers in line with it.
    """

    def __init__(self, settings: Settings, on_progress: Callable[[Progress], None] | None) -> None:
        self.limits = settings.limits
        self._on_progress = on_progress
        self._pool = WorkerPool(
            settings,
            lambda: WorkerHandle(self._on_notice, self._on_exit, settings.idle_unload),
            self._reclaim,
        )
        self.budget = self._pool.budget
        self._changed = threading.Condition()  # The one lock.
        self._keys = itertools.count(1)
        self.accepting = True
        # Whether an error may name this machine's other models. A server's must not.
        self.suggests_names = True
        self._due = math.inf  # When the pool must next be reconciled.
        self._timer: threading.Thread | None = None
        self._pid = os.getpid()

    def register(self, options: ModelOptions, name: str | None, *, for_text: bool = False) -> str:
        """Serves a model, without loading it yet, and returns its name.

        Without a name, a model goes by its source; other options for it get `#2`, `#3` and so on.
        With `for_text`, one that has two kinds first loads as a text model.
        """
        numbered = (f"{options.source}#{number}" for number in itertools.count(2))
        candidates = [name] if name else itertools.chain([options.source], numbered)
        with self._changed:
            for candidate in candidates:
                new = ServedModel(candidate, options, must_generate=for_text)
                model = self._pool.models.setdefault(candidate, new)
                if model.options == options:
                    return candidate
        raise InvalidRequestError(f"two different models are named {name}", param="model")

    def forget(self, name: str) -> None:
        """Drops a model that has neither jobs nor a worker."""
        with self._changed:
            model = self._pool.models.get(name)
            if model and not (model.jobs or model.worker):
                del self._pool.models[name]

    def hold(self, options: ModelOptions) -> str:
        """Registers a model for a pipeline, which must `let_go` of it."""
        with self._changed:
            name = self.register(options, None)
            self.served_model(name).open_pipelines += 1
            return name

    def let_go(self, name: str) -> None:
        """Undoes `hold`. The last pipeline to close ends the worker, unless it has others' jobs."""
        with self._changed:
            model = self.served_model(name)
            model.open_pipelines -= 1
            if not (model.open_pipelines or model.jobs):
                self._stop([model], False, "its last pipeline was closed")
                # The wait for the worker's exit gave up the lock, so another may hold it by now.
                if model.options.onnx_data and not model.open_pipelines:
                    self.forget(name)

    def served_models(self) -> list[ServedModel]:
        with self._changed:
            return list(self._pool.models.values())

    def served_model(self, name: str) -> ServedModel:
        if model := self._pool.models.get(name):
            return model
        raise ModelNotFoundError(f"this session has no model named {name!r}", param="model")

    def submit(
        self,
        model: str,
        request: Request,
        job_id: str | None = None,
        reservation: Reservation | None = None,
        *,
        background: bool = False,
    ) -> JobState:
        """Queues a request for the model's worker, and returns its job at once.

        A caller that keeps the output for a while gives its own reservation, and releases it.
        A `background` job gives way to all others.
        """
        if os.getpid() != self._pid:
            raise InferryError("a Session does not survive a fork; make one in each process")
        job_id = f"job-{secrets.token_hex(12)}" if job_id is None else check_job_id(job_id)
        check_request(request, self.limits)
        charged_to = reservation or Reservation(self.budget)
        job = JobState(job_id, model, request, charged_to, self._decoding_bytes(request))
        job.owns_reservation = reservation is None
        self._add(job, request, background=background)
        return job

    def begin_composite(self, model: str, job_id: str) -> JobState:
        """Makes a job of work that the caller does through other jobs, such as reading a document.

        It is listed, cancelled and counted like any other. The caller must stop its work if the
        job ends, and `finish` the job when its work does.
        """
        job = JobState(check_job_id(job_id), model, None, Reservation(self.budget))
        self._add(job, None, background=False)
        return job

    def _decoding_bytes(self, request: Request) -> int:
        """The memory to decode the request's images, beyond what a worker has for that.

        It reads only their headers, and refuses one that is past a limit.
        """
        images = images_of(request)
        if not images:
            return 0
        from inferry.media.images import ImageFile  # Slow to import.

        sizes = [size for image in images for size in ImageFile.of(image, self.limits).sizes]
        self.limits.enforce("images", len(sizes), "messages", "images and pages")
        largest = max(width * height for width, height in sizes)
        return BYTES_PER_PIXEL * max(0, largest - USUAL_IMAGE_PIXELS)

    def _add(self, job: JobState, request: Request | None, *, background: bool) -> None:
        with self._changed:
            job.key = next(self._keys)
            if background:
                job.key += BACKGROUND_KEYS
            try:
                terms = JobTerms.of(request, len(job.encoded_request))
                model = self._admit(job)
            except InferryError:
                job.end("cancelled")
                raise
            model.add(job, terms)
            self._reconcile()

    def _admit(self, job: JobState) -> ServedModel:
        """Raises if the job may not be taken, and otherwise returns its model."""
        if not self.accepting:
            raise ShutdownError("the session is shutting down, and takes no more jobs")
        model = self.served_model(job.model)
        if not job.is_composite and model.queued_like(job) >= self.limits.queued_jobs:
            full = f"the queue of {model.name} is full: {self.limits.describe('queued_jobs')}"
            raise OverloadedError(full, retry_after=1)
        if self._find(job.id):
            raise BusyError(f"an unfinished job has the id {job.id} already")
        return model

    def _unfinished(self) -> list[JobState]:
        return [job for model in self._pool.models.values() for job in model.jobs]

    def _find(self, job_id: str) -> JobState | None:
        return next((job for job in self._unfinished() if job.id == job_id), None)

    def finish(self, job: JobState, failure: Failure | None = None) -> bool:
        """Ends a composite job whose work has ended. Returns False if it had ended already."""
        return self._end(job, "failed" if failure else "completed", failure)

    def cancel(self, job: JobState) -> bool:
        """Ends the job at once, and its worker drops it before the next step.

        Returns False if it had ended already.
        """
        return self._end(job, "cancelled", None)

    def _end(self, job: JobState, ending: JobPhase, failure: Failure | None) -> bool:
        with self._changed:
            if job.ending:
                return False
            self.served_model(job.model).end(job, ending, failure)
            self._reconcile()
            return True

    def cancel_by_id(self, job_id: str) -> JobStatus:
        with self._changed:
            job = self._find(job_id)
            if job is None:
                raise JobNotFoundError(f"the job {job_id!r} is unknown, or has finished already")
            self.cancel(job)
            return self.job_status(job)

    def job_status(self, job: JobState) -> JobStatus:
        with self._changed:
            if job.ending:  # Its model may have been forgotten since.
                return job.status(job.ending)
            return self.served_model(job.model).job_status(job)

    def jobs(self) -> list[JobStatus]:
        """The unfinished jobs, in the order of their keys."""
        with self._changed:
            ranked = sorted(self._unfinished(), key=lambda job: job.key)
            return [self.job_status(job) for job in ranked]

    def status(self) -> Status:
        with self._changed:
            models = self._pool.models.values()
            return Status(
                workers=[model.worker_status(model.worker) for model in models if model.worker],
                models=[model.status() for model in models],
                budget=self.budget.status(),
                cores=self._pool.cores,
                accepting=self.accepting,
            )

    def unload(self, name: str, force: bool) -> None:
        with self._changed:
            self._stop([self.served_model(name)], force, "asked to")

    def unload_when_idle(self, name: str) -> None:
        """Has any worker of the model exit once its jobs have ended. It does not wait."""
        with self._changed:
            if worker := self.served_model(name).worker:
                worker.keep_alive = 0
                self._reconcile()

    def drain(self, seconds: float) -> None:
        """Takes no more jobs, waits for those that it has, and fails what is left after that."""
        with self._changed:
            self.accepting = False
            self._changed.wait_for(lambda: not self._unfinished(), seconds)
            failure = Failure.of(ShutdownError("the server shut down before the job was done"))
            for model in self._pool.models.values():
                for job in model.jobs:
                    model.end(job, "failed", failure)
            self._reconcile()

    def shutdown(self, force: bool) -> None:
        if os.getpid() == self._pid:
            with self._changed:
                self._stop(self.served_models(), force, "shutting down", for_good=True)

    def _stop(
        self, models: list[ServedModel], force: bool, reason: str, *, for_good: bool = False
    ) -> None:
        """Ends these models' workers, and returns once they have exited."""
        for model in models:
            if model.jobs and not force:
                raise BusyError(
                    f"{model.name} has unfinished jobs ({len(model.jobs)}); wait for them, cancel "
                    "them, or use force"
                )
        if for_good:
            self.accepting = False
        leaving = [worker for worker, model in self._pool.workers.items() if model in models]
        for model in models:
            self._pool.stop(model, reason)
            if not for_good:
                model.interrupt_background_jobs()
            model.cancel_all()
        self._reconcile()
        self._changed.wait_for(lambda: self._pool.workers.keys().isdisjoint(leaving), EXIT_SECONDS)

    def _on_notice(self, worker: WorkerHandle, notice: wire.Notice) -> None:
        if isinstance(notice, Progress) and self._on_progress:
            try:
                self._on_progress(notice)
            except Exception:
                log.exception("on_progress failed")
        if isinstance(notice, wire.LoadFailed) and self.suggests_names:
            notice = _with_hint(self._pool.workers[worker].options.source, notice.failure)
        with self._changed:
            model = self._pool.workers[worker]
            if model.worker is worker and self._pool.receive(model, worker, notice):
                self._reconcile()

    def _reclaim(self, size: int) -> None:
        with self._changed:
            self._pool.reclaim(size)

    def _on_exit(self, worker: WorkerHandle, status: int) -> None:
        with self._changed:
            self._pool.exited(worker, status)
            self._reconcile()

    def _reconcile(self) -> None:
        self._due = self._pool.reconcile()
        self._changed.notify_all()
        if self._timer is None and self._due < math.inf:
            self._timer = threading.Thread(
                target=self._keep_time, name="inferry-timer", daemon=True
            )
            self._timer.start()

    def _keep_time(self) -> None:
        """Reconciles whenever something is due. Its thread ends once nothing will be."""
        with self._changed:
            while self._due < math.inf:
                if (left := self._due - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                else:
                    self._reconcile()
            self._timer = None
