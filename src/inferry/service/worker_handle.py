"""The supervisor's end of a worker process."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

import msgspec

from inferry.core.errors import WorkerError
from inferry.core.reports import CacheUse
from inferry.core.results import ModelInfo
from inferry.service import wire
from inferry.system import process
from inferry.system.channel import Channel

STOP_SECONDS = 5  # For a worker to finish writing its prefix cache. It is then killed.


class StallClock:
    """How long a worker has been waited for since it last made progress.

    It stands still while nothing is asked of the worker, and then goes on. So clients that each
    give up after a moment still add up to a stall.
    """

    def __init__(self) -> None:
        self.since = time.monotonic()  # As if the waiting had been unbroken.
        self._waited = 0.0

    def restart(self) -> None:
        self.since = time.monotonic()
        self._waited = 0.0

    def note_waiting(self) -> None:
        """The worker has been waited for until now, which may be the end of that."""
        self._waited = time.monotonic() - self.since

    def resume(self) -> None:
        self.since = time.monotonic() - self._waited


class WorkerHandle:
    """A worker process, with the latest that it has said of itself.

    One thread writes to it and another reads, so no call waits for the worker, however stuck.
    The supervisor's lock guards the fields.
    """

    def __init__(
        self,
        on_notice: Callable[["WorkerHandle", wire.Notice], None],
        on_exit: Callable[["WorkerHandle", int], None],
        keep_alive: float,
    ) -> None:
        # A load fills these three in turn.
        self.needs: wire.Needs | None = None
        self.grant: wire.Grant | None = None
        self.info: ModelInfo | None = None
        self.cache = CacheUse()
        self.threads = 0
        self.trimmed = False  # Whether it has given back its cache since its last job.
        self.keep_alive = keep_alive  # The idle seconds after which it is unloaded.
        self.unanswered_cancels = 0
        self.started_at = time.monotonic()
        self.stall_clock = StallClock()
        self.kill_at = math.inf  # Once it has been asked to stop.

        try:
            self._process, connection = process.start_child("inferry.service.worker")
        except OSError as error:
            raise WorkerError(f"cannot start a worker process: {error}") from None
        self.pid = self._process.pid
        self._channel = Channel(connection)
        # A key stands for one of `_unsent`, and None for the worker's end.
        self._outbox: queue.SimpleQueue[wire.Command | int | None] = queue.SimpleQueue()
        self._unsent: dict[int, wire.Submit] = {}
        self._writer = threading.Thread(target=self._write, name="inferry-writer", daemon=True)
        self._writer.start()
        threading.Thread(
            target=self._read, args=(on_notice, on_exit), name="inferry-reader", daemon=True
        ).start()

    def send(self, command: wire.Command) -> None:
        self._outbox.put(command)

    def submit(self, key: int, request: bytes) -> None:
        self._unsent[key] = wire.Submit(key, msgspec.Raw(request))
        self._outbox.put(key)

    def cancel(self, key: int) -> None:
        self._unsent.pop(key, None)  # Or such requests would pile up behind a stuck worker.
        self.unanswered_cancels += 1
        self.send(wire.Cancel(key))

    def stop(self) -> None:
        """Asks the worker to exit. One that has not loaded has nothing to save, and is killed."""
        if self.info is None:
            self.kill()
            return
        self.kill_at = time.monotonic() + STOP_SECONDS
        self.send(wire.Stop())

    def kill(self) -> None:
        self.kill_at = math.inf
        self._process.kill()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The reader sees the worker's end too.
            while (entry := self._outbox.get()) is not None:
                command = self._unsent.pop(entry, None) if isinstance(entry, int) else entry
                if command:
                    self._channel.send(command)
                del command  # Or a large request would be held until the next.

    def _read(
        self,
        on_notice: Callable[["WorkerHandle", wire.Notice], None],
        on_exit: Callable[["WorkerHandle", int], None],
    ) -> None:
        try:
            for notice in self._channel.receive(wire.Notice):
                on_notice(self, notice)
                del notice
        finally:
            status = process.reap(self._process)
            self._outbox.put(None)
            self._writer.join()
            self._channel.close()
            on_exit(self, status)
