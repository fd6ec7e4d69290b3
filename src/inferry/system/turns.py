"""Turns at costly work that threads share, which a cancelled job gives up before they come."""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from inferry.core.errors import JobCancelledError

# Work of this many bytes or characters lets smaller work that comes within a second go first.
SIZE_PER_SECOND = 100_000

# One condition serves all turns, so that a cancellation wakes its thread wherever that waits.
_changed = threading.Condition()


class Cancellation:
    """Whether one job is still wanted. Any thread may cancel it."""

    def __init__(self) -> None:
        self._cancelled = False

    def cancel(self) -> None:
        with _changed:
            self._cancelled = True
            _changed.notify_all()

    def check(self) -> None:
        if self._cancelled:
            raise JobCancelledError("the job was cancelled")

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Makes every turn that this thread takes within the block a turn of this job."""
        self.check()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def check_cancellation() -> None:
    """Raises if the job that this thread works for has been cancelled."""
    if cancellation := _current.get():
        cancellation.check()


class Turns:
    """A semaphore that lets small work go ahead of large, though never for ever.

    A thread whose job is cancelled stops waiting, with a `JobCancelledError`.
    """

    def __init__(self, at_once: int) -> None:
        self._free = at_once
        self._waiting: dict[object, float] = {}  # With each one's rank. The lowest goes first.

    @contextlib.contextmanager
    def take(self, size: int = 0) -> Iterator[None]:
        self._wait(time.monotonic() + size / SIZE_PER_SECOND)
        try:
            yield
        finally:
            with _changed:
                self._free += 1
                _changed.notify_all()

    def _wait(self, rank: float) -> None:
        place = object()
        with _changed:
            self._waiting[place] = rank
            try:
                while True:
                    check_cancellation()
                    if self._free and rank == min(self._waiting.values()):
                        self._free -= 1
                        return
                    _changed.wait()
            finally:
                del self._waiting[place]
                _changed.notify_all()
