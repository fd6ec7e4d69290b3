"""How many requests are in flight, and when one has stalled."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

FIRST_WINDOW = 8
BUSY_STATUSES = (429, 503)  # These ask for fewer requests.
# The window grows while replies begin within this share of the timeout, and halves past the next.
PROMPT_SHARE, SLOW_SHARE = 0.1, 0.5


class Flight:
    """One request in flight."""

    def __init__(self, pacer: "Pacer", number: int, clock: asyncio.Timeout) -> None:
        self.number, self.begun = number, False
        self._pacer, self._clock, self._sent_at = pacer, clock, time.monotonic()

    def progressed(self) -> None:
        if not self.begun:
            self.begun = True
            self._pacer.reply_began(self, time.monotonic() - self._sent_at)
        self.restart_clock()
        self._pacer.server_progressed(self)

    def restart_clock(self) -> None:
        if not self._clock.expired():
            self._clock.reschedule(asyncio.get_running_loop().time() + self._pacer.timeout)


class Window:
    """A number of places, which halves under strain and grows back."""

    def __init__(self, first: int, most: int) -> None:
        self._size: float = min(first, most)
        self._most, self._taken = most, 0
        self._numbers = itertools.count(1)
        self._sent_before_shrinking = 0
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[int]:
        """Waits for room, and gives the request's number."""
        while self._taken + 1 > self._size:
            self._changed.clear()
            await self._changed.wait()
        self._taken += 1
        try:
            yield next(self._numbers)
        finally:
            self._taken -= 1
            self._changed.set()

    def shrink(self, number: int) -> None:
        """Once for all the requests that were in flight together."""
        if number > self._sent_before_shrinking:
            self._sent_before_shrinking = next(self._numbers)
            self._size = max(1, self._size // 2)

    def grow(self, number: int, *, slowly: bool = False) -> None:
        """By a place for each request, or for each window of them."""
        if number > self._sent_before_shrinking:
            self._size = min(self._most, self._size + (1 / self._size if slowly else 1))
            self._changed.set()


class Pacer:
    """A request that waits behind our own others has not stalled, for as long as they progress."""

    def __init__(self, most: int, timeout: float) -> None:
        self.timeout, self._most = timeout, most
        self._window = Window(FIRST_WINDOW, most)
        self._flying: set[Flight] = set()

    @contextlib.asynccontextmanager
    async def flight(self) -> AsyncIterator[Flight]:
        """Waits for room. Raises `TimeoutError` if the request stalls."""
        async with self._window.place() as number, asyncio.timeout(self.timeout) as clock:
            self._flying.add(flight := Flight(self, number, clock))
            try:
                yield flight
            finally:
                self._flying.remove(flight)
                if clock.expired():
                    self.shrink(flight)

    def shrink(self, flight: Flight) -> None:
        self._window.shrink(flight.number)

    def reply_began(self, flight: Flight, waited: float) -> None:
        if waited > SLOW_SHARE * self.timeout:
            self.shrink(flight)
        elif waited < PROMPT_SHARE * self.timeout:
            self._window.grow(flight.number)

    def server_progressed(self, flight: Flight) -> None:
        # A request that a whole window of later ones has overtaken is lost, and not queued.
        for other in self._flying:
            if not other.begun and flight.number < other.number + self._most:
                other.restart_clock()
