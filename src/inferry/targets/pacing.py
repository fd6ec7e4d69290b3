"""How many requests are in flight, when one has stalled, and how long to wait before a retry."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from inferry.system.concurrency import Gate
from inferry.targets.records import SendError, SendFailure

FIRST_WINDOW = 8
BUSY_STATUSES = (429, 503)  # These ask for fewer requests.
# Shares of the timeout. A reply that begins sooner than the first grows the window, and one that
# begins later than the second halves it.
FAST_SHARE = 0.1
SLOW_SHARE = 0.5


class Pacing(NamedTuple):
    """How hard a run may press its target."""

    concurrency: int  # The most requests in flight.
    timeout: float  # The seconds that a request may go without progress.


class Backoff(NamedTuple):
    """The wait before a retry: what the target asked for, or else longer after each failure."""

    step: float
    longest: float = math.inf
    longest_asked: float = math.inf  # A target is not obeyed beyond this.
    doubles: bool = False  # If not, each failed try adds one step.

    def seconds(self, failed_tries: int, retry_after: float | None) -> float:
        if retry_after:
            return min(retry_after, self.longest_asked)
        steps = 2 ** min(failed_tries - 1, 30) if self.doubles else failed_tries
        return min(self.step * steps, self.longest)


class CongestionWindow:
    """A limit on the requests in flight that halves under strain and grows back, as TCP's does.

    Requests are numbered as they are sent. One that was sent before the last halving says nothing
    about the present size, so it neither shrinks nor grows the window.
    """

    def __init__(self, first_size: int, largest_size: int) -> None:
        self._size: float = min(first_size, largest_size)
        self._largest_size = largest_size
        self._gate = Gate(int(self._size))
        self._numbers = itertools.count(1)
        self._halved_at = 0  # Among the requests' numbers.

    @contextlib.asynccontextmanager
    async def admit(self) -> AsyncIterator[int]:
        """Waits for room, and gives the request's number."""
        async with self._gate.hold():
            yield next(self._numbers)

    def shrink(self, number: int) -> None:
        if number > self._halved_at:
            self._halved_at = next(self._numbers)
            self._resize(max(1, self._size // 2))

    def grow(self, number: int, *, slowly: bool = False) -> None:
        """Grows by one for each request; or `slowly`, by one for each full window of them."""
        if number > self._halved_at:
            step = 1 / self._size if slowly else 1
            self._resize(min(self._largest_size, self._size + step))

    def _resize(self, size: float) -> None:
        self._size = size
        self._gate.resize(int(size))


class InFlight:
    """A request that has been sent, with the deadline for its next progress."""

    def __init__(self, number: int, deadline: asyncio.Timeout) -> None:
        self.number = number
        self.sent_at = time.monotonic()
        self.reply_has_begun = False
        self._deadline = deadline

    def extend_deadline(self, seconds: float) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)


class Pacer:
    """Keeps a run's requests within a congestion window, and ends those that stall.

    A request that only waits behind our own others has not stalled, for as long as they progress.
    """

    def __init__(self, pacing: Pacing) -> None:
        self._pacing = pacing
        self._window = CongestionWindow(FIRST_WINDOW, pacing.concurrency)
        self._in_flight: set[InFlight] = set()

    @contextlib.asynccontextmanager
    async def request(self) -> AsyncIterator[InFlight]:
        """Waits for room. Raises a `SendError` with the code "timeout" if the request stalls."""
        timeout = self._pacing.timeout
        async with self._window.admit() as number:
            try:
                async with asyncio.timeout(timeout) as deadline:
                    request = InFlight(number, deadline)
                    self._in_flight.add(request)
                    yield request
            except TimeoutError as error:
                self._window.shrink(number)
                message = f"the server made no progress for {timeout:g} s"
                raise SendError(SendFailure("timeout", message, cause=error)) from None
            except SendError as error:
                if error.failure.status in BUSY_STATUSES or error.failure.retry_after is not None:
                    self._window.shrink(number)
                raise
            finally:
                self._in_flight.remove(request)

    def note_progress(self, request: InFlight) -> None:
        """Call it whenever more of the request's reply has come."""
        concurrency, timeout = self._pacing
        if not request.reply_has_begun:
            request.reply_has_begun = True
            waited = time.monotonic() - request.sent_at
            if waited > SLOW_SHARE * timeout:
                self._window.shrink(request.number)
            elif waited < FAST_SHARE * timeout:
                self._window.grow(request.number)
        request.extend_deadline(timeout)
        for other in self._in_flight:
            # A request that a whole window of later ones has overtaken is lost, and not queued.
            is_overtaken = request.number >= other.number + concurrency
            if not other.reply_has_begun and not is_overtaken:
                other.extend_deadline(timeout)
