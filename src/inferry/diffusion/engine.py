"""Runs image jobs one after another, in a thread that leaves the worker free to hear a cancel."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from inferry.backends.diffusion import DiffusionBackend
from inferry.core.errors import JobCancelledError
from inferry.core.events import Progress
from inferry.core.images import Stage, StageUpdate
from inferry.core.reports import CacheUse, Finished, Report, StepReports, failure_of
from inferry.diffusion.model import ImagePlan
from inferry.diffusion.stages import Stages
from inferry.system import host

HEARTBEAT_SECONDS = 0.5  # A single step may take longer than a worker may be silent.

log = logging.getLogger("inferry")


class Engine:
    """The queue of image jobs. Unlike the other engines, it does no work in `step`."""

    def __init__(
        self,
        backend: DiffusionBackend,
        stages: Stages,
        publish: Callable[[StepReports], None],
        on_progress: Callable[[Progress], None],
    ) -> None:
        self.backend = backend
        self.on_progress = on_progress
        self._stages = stages
        self._publish = publish
        self._thread = ThreadPoolExecutor(1, "inferry-images")
        self.plans: dict[int, ImagePlan] = {}  # By key, those of the jobs that have not ended.

    def add(self, plan: ImagePlan, key: int) -> None:
        self.plans[key] = plan
        self._thread.submit(self._run, key)

    def cancel(self, key: int) -> None:
        self.plans.pop(key, None)

    def report(self, key: int, report: Report) -> None:
        self._publish(StepReports([(key, report)], [], CacheUse()))

    def heartbeat(self) -> None:
        """Publishes no report, which shows that the worker has not stalled."""
        self._publish(StepReports([], [], CacheUse()))

    def step(self) -> bool:
        return False

    def trim(self) -> None:
        self._thread.submit(self._stages.trim)

    def _run(self, key: int) -> None:
        plan = self.plans.get(key)
        if plan is None:  # It was cancelled while it waited.
            return
        failure = None
        try:
            self._stages.run(plan, _Reporter(self, key))
        except BaseException as error:  # Also a panic in a library, or the job would never end.
            failure = failure_of(error)
        if failure:  # Only now are the error's frames gone, with their tensors.
            try:
                self.backend.trim()
            except Exception:  # The job must still end.
                log.exception("cannot free a failed job's memory")
        if self.plans.pop(key, None):
            self.report(key, Finished(failure=failure))


class _Reporter:
    """Passes on one job's reports. Once the job is cancelled, each of its methods raises."""

    def __init__(self, engine: Engine, key: int) -> None:
        self._engine = engine
        self._key = key
        self._last_heartbeat = time.monotonic()

    def pulse(self) -> None:
        if self._key not in self._engine.plans:
            raise JobCancelledError("the job was cancelled")
        now = time.monotonic()
        if now - self._last_heartbeat > HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            self._engine.heartbeat()

    def loading(self, progress: Progress) -> None:
        self.pulse()
        self._engine.on_progress(progress)

    def report(self, report: Report) -> None:
        self.pulse()
        self._engine.report(self._key, report)

    def progress(self, stage: Stage, step: int, total: int) -> None:
        resident, _ = host.process_memory(os.getpid())
        used = resident + self._engine.backend.device_bytes()
        self.report(StageUpdate(stage=stage, step=step, total=total, memory_bytes=used))
