"""Runs image jobs one after another, in a thread that leaves the worker free to hear a cancel."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from inferry.backends.diffusion import DiffusionBackend
from inferry.core.drawing import Stage, StageUpdate
from inferry.core.errors import JobCancelledError
from inferry.core.events import Progress
from inferry.core.reports import CacheUse, Finished, Report, StepReports, failure_of
from inferry.diffusion.model import Order
from inferry.diffusion.stages import Stages
from inferry.system import host

HEARTBEAT_SECONDS = 0.5  # A single step may take longer than a worker may be silent.


class Engine:
    def __init__(
        self,
        backend: DiffusionBackend,
        stages: Stages,
        publish: Callable[[StepReports], None],
        on_progress: Callable[[Progress], None],
    ) -> None:
        self.backend, self.on_progress = backend, on_progress
        self._stages, self._publish = stages, publish
        self._thread = ThreadPoolExecutor(1, "inferry-images")
        self.orders: dict[int, Order] = {}  # Those that are still wanted.

    def add(self, order: Order, key: int) -> None:
        self.orders[key] = order
        self._thread.submit(self._run, key)

    def cancel(self, key: int) -> None:
        self.orders.pop(key, None)

    def report(self, key: int, report: Report | None) -> None:
        self._publish(StepReports([(key, report)] if report else [], [], CacheUse()))

    def step(self) -> bool:
        return False

    def trim(self) -> None:
        self._thread.submit(self._stages.trim)

    def _run(self, key: int) -> None:
        if (order := self.orders.get(key)) is None:
            return
        failure = None
        try:
            self._stages.run(order, _Reporter(self, key))
        except Exception as error:
            failure = failure_of(error)
        if failure:  # Only now are the error's frames gone, with their tensors.
            self.backend.trim()
        if self.orders.pop(key, None):
            self.report(key, Finished(failure=failure))


class _Reporter:
    """Once its job is no longer wanted, it raises."""

    def __init__(self, engine: Engine, key: int) -> None:
        self._engine, self._key, self._heard_at = engine, key, time.monotonic()

    def pulse(self) -> None:
        if self._key not in self._engine.orders:
            raise JobCancelledError("the job was cancelled")
        if (now := time.monotonic()) - self._heard_at > HEARTBEAT_SECONDS:
            self._heard_at = now
            self._engine.report(self._key, None)

    def loading(self, progress: Progress) -> None:
        self.pulse()
        self._engine.on_progress(progress)

    def report(self, report: Report) -> None:
        self.pulse()
        self._engine.report(self._key, report)

    def progress(self, stage: Stage, step: int, total: int) -> None:
        used = host.process_memory(os.getpid())[0] + self._engine.backend.device_bytes()
        self.report(StageUpdate(stage=stage, step=step, total=total, memory_bytes=used))
