"""Takes jobs from any thread, and keeps the fleet under one lock."""

import itertools
import logging
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Callable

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
from inferry.core.status import JobStatus, Status
from inferry.service import wire
from inferry.service.budget import BYTES_PER_PIXEL, USUAL_IMAGE_PIXELS, Reservation
from inferry.service.job_state import JobState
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


class Supervisor:
    def __init__(self, settings: Settings, on_progress: Callable[[Progress], None] | None) -> None:
        self.limits = settings.limits
        self._on_progress = on_progress
        self._fleet = WorkerPool(
            settings, lambda: WorkerHandle(self._on_notice, self._on_exit), self._reclaim
        )
        self.budget = self._fleet.budget
        self._changed = threading.Condition()
        self._keys = itertools.count(1)
        self.accepting = True
        self._due = math.inf
        self._timer: threading.Thread | None = None
        self._pid = os.getpid()

    def register(self, options: ModelOptions, name: str | None) -> str:
        """Without a name, a model goes by its source; other options for it get `#2`, `#3`, …"""
        numbered = (f"{options.source}#{number}" for number in itertools.count(2))
        with self._changed:
            for candidate in [name] if name else itertools.chain([options.source], numbered):
                slot = self._fleet.slots.setdefault(candidate, ServedModel(candidate, options))
                if slot.options == options:
                    return candidate
        raise InvalidRequestError(f"two different models are named {name}", param="model")

    def forget(self, name: str) -> None:
        """Drops a model that has neither jobs nor a worker."""
        with self._changed:
            if (slot := self._fleet.slots.get(name)) and not (slot.busy or slot.link):
                del self._fleet.slots[name]

    def hold(self, options: ModelOptions) -> str:
        """Registers a model for a pipeline, which must `let_go` of it."""
        with self._changed:
            self.slot(name := self.register(options, None)).pipelines += 1
            return name

    def let_go(self, name: str) -> None:
        """The last pipeline ends the worker, unless it has others' jobs."""
        with self._changed:
            slot = self.slot(name)
            slot.pipelines -= 1
            if not (slot.pipelines or slot.busy):
                self._stop([slot], False, "its last pipeline was closed")
                if slot.options.onnx_data and not slot.pipelines:
                    self.forget(name)

    def slots(self) -> list[ServedModel]:
        with self._changed:
            return list(self._fleet.slots.values())

    def slot(self, name: str) -> ServedModel:
        if slot := self._fleet.slots.get(name):
            return slot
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
        """A caller that keeps the output for a while gives its own reservation, and releases it.

        A `background` job gives way to all others.
        """
        if os.getpid() != self._pid:
            raise InferryError("a Session does not survive a fork; make one in each process")
        job_id = f"job-{secrets.token_hex(12)}" if job_id is None else check_job_id(job_id)
        check_request(request, self.limits)
        own = reservation or Reservation(self.budget)
        ticket = JobState(job_id, model, request, own, self._decoding_bytes(request))
        ticket.owns_reservation = reservation is None
        with self._changed:
            ticket.key = next(self._keys) + BACKGROUND_KEYS * background
            try:
                slot = self._admit(ticket)
            except InferryError:
                ticket.end("cancelled")
                raise
            slot.enqueue(ticket)
            self._reconcile()
        return ticket

    def _decoding_bytes(self, request: Request) -> int:
        """Reads only the images' headers, and refuses one that is past a limit."""
        if not (images := images_of(request)):
            return 0
        from inferry.media.images import Pages  # Slow to import.

        sizes = [size for image in images for size in Pages.of(image, self.limits).sizes]
        self.limits.enforce("images", len(sizes), "messages", "images and pages")
        largest = max(width * height for width, height in sizes)
        return BYTES_PER_PIXEL * max(0, largest - USUAL_IMAGE_PIXELS)

    def _admit(self, ticket: JobState) -> ServedModel:
        if not self.accepting:
            raise ShutdownError("the session is shutting down, and takes no more jobs")
        slot = self.slot(ticket.model)
        if slot.queued_like(ticket) >= self.limits.queued_jobs:
            full = f"the queue of {slot.name} is full: {self.limits.describe('queued_jobs')}"
            raise OverloadedError(full, retry_after=1)
        if self._find(ticket.id):
            raise BusyError(f"an unfinished job has the id {ticket.id} already")
        return slot

    def _find(self, job_id: str) -> JobState | None:
        tickets = (ticket for slot in self._fleet.slots.values() for ticket in slot.tickets)
        return next((ticket for ticket in tickets if ticket.id == job_id), None)

    def cancel(self, ticket: JobState) -> bool:
        """Ends the job at once; its worker drops it before the next step."""
        with self._changed:
            if ticket.ending:
                return False
            self.slot(ticket.model).end(ticket, "cancelled")
            self._reconcile()
            return True

    def cancel_by_id(self, job_id: str) -> JobStatus:
        with self._changed:
            if (ticket := self._find(job_id)) is None:
                raise JobNotFoundError(f"the job {job_id!r} is unknown, or has finished already")
            self.cancel(ticket)
            return self.job_status(ticket)

    def job_status(self, ticket: JobState) -> JobStatus:
        with self._changed:
            return (
                ticket.status(ticket.ending)
                if ticket.ending
                else self.slot(ticket.model).job_status(ticket)
            )

    def jobs(self) -> list[JobStatus]:
        with self._changed:
            tickets = (ticket for slot in self._fleet.slots.values() for ticket in slot.tickets)
            return list(map(self.job_status, sorted(tickets, key=lambda ticket: ticket.key)))

    def status(self) -> Status:
        with self._changed:
            slots = self._fleet.slots.values()
            return Status(
                workers=[slot.worker_status(slot.link) for slot in slots if slot.link],
                models=[slot.status() for slot in slots],
                budget=self.budget.status(),
                cores=self._fleet.cores,
                accepting=self.accepting,
            )

    def unload(self, name: str, force: bool) -> None:
        with self._changed:
            self._stop([self.slot(name)], force, "asked to")

    def drain(self, seconds: float) -> None:
        """Takes no more jobs, waits for those that it has, and fails what is left after that."""
        with self._changed:
            self.accepting = False
            slots = self._fleet.slots.values()
            self._changed.wait_for(lambda: not any(slot.busy for slot in slots), seconds)
            for slot in slots:
                slot.end_all(
                    Failure.of(ShutdownError("the server shut down before the job was done"))
                )
            self._reconcile()

    def shutdown(self, force: bool) -> None:
        if os.getpid() == self._pid:
            with self._changed:
                self._stop(self.slots(), force, "shutting down", last=True)

    def _stop(
        self, slots: list[ServedModel], force: bool, reason: str, *, last: bool = False
    ) -> None:
        """Returns once the workers have exited."""
        if not force and (busy := next((slot for slot in slots if slot.busy), None)):
            raise BusyError(
                f"{busy.name} has unfinished jobs ({len(busy.tickets)}); wait for them, cancel "
                "them, or use force"
            )
        self.accepting &= not last
        leaving = [link for link, slot in self._fleet.links.items() if slot in slots]
        for slot in slots:
            self._fleet.stop(slot, reason)
            slot.end_all()
        self._reconcile()
        self._changed.wait_for(lambda: self._fleet.links.keys().isdisjoint(leaving), EXIT_SECONDS)

    def _on_notice(self, link: WorkerHandle, notice: wire.Notice) -> None:
        if isinstance(notice, Progress) and self._on_progress:
            try:
                self._on_progress(notice)
            except Exception:
                log.exception("on_progress failed")
        with self._changed:
            slot = self._fleet.links[link]
            if slot.link is link and self._fleet.receive(slot, link, notice):
                self._reconcile()

    def _reclaim(self, size: int) -> None:
        with self._changed:
            self._fleet.reclaim(size)

    def _on_exit(self, link: WorkerHandle, status: int) -> None:
        with self._changed:
            self._fleet.exited(link, status)
            self._reconcile()

    def _reconcile(self) -> None:
        self._due = self._fleet.reconcile()
        self._changed.notify_all()
        if self._timer is None and self._due < math.inf:
            self._timer = threading.Thread(
                target=self._keep_time, name="inferry-timer", daemon=True
            )
            self._timer.start()

    def _keep_time(self) -> None:
        """Runs only while something will be due."""
        with self._changed:
            while self._due < math.inf:
                if (left := self._due - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                else:
                    self._reconcile()
            self._timer = None
