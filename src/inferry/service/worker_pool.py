"""Brings the workers in line with the jobs: starts, memory, dispatch, cores and idleness."""

import logging
import math
import time
from collections.abc import Callable

from inferry.core.checks import format_size
from inferry.core.errors import Failure, InferryError, OverloadedError, WorkerError
from inferry.core.reports import StepReports, is_background
from inferry.core.results import ModelInfo
from inferry.service import wire
from inferry.service.budget import Budget
from inferry.service.served_model import ServedModel
from inferry.service.settings import Settings
from inferry.service.worker_handle import WorkerHandle
from inferry.system import host, process

# Requests give memory back without a word, so a load that waits for room looks again this often.
ROOM_POLL_SECONDS = 0.5

log = logging.getLogger("inferry")


class WorkerPool:
    """The supervisor's lock guards it.

    Nothing here is scheduled for later. `reconcile` looks at how things stand, does what is due,
    and says when to look again; so no timer from an earlier idle spell can touch new work.
    """

    def __init__(
        self,
        settings: Settings,
        start_worker: Callable[[], WorkerHandle],
        reclaim: Callable[[int], None],
    ) -> None:
        self.slots: dict[str, ServedModel] = {}
        self.links: dict[
            WorkerHandle, ServedModel
        ] = {}  # With those that were stopped, until they have exited.
        self.budget = Budget(settings.memory, reclaim)
        self.cores = host.usable_cores()
        self._settings, self._start_worker = settings, start_worker

    def reconcile(self) -> float:
        """Returns the time at which something may next be due."""
        now = time.monotonic()
        due = min((self._tend(slot, now) for slot in self.slots.values()), default=math.inf)
        blocked = self._grant_memory()
        self._dispatch(blocked)
        self._share_cores()
        # What was just granted or dispatched is now under the watch for stalls.
        watch = self._settings.limits.stall_seconds if blocked == math.inf else ROOM_POLL_SECONDS
        return min(due, now + watch) if any(slot.busy for slot in self.slots.values()) else due

    def stop(self, slot: ServedModel, reason: str) -> None:
        if link := slot.link:
            log.info("unloading %s: %s", slot.name, reason)
            slot.link = None
            link.kill()

    def reclaim(self, size: int) -> None:
        """For a request, which cannot wait: a killed worker's memory counts as free at once."""
        for slot in sorted(self.slots.values(), key=lambda slot: slot.idle_since):
            if size > 0 and (link := slot.link) and link.grant and not slot.busy:
                self.stop(slot, "a request needs its memory")
                self.budget.change_workers(-link.grant.size)
                size, link.grant = size - link.grant.size, None

    def receive(self, slot: ServedModel, link: WorkerHandle, notice: wire.Notice) -> bool:
        """Returns whether the fleet should reconcile."""
        link.heard_at = time.monotonic()
        match notice:
            case StepReports():
                link.cache = notice.cache
                return slot.receive(notice)
            case wire.Needs():
                link.needs = notice
            case ModelInfo():
                link.info = slot.info = notice
                slot.statistics.loads += 1
                log.info("loaded %s: %s", slot.name, notice.summary())
            case wire.LoadFailed():
                self._give_up(slot, notice.failure)
        return True

    def exited(self, link: WorkerHandle, status: int) -> None:
        slot = self.links.pop(link)
        self.budget.change_workers(-link.grant.size if link.grant else 0)
        if slot.link is link:
            self._crash(slot, link, process.describe_exit(status))

    def _crash(self, slot: ServedModel, link: WorkerHandle, cause: str) -> None:
        error = WorkerError(f"the worker for {slot.name} {cause}")
        log.warning("%s", error)
        slot.link = None
        link.kill()
        slot.crashed(link, Failure.of(error))

    def _give_up(self, slot: ServedModel, failure: Failure) -> None:
        self.stop(slot, failure.message)
        slot.end_all(failure)

    def _tend(self, slot: ServedModel, now: float) -> float:
        """Does what time has made due for one model, and returns when more will be."""
        link, settings, due = slot.link, self._settings, math.inf
        if link is None:
            if slot.queued and now < slot.retry_at:
                return slot.retry_at
            if slot.queued:
                self._start(slot)
        elif not slot.busy:
            due, trim_at = (
                slot.idle_since + settings.idle_unload,
                slot.idle_since + settings.idle_trim,
            )
            if now >= due:
                self.stop(slot, f"idle for {settings.idle_unload:g} s")
                return math.inf
            if link.info and not link.trimmed and now >= trim_at:
                link.trimmed = True
                link.send(wire.Trim())
            due = min(due, trim_at) if now < trim_at else due
        elif slot.running or (link.info is None and (link.grant or not link.needs)):
            due = link.heard_at + settings.limits.stall_seconds
            if now >= due:
                self._crash(
                    slot, link, f"has stalled, and {settings.limits.describe('stall_seconds')}"
                )
        return due

    def _start(self, slot: ServedModel) -> None:
        try:
            slot.link = link = self._start_worker()
        except InferryError as error:
            slot.end_all(Failure.of(error))
            return
        self.links[link] = slot
        link.send(wire.Open(slot.options, self._settings.limits))

    def _grant_memory(self) -> float:
        """Lets workers load, by their jobs' rank. Returns the key of a job that waits for room."""
        asking = [
            (next(iter(slot.queued)), slot, link, link.needs)
            for link, slot in self.links.items()
            if slot.link is link and slot.queued and link.needs and not link.grant
        ]
        for key, slot, link, needs in sorted(asking, key=lambda entry: entry[0]):
            threads = slot.options.threads or self.cores
            try:
                grant = self.budget.plan(slot.name, needs, slot.options, threads)
            except InferryError as error:
                self._give_up(slot, Failure.of(error))
                continue
            if grant.size > self.budget.room_for_workers:
                if any(other.grant for other in self.links):
                    self._evict(grant.size, key, slot.name)
                    return key
                full = f"waiting requests leave no room in the memory budget to load {slot.name}"
                self._give_up(slot, Failure.of(OverloadedError(full, retry_after=1)))
                continue
            if grant.context < needs.max_context and not (
                slot.options.context or slot.options.cache_tokens
            ):
                log.warning(
                    "the memory budget of %s leaves %s a context of %d of its %d tokens",
                    format_size(self.budget.total),
                    slot.name,
                    grant.context,
                    needs.max_context,
                )
            self.budget.change_workers(grant.size)
            link.grant, link.threads, link.heard_at = grant, threads, time.monotonic()
            link.send(grant)
        return math.inf

    def _evict(self, size: int, key: int, name: str) -> None:
        """Stops the least recently used workers that have no job ahead of `key`.

        A running job is ahead, unless it is in the background and that one is not.
        """
        held = [(slot, link, link.grant.size) for link, slot in self.links.items() if link.grant]
        leaving = sum(share for slot, link, share in held if slot.link is not link)
        short = size - self.budget.room_for_workers - leaving
        for slot, link, share in sorted(held, key=lambda each: (each[0].busy, each[0].idle_since)):
            working = slot.running and (is_background(key) or not slot.in_background)
            in_use = working or next(iter(slot.queued), math.inf) < key
            if short > 0 and slot.link is link and not in_use:
                self.stop(slot, f"{name} needs its memory")
                yielded = OverloadedError(
                    f"{name} needed this background job's memory", retry_after=1
                )
                for ticket in list(slot.running.values()):
                    slot.end(ticket, "failed", Failure.of(yielded))
                short -= share

    def _dispatch(self, blocked: float) -> None:
        """By rank, over all models. None passes a job that waits for memory."""
        slots = self.slots.values()
        while heads := [(ticket, slot) for slot in slots if (ticket := slot.next_ticket())]:
            ticket, slot = min(heads, key=lambda head: head[0].key)
            # Background jobs take no active place from others.
            running = (key for each in slots for key in each.running)
            active = sum(is_background(key) <= is_background(ticket.key) for key in running)
            if ticket.key > blocked or active >= self._settings.max_active_jobs:
                return
            slot.dispatch(ticket)

    def _share_cores(self) -> None:
        """Workers that compute at once split the cores, so that none spins against another.

        One that has only background jobs keeps a single core beside any other.
        """
        slots = [slot for slot in self.slots.values() if slot.running or slot.state == "loading"]
        pressed = not all(slot.in_background for slot in slots)
        working = [
            (slot.link, 1 if pressed and slot.in_background else slot.link.grant.threads)
            for slot in slots
            if slot.link and slot.link.grant
        ]
        left = self.cores
        for index, (link, most) in enumerate(sorted(working, key=lambda each: each[1])):
            share = most if len(working) == 1 else min(most, max(1, left // (len(working) - index)))
            left -= share
            if link.threads != share:
                link.threads = share
                link.send(wire.UseThreads(share))
