"""One batch, from its validation to its output files."""

import asyncio
import contextlib
import logging
import math
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from inferry.batch_files.output import OutputFile
from inferry.batch_files.run import BatchRun
from inferry.core.errors import InferryError, ShutdownError, StorageError
from inferry.core.results import BatchSummary
from inferry.server.batches.records import (
    RUNNING,
    Batch,
    BatchTerms,
    Counts,
    File,
    Problem,
    Problems,
    Status,
    now,
)
from inferry.server.batches.results import Results
from inferry.server.batches.store import Store, new_file_id, output_file_id
from inferry.service.catalog import Catalog
from inferry.system.concurrency import Gate, work_through
from inferry.targets.local import LocalTarget
from inferry.targets.pacing import Backoff

SAVE_SECONDS = 2
DISK_BACKOFF = Backoff(step=0.5, longest=10, doubles=True)
# A timer stands still while the machine sleeps, so the clock is read this often.
CLOCK_SECONDS = 60
_DISK_ERRORS = (OSError, sqlite3.Error, StorageError)

log = logging.getLogger("inferry")


class _NotServedError(Exception):
    """The server was started again, and another model would answer some rows, or none."""


class BatchProgress:
    """One unfinished batch, and the work that takes it to its end.

    Its file of records is the truth about its rows. After a restart any step may be taken again.
    """

    def __init__(self, batch: Batch, terms: BatchTerms, store: Store, catalog: Catalog) -> None:
        self.batch = batch
        self._terms = terms
        self._store = store
        self._catalog = catalog
        self._records = store.path(batch.id)
        self._rows: asyncio.Task[None] | None = None
        self._saved_at = 0.0
        self._disk_failures = 0  # In a row.
        self._was_cancelled = asyncio.Event()

    def cancel(self) -> None:
        """A batch whose files wait for room can be cancelled too, or it would hold that room."""
        is_stuck = self.batch.status == "finalizing" and self._disk_failures
        if self.batch.status in RUNNING or is_stuck:
            batch = msgspec.structs.replace(self.batch)  # A copy, in case the save fails.
            batch.move_to("cancelling")
            self._store.save(batch)
            self.batch = batch
            self._was_cancelled.set()
            if self._rows:
                self._rows.cancel()

    async def carry_on(self, gate: Gate, target: Callable[[], LocalTarget]) -> None:
        """Runs the remaining rows, and makes the output files. It waits out a full disk."""
        while True:
            self._was_cancelled.clear()
            try:
                if self.batch.status in RUNNING:
                    await self._run_rows(gate, target())
                return await self._finalize()
            except ShutdownError:
                return None
            except _DISK_ERRORS as error:
                if not self._disk_failures:
                    log.warning("%s waits for the disk: %s", self.batch.id, error)
                self._disk_failures += 1
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DISK_BACKOFF.seconds(self._disk_failures, None)):
                    await self._was_cancelled.wait()

    def _seconds_left(self) -> float:
        expires_at = self.batch.expires_at
        return math.inf if expires_at is None else expires_at - time.time()

    async def _run_rows(self, gate: Gate, target: LocalTarget) -> None:
        """Returns once every row has its record, or the batch is cancelled, expired or failed."""
        self._rows = rows = asyncio.create_task(self._convert(gate, target))
        try:
            while not rows.done() and (left := self._seconds_left()) > 0:
                await asyncio.wait([rows], timeout=min(left, CLOCK_SECONDS))
        finally:
            rows.cancel()
            await asyncio.wait([rows])
        error = None if rows.cancelled() else rows.exception()
        if isinstance(error, (*_DISK_ERRORS, ShutdownError)):
            raise error
        if error:
            self.batch.errors = Problems([_problem(error)])
        if self.batch.status != "cancelling":
            if rows.cancelled():
                self.batch.expired_at = now()  # It tells `_finalize` so, even after a restart.
            self.batch.move_to("finalizing")
        self._store.save(self.batch)

    async def _convert(self, gate: Gate, target: LocalTarget) -> None:
        limits = self._catalog.supervisor.limits
        source = self._store.path(self.batch.input_file_id)
        try:
            async with gate.hold():
                run = BatchRun(target, limits, self._check_served, self._count, self.batch.endpoint)
                await run.convert(source, self._records, "the input file")
        except _NotServedError as missing:
            log.warning("%s waits for a server that has %s", self.batch.id, missing)
            await asyncio.Future()

    def _check_served(self, model: str | None) -> str:
        """Raises if another model would now answer for this name, and else returns its identity.

        That is the same for every model. Only its fingerprint can make a row run again.
        """
        then = self._terms.served
        sources = self._catalog.config.sources
        if model in then and sources.get(model) != then[model]:
            raise _NotServedError(f"the model {model} from {then[model]}")
        if model is None and list(sources.values())[: len(then)] != list(then.values()):
            raise _NotServedError(f"{', '.join(then.values())} as its first models")
        return ""

    def _count(self, summary: BatchSummary) -> None:
        batch = self.batch
        if summary.completed > summary.resumed:
            self._disk_failures = 0
        batch.request_counts = Counts(summary.rows, summary.completed, summary.failed)
        if batch.status == "validating":
            batch.move_to("in_progress")
        if time.monotonic() > self._saved_at + SAVE_SECONDS:
            self._store.save(batch)
            self._saved_at = time.monotonic()
        self._store.claim(batch.id, self._records.stat().st_size if self._records.exists() else 0)

    async def _finalize(self) -> None:
        output = self._store.path(output_file_id(self.batch.id))
        errors = self._store.path(new_file_id())
        results = Results(self._records)
        try:
            await self._write_files(results, output, errors)
        except InferryError as error:  # The records are damaged.
            self.batch.errors = Problems([_problem(error)])
            results = Results(self._records)
        except BaseException:
            errors.unlink(missing_ok=True)
            raise
        batch = msgspec.structs.replace(self.batch)  # A copy, in case the save fails.
        files = []
        for kind, path in (("output", output), ("error", errors)):
            size = path.stat().st_size if path.exists() else 0
            if size:
                name = f"{batch.id}_{kind}.jsonl"
                lifetime = self._terms.output_lifetime
                files.append(File.new(path.name, size, name, "batch_output", lifetime))
                setattr(batch, f"{kind}_file_id", path.name)
            else:
                path.unlink(missing_ok=True)
        counts = (results.completed, results.failed)
        batch.request_counts = Counts(max(batch.request_counts.total, sum(counts)), *counts)
        batch.expired_at = None
        batch.move_to(_ending_of(batch, results))
        self._store.save(batch, files)
        self.batch = batch
        self._store.release(batch.id)
        working = OutputFile(self._records)
        for path in (self._records, working.lock_path, working.outdated_path):
            with contextlib.suppress(OSError):
                path.unlink()
        log.info("%s is %s: %d rows completed, and %d failed", batch.id, batch.status, *counts)

    async def _write_files(self, results: Results, output: Path, errors: Path) -> None:
        """Where there is no room for a copy, the records themselves become the output file.

        If it would then have errors in it, that is done only for a batch that is being cancelled.
        """
        is_cancelled = self.batch.status == "cancelling"
        expired_input = None
        if self.batch.expired_at and not is_cancelled:
            expired_input = self._store.path(self.batch.input_file_id)
        await work_through(results.count())
        limits = self._catalog.supervisor.limits
        try:
            await work_through(results.split(output, errors, expired_input, limits))
        except OSError:
            needs_error_file = results.failed or expired_input
            if needs_error_file and not is_cancelled:
                raise
            errors.unlink(missing_ok=True)
            if self._records.exists():
                self._records.replace(output)


def _ending_of(batch: Batch, results: Results) -> Status:
    if batch.status == "cancelling":
        return "cancelled"
    if batch.errors:
        return "failed"
    return "expired" if results.expired else "completed"


def _problem(error: BaseException) -> Problem:
    if isinstance(error, InferryError):
        return Problem(error.code, str(error), error.param, getattr(error, "line", None))
    log.error("a batch failed", exc_info=error)
    return Problem(InferryError.code, "the server failed; its log has the details")
