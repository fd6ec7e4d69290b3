"""One batch, from its validation to its output files."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Generator
from pathlib import Path

import msgspec

from inferry.batch_files.output import OutputFile
from inferry.batch_files.records import read_records
from inferry.batch_files.run import BatchRun
from inferry.core.errors import InferryError, ShutdownError, StorageError
from inferry.core.results import BatchSummary
from inferry.server.batches.records import Batch, BatchTerms, Counts, File, Problem, Problems
from inferry.server.batches.store import Store, new_file_id
from inferry.service.catalog import Catalog
from inferry.system.concurrency import Gate, work_through
from inferry.system.files import replacing
from inferry.system.jsonl import encode_line
from inferry.targets.local import LocalTarget

SAVE_SECONDS = 2
DISK_RETRY_SECONDS = 10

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

    def cancel(self) -> None:
        if self.batch.status in ("validating", "in_progress"):
            batch = msgspec.structs.replace(self.batch)  # A copy, in case the save fails.
            batch.move_to("cancelling")
            self._store.save(batch)
            self.batch = batch
            if self._rows:
                self._rows.cancel()

    async def carry_on(self, gate: Gate, target: Callable[[], LocalTarget]) -> None:
        """Runs the remaining rows, and makes the output files. It waits out a full disk."""
        while True:
            try:
                if self.batch.status in ("validating", "in_progress"):
                    await self._run_rows(gate, target())
                return await self._finalize()
            except ShutdownError:
                return None
            except (OSError, sqlite3.Error, StorageError) as error:
                log.warning("%s waits for the disk: %s", self.batch.id, error)
                await asyncio.sleep(DISK_RETRY_SECONDS)

    async def _run_rows(self, gate: Gate, target: LocalTarget) -> None:
        self._rows = rows = asyncio.create_task(self._convert(gate, target))
        try:
            await asyncio.wait([rows])
        finally:
            rows.cancel()
            await asyncio.wait([rows])
        error = None if rows.cancelled() else rows.exception()
        if isinstance(error, OSError | sqlite3.Error | StorageError | ShutdownError):
            raise error
        if error:
            self.batch.errors = Problems([_problem(error)])
        if self.batch.status != "cancelling":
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

        That is the same for every model, so that a restart with other flags repeats no row.
        """
        then = self._terms.served
        now = self._catalog.config.sources
        if model in then and now.get(model) != then[model]:
            raise _NotServedError(f"the model {model} from {then[model]}")
        if model is None and list(now.values())[: len(then)] != list(then.values()):
            raise _NotServedError(f"{', '.join(then.values())} as its first models")
        return ""

    def _count(self, summary: BatchSummary) -> None:
        batch = self.batch
        batch.request_counts = Counts(summary.rows, summary.completed, summary.failed)
        if batch.status == "validating":
            batch.move_to("in_progress")
        if time.monotonic() > self._saved_at + SAVE_SECONDS:
            self._store.save(batch)
            self._saved_at = time.monotonic()
        self._store.claim(batch.id, self._records.stat().st_size if self._records.exists() else 0)

    async def _finalize(self) -> None:
        paths = [self._store.path(new_file_id()) for _ in range(2)]
        counts = [0, 0]  # As with the paths: the results, and then the errors.
        batch = msgspec.structs.replace(self.batch)  # A copy, in case the save fails.
        files = []
        try:
            if self._records.exists():
                try:
                    await work_through(_split(self._records, paths, counts))
                except InferryError as error:
                    batch.errors = Problems([_problem(error)])
                    counts = [0, 0]
            for kind, path, count in zip(("output", "error"), paths, counts, strict=True):
                if count:
                    name = f"{batch.id}_{kind}.jsonl"
                    size = path.stat().st_size
                    lifetime = self._terms.output_lifetime
                    files.append(File.new(path.name, size, name, "batch_output", lifetime))
                    setattr(batch, f"{kind}_file_id", path.name)
                else:
                    path.unlink(missing_ok=True)
            batch.request_counts = Counts(batch.request_counts.total, *counts)
            if batch.status == "cancelling":
                batch.move_to("cancelled")
            else:
                batch.move_to("failed" if batch.errors else "completed")
            self._store.save(batch, files)
        except BaseException:
            for path in paths:
                path.unlink(missing_ok=True)
            raise
        self.batch = batch
        self._store.release(batch.id)
        for path in (self._records, OutputFile(self._records).lock_path):
            with contextlib.suppress(OSError):
                path.unlink()
        log.info("%s is %s: %d rows completed, and %d failed", batch.id, batch.status, *counts)


def _split(records: Path, paths: list[Path], counts: list[int]) -> Generator[None, None, None]:
    """Splits the records into a file of results and a file of errors, and counts each."""
    with records.open("rb") as source, replacing(paths[0]) as good, replacing(paths[1]) as bad:
        for record in filter(None, read_records(source, "its record of rows")):
            line = encode_line(record) + b"\n"
            if record.get("error"):
                bad.write(line)
                counts[1] += 1
            else:
                good.write(line)
                counts[0] += 1
            yield


def _problem(error: BaseException) -> Problem:
    if isinstance(error, InferryError):
        return Problem(error.code, str(error), error.param, getattr(error, "line", None))
    log.error("a batch failed", exc_info=error)
    return Problem(InferryError.code, "the server failed; its log has the details")
