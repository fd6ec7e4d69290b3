"""Takes a file's rows to a target, a window at a time, and records each as it ends."""

import asyncio
import contextlib
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, Protocol

import msgspec

from inferry.batch_files.ledger import Entry, Identify, Ledger
from inferry.batch_files.output import Output
from inferry.batch_files.records import Reply, Row, encode_record
from inferry.core.errors import Failure, InvalidRequestError, WorkerError
from inferry.core.limits import Limits
from inferry.core.paths import expand_home
from inferry.core.results import BatchSummary
from inferry.system.concurrency import for_each, run_blocking, work_through
from inferry.system.files import locked, printable, storing

WINDOW_BYTES = 2**26  # Of the rows in flight, unless one is larger.
TRIES_ALONE = 2  # A worker may also be killed from outside.


class Target(Protocol):
    """What answers rows."""

    @property
    def window(self) -> int:
        """The most rows that it wants in flight. It is read once the target is connected."""

    def connect(self) -> contextlib.AbstractAsyncContextManager[object]:
        """Rows are answered within it. A run that has nothing to do never enters it."""

    async def answer(self, row: Row) -> Reply:
        """A row's own failure is a reply. It raises where no other row would fare better."""


class Run:
    """One file to another. `on_progress` hears of the start, and then of every record."""

    def __init__(
        self,
        target: Target,
        limits: Limits,
        identify: Identify,
        on_progress: Callable[[BatchSummary], object] = id,
        endpoint: str | None = None,
    ) -> None:
        self._target, self._limits, self._identify = target, limits, identify
        self._on_progress, self._endpoint = on_progress, endpoint
        self._turns, self._recording = _Turns(), False
        self._summary = BatchSummary()

    def convert_blocking(self, source: Path, path: Path) -> BatchSummary:
        """A pipe is copied first, in this thread, where Ctrl-C can end a wait for it."""
        source, path = expand_home(source), expand_home(path)
        if source.is_file() or not source.exists():
            return run_blocking(self.convert(source, path))
        with _open_input(source, Output(path)) as pipe, tempfile.TemporaryDirectory() as folder:
            with storing("a copy of the input"), (copy := Path(folder, "in")).open("wb") as file:
                shutil.copyfileobj(pipe, file)
            return run_blocking(self.convert(copy, path, printable(source)))

    async def convert(self, source: Path, path: Path, name: str | None = None) -> BatchSummary:
        output, name = Output(path), name or printable(source)
        self._storing = partial(storing, f"the results in {output.name}")
        with _open_input(source, output) as stream, contextlib.closing(Ledger()) as ledger:
            with storing(f"a temporary copy of {name}"):
                await work_through(
                    ledger.fill(stream, name, self._limits, self._identify, self._endpoint)
                )
            with locked(output.lock_path, output.name):
                with self._storing():
                    await work_through(output.resume(ledger))
                await self._finish(ledger, output)
                with contextlib.suppress(OSError):  # Windows deletes it on its release.
                    output.lock_path.unlink()
        return self._summary

    async def _finish(self, ledger: Ledger, output: Output) -> None:
        done = output.resumed
        self._summary = BatchSummary(ledger.rows, done, 0, done, output.outdated)
        self._on_progress(self._summary)
        if done == ledger.rows:
            return
        async with self._target.connect():
            with self._storing():
                file = output.path.open("ab", buffering=0)
            with file:
                await for_each(
                    ledger.unfinished(),
                    lambda entry: self._do(ledger, entry, file),
                    min(self._target.window, ledger.rows - done),
                )
                with self._storing():
                    await asyncio.to_thread(os.fsync, file.fileno())

    async def _do(self, ledger: Ledger, entry: Entry, file: BinaryIO) -> None:
        """A crash fails all the rows that were running. Only one that crashes alone is to blame."""
        for tries in range(1 + TRIES_ALONE):
            async with self._turns.take(entry.size, alone=tries > 0):
                row = ledger.row(entry)
                reply = (
                    Reply.of(row.exception())
                    if isinstance(row, Failure)
                    else await self._target.answer(row)
                )
                del row
            if reply.code != WorkerError.code:
                break
        if self._recording:  # Another row has failed at it, and this one is not cancelled yet.
            return
        self._recording = True
        self._record(entry, reply, file)
        self._recording = False
        await asyncio.sleep(0)  # Rows that fail at once must not keep the loop to themselves.

    def _record(self, entry: Entry, reply: Reply, file: BinaryIO) -> None:
        with self._storing():
            record = memoryview(encode_record(entry.id, entry.custom_id, entry.line, reply))
            while record:
                record = record[file.write(record) :]
        before, failed = self._summary, reply.code is not None
        self._summary = msgspec.structs.replace(
            before,
            completed=before.completed + (not failed),
            failed=before.failed + failed,
            first_error=before.first_error or (_describe(entry, reply) if failed else None),
        )
        self._on_progress(self._summary)


class _Turns:
    """Rows fly together up to a size, or one flies alone. Those that wait to do so go first."""

    def __init__(self) -> None:
        self._flying = self._bytes = self._suspects = 0
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self, size: int, *, alone: bool) -> AsyncIterator[None]:
        self._suspects += alone
        try:
            while not self._has_room(size, alone):
                self._changed.clear()
                await self._changed.wait()
            self._flying, self._bytes = self._flying + 1, self._bytes + size
            try:
                yield
            finally:
                self._flying, self._bytes = self._flying - 1, self._bytes - size
        finally:
            self._suspects -= alone
            self._changed.set()

    def _has_room(self, size: int, alone: bool) -> bool:
        if alone or self._suspects:
            return alone and not self._flying
        return not self._flying or self._bytes + size <= WINDOW_BYTES


def _describe(entry: Entry, reply: Reply) -> str:
    place, message = f"line {entry.line}", printable(reply.message or "")
    return message if message.startswith(place) else f"{place}: {message}"


def _open_input(source: Path, output: Output) -> BinaryIO:
    try:
        if any(
            path.exists() and source.samefile(path) for path in (output.path, output.outdated_path)
        ):
            raise InvalidRequestError("the output is the same file as the input", param="output")
        return source.open("rb")
    except OSError as error:
        raise InvalidRequestError(f"cannot read {printable(source)}: {error.strerror}") from None
