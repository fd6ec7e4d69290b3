"""A server's batches: made, cancelled, and taken up again after a restart or from a dead server."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from inferry.batch_files.records import route_of
from inferry.core import checks
from inferry.core.errors import BusyError, InferryError, OverloadedError, ShutdownError
from inferry.protocols.call import FetchImages
from inferry.protocols.rows import batch_route
from inferry.server.batches.progress import BatchProgress
from inferry.server.batches.records import (
    Batch,
    BatchBody,
    BatchTerms,
    Counts,
    File,
    now,
    window_seconds,
)
from inferry.server.batches.store import Store
from inferry.service.catalog import Catalog
from inferry.system.concurrency import Gate
from inferry.targets.local import LocalTarget

AT_ONCE = 4  # So that a small batch need not wait for the end of a large one.
WATCH_SECONDS = 2

log = logging.getLogger("inferry")


class Batches:
    """A server's unfinished batches, and its way to the store.

    It takes the state folder only once that is needed, so other servers may run beside it.
    """

    def __init__(self, folder: Path, catalog: Catalog, fetch_images: FetchImages | None) -> None:
        self._folder = folder
        self._catalog = catalog
        self._limits = catalog.supervisor.limits
        self._fetch_images = fetch_images
        self._store: Store | None = None
        self._was_asked_for = False  # Whether a client has used the store.
        self._unfinished: dict[str, BatchProgress] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._gate = Gate(AT_ONCE)

    @property
    def store(self) -> Store:
        """The store, for a client's request. The server then keeps the folder until it ends."""
        store = self._open()
        self._was_asked_for = True
        return store

    def _open(self) -> Store:
        if self._store is None:
            self._store = Store(self._folder, self._limits)
            for batch, terms in self._store.unfinished():
                log.info("carrying on with %s", batch.id)
                self._start(batch, terms, self._store)
        self._store.delete_expired()
        return self._store

    def resume(self) -> None:
        """Carries on with the batches that an earlier server left, and with any left later."""
        if Store.exists_in(self._folder):
            try:
                self._open()
            except BusyError:  # Another server has them.
                pass
            except InferryError as error:
                log.warning("%s", error)
        self._leave_if_idle()
        self._spawn(self._watch())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if self._store:
                self._store.catch_up()
                self._leave_if_idle()
            else:
                await self._take_over()

    async def _take_over(self) -> None:
        """Takes the folder if its server has died, and has left a batch that this one can run.

        A server with other models would only keep the folder from the one that comes back.
        """
        left = await asyncio.to_thread(Store.peek_at_unfinished, self._folder)
        sources = self._catalog.config.sources
        if any(terms.are_met_by(sources) for terms in left):
            with contextlib.suppress(InferryError):  # Most likely, its server lives.
                self._open()

    def _leave_if_idle(self) -> None:
        store = self._store
        if store and not (self._unfinished or self._was_asked_for or store.is_behind):
            store.close()
            self._store = None

    async def suspend(self) -> None:
        """Leaves every batch for the next start."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._store:
            self._store.catch_up()

    def create(self, body: BatchBody) -> Batch:
        store = self.store
        endpoint = route_of(body.endpoint)
        batch_route(endpoint, "endpoint")
        window = window_seconds(body.completion_window)
        if store.get(File, body.input_file_id).purpose != "batch":
            checks.refuse("input_file_id", "a file with the purpose batch", body.input_file_id)
        if not self._catalog.supervisor.accepting:
            raise ShutdownError("the server is shutting down")
        if len(self._unfinished) >= self._limits.queued_jobs:
            full = f"too many batches are unfinished: {self._limits.describe('queued_jobs')}"
            raise OverloadedError(full, retry_after=60)
        created_at = now()
        batch = Batch(
            id=f"batch_{secrets.token_hex(12)}",
            endpoint=endpoint,
            input_file_id=body.input_file_id,
            completion_window=body.completion_window,
            status="validating",
            created_at=created_at,
            expires_at=created_at + window,
            request_counts=Counts(),
            metadata=body.metadata,
        )
        expiry = body.output_expires_after
        terms = BatchTerms(self._catalog.config.sources, expiry.seconds if expiry else None)
        store.add_batch(batch, terms)
        self._start(batch, terms, store)
        return batch

    def latest(self, stored: Batch) -> Batch:
        """The batch as it stands. A running one's counts are stored only now and then."""
        progress = self._unfinished.get(stored.id)
        return progress.batch if progress else stored

    def cancel(self, batch_id: str) -> Batch:
        stored = self.store.get(Batch, batch_id)
        if progress := self._unfinished.get(batch_id):
            progress.cancel()
        batch = self.latest(stored)
        if batch.status not in ("cancelling", "cancelled"):
            raise BusyError(f"the batch is {batch.status}, and can no longer be cancelled")
        return batch

    def _start(self, batch: Batch, terms: BatchTerms, store: Store) -> None:
        progress = self._unfinished[batch.id] = BatchProgress(batch, terms, store, self._catalog)

        async def work() -> None:
            await progress.carry_on(
                self._gate, partial(LocalTarget, self._catalog, self._fetch_images)
            )
            del self._unfinished[batch.id]

        self._spawn(work())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
