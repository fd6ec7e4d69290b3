"""Takes a file's rows to a target, a window at a time, and records each as it ends."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

from inferry.batch_files.ledger import Identify, Ledger, LedgerEntry
from inferry.batch_files.output import OutputFile
from inferry.batch_files.records import encode_record, record_id
from inferry.core.errors import Failure, InvalidRequestError, WorkerError
from inferry.core.limits import Limits
from inferry.core.paths import expand_home
from inferry.core.results import BatchSummary
from inferry.system.concurrency import Gate, for_each, run_blocking, work_through
from inferry.system.files import locked, printable, storing
from inferry.targets.base import Target
from inferry.targets.identity import Fingerprints
from inferry.targets.records import RowReply

BYTES_IN_FLIGHT = 2**26  # Of all the rows that are running. A larger row runs alone.
TRIES_ALONE = 2  # One would not do, since a worker may also be killed from outside.


class BatchRun:
    """One run from an input file to an output file, which resumes whatever the output has.

    `on_progress` is called at the start, and then after every record. With an `endpoint`, a row
    for any other route is an error.
    """

    def __init__(
        self,
        target: Target,
        limits: Limits,
        identify: Identify,
        on_progress: Callable[[BatchSummary], object] | None = None,
        endpoint: str | None = None,
    ) -> None:
        self._target = target
        self._limits = limits
        self._identify = identify
        self._on_progress = on_progress
        self._endpoint = endpoint
        self._bytes_in_flight = Gate(BYTES_IN_FLIGHT)
        self._fingerprints = Fingerprints(target)
        self._summary = BatchSummary()

    def convert_blocking(self, source: Path, destination: Path) -> BatchSummary:
        """A pipe is copied first, in this thread, where Ctrl-C can end a wait for it."""
        source = expand_home(source)
        destination = expand_home(destination)
        if source.is_file() or not source.exists():
            return run_blocking(self.convert(source, destination))
        with (
            _open_input(source, OutputFile(destination)) as pipe,
            tempfile.TemporaryDirectory() as folder,
        ):
            copy = Path(folder, "in")
            with storing("a copy of the input"), copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            return run_blocking(self.convert(copy, destination, printable(source)))

    async def convert(
        self, source: Path, destination: Path, name: str | None = None
    ) -> BatchSummary:
        """`name` is what errors call the input, in place of its path."""
        output = OutputFile(destination)
        name = name or printable(source)
        with (
            _open_input(source, output) as stream,
            contextlib.closing(Ledger(self._fingerprints.known)) as ledger,
        ):
            with storing(f"a temporary copy of {name}"):
                await work_through(
                    ledger.fill(stream, name, self._limits, self._identify, self._endpoint)
                )
            with locked(output.lock_path, output.name):
                await self._fingerprints.learn(ledger.models())
                with output.storing():
                    await work_through(output.resume(ledger))
                self._report(
                    BatchSummary(
                        rows=ledger.row_count,
                        completed=output.resumed,
                        resumed=output.resumed,
                        outdated=output.outdated,
                    )
                )
                if output.resumed < ledger.row_count:  # Or a cluster would start for nothing.
                    await self._run_unfinished(ledger, output)
                with contextlib.suppress(OSError):  # Windows deletes it on its release.
                    output.lock_path.unlink()
        return self._summary

    async def _run_unfinished(self, ledger: Ledger, output: OutputFile) -> None:
        async def run_row(entry: LedgerEntry) -> None:
            reply = await self._answer(ledger, entry)
            if reply.code is None:
                await self._fingerprints.note_answer(entry.model)
            if file.closed:  # Recording another row has failed, and the run is ending.
                return
            own_id = record_id(entry.stamp(self._fingerprints.known))
            record = encode_record(own_id, entry.custom_id, entry.line, reply)
            try:
                with output.storing():
                    _append_whole(file, record)
                self._count(entry, reply)
            except Exception:
                file.close()  # So that nothing follows a torn line.
                raise

        async with self._target.connect():
            with output.storing():
                file = output.path.open("ab", buffering=0)
            with file:
                await for_each(ledger.unfinished(), run_row, self._target.window)
                with output.storing():
                    await asyncio.to_thread(os.fsync, file.fileno())

    async def _answer(self, ledger: Ledger, entry: LedgerEntry) -> RowReply:
        """A crash fails all the rows that were running. Only one that crashes alone is to blame."""
        reply = await self._send(ledger, entry, weight=entry.size)
        for _ in range(TRIES_ALONE):
            if reply.code != WorkerError.code:
                break
            reply = await self._send(ledger, entry, weight=BYTES_IN_FLIGHT)  # The whole gate.
        return reply

    async def _send(self, ledger: Ledger, entry: LedgerEntry, weight: int) -> RowReply:
        async with self._bytes_in_flight.hold(weight):
            row = ledger.read(entry)
            if isinstance(row, Failure):
                return RowReply.of(row.exception())
            return await self._target.answer(row)

    def _count(self, entry: LedgerEntry, reply: RowReply) -> None:
        before = self._summary
        if reply.code is None:
            after = msgspec.structs.replace(before, completed=before.completed + 1)
        else:
            first_error = before.first_error or _describe_error(entry, reply)
            after = msgspec.structs.replace(
                before, failed=before.failed + 1, first_error=first_error
            )
        self._report(after)

    def _report(self, summary: BatchSummary) -> None:
        self._summary = summary
        if self._on_progress:
            self._on_progress(summary)


def _append_whole(file: BinaryIO, data: bytes) -> None:
    """An unbuffered file may take only a part at a time.

    If the disk fills, that part is taken back: removing a torn line later needs room for a copy.
    """
    start = file.seek(0, os.SEEK_END)
    remaining = memoryview(data)
    try:
        while remaining:
            written = file.write(remaining)
            remaining = remaining[written:]
    except OSError:
        with contextlib.suppress(OSError):
            file.truncate(start)
        raise


def _describe_error(entry: LedgerEntry, reply: RowReply) -> str:
    where = f"line {entry.line}"
    message = printable(reply.message or "")
    return message if message.startswith(where) else f"{where}: {message}"


def _open_input(source: Path, output: OutputFile) -> BinaryIO:
    try:
        for written in (output.path, output.outdated_path):
            if written.exists() and source.samefile(written):
                raise InvalidRequestError(
                    "the output is the same file as the input", param="output"
                )
        return source.open("rb")
    except OSError as error:
        raise InvalidRequestError(f"cannot read {printable(source)}: {error.strerror}") from None
