"""A worker's jobs on their way to its engine: each is rendered and tokenized in a thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from inferry.core.limits import MOST_SEQUENCES
from inferry.core.reports import Work
from inferry.core.results import Answer
from inferry.system.turns import Cancellation

# Threads start on demand. With one for every job that a worker may have, in the foreground and in
# the background, none waits behind a slow one.
MOST_THREADS = 4 * MOST_SEQUENCES


class Prepared(NamedTuple):
    """A job that a thread has made ready: work for the engine, or its answer already."""

    key: int
    outcome: Future[Work | Answer]


class Preparations:
    """The jobs that the engine has not seen yet. The worker's main thread calls it.

    A cancelled job is dropped if its thread has not begun, or waits for one of the `Turns`.
    """

    def __init__(
        self, prepare: Callable[[msgspec.Raw], Work | Answer], deliver: Callable[[Prepared], None]
    ) -> None:
        self._prepare = prepare
        self._deliver = deliver
        self._threads = ThreadPoolExecutor(MOST_THREADS, "inferry-prepare")
        self._arrived: dict[int, msgspec.Raw] = {}
        self._started: dict[int, Cancellation] = {}

    def add(self, key: int, request: msgspec.Raw) -> None:
        """The job waits for `start`, since its cancellation may be among the next messages."""
        self._arrived[key] = request

    def start(self) -> None:
        for key in list(self._arrived):
            self._start(key, self._arrived.pop(key))

    def cancel(self, key: int) -> None:
        self._arrived.pop(key, None)
        if cancellation := self._started.pop(key, None):
            cancellation.cancel()

    def claim(self, prepared: Prepared) -> bool:
        """Hands a job over to the engine. Returns False if it was cancelled meanwhile."""
        return self._started.pop(prepared.key, None) is not None

    def _start(self, key: int, request: msgspec.Raw) -> None:
        cancellation = self._started[key] = Cancellation()

        def prepare() -> Work | Answer:
            with cancellation.applied():
                return self._prepare(request)

        outcome = self._threads.submit(prepare)
        outcome.add_done_callback(lambda done: self._deliver(Prepared(key, done)))
