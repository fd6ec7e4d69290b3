"""Running coroutines from plain code or a few at a time, and reading ahead in a thread."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections import deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from typing import Any, NamedTuple, TypeVar

from inferry.system.turns import Cancellation

T = TypeVar("T")

THREAD_FROM_BYTES = 2**16  # A larger body is worked on in a thread, so that others are served.


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end, from plain code.

    It gets an event loop in another thread, so the caller may have a loop of its own, as a
    notebook does. An interruption cancels the coroutine, and waits for it to clean up.
    """
    loop = asyncio.new_event_loop()
    finished = threading.Event()
    task = loop.create_task(work, context=contextvars.copy_context())

    def spin() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            finished.set()

    threading.Thread(target=spin, name="inferry-loop", daemon=True).start()
    try:
        finished.wait()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
            loop.call_soon_threadsafe(task.cancel)
        finished.wait()
        raise
    return task.result()


class _Waiter(NamedTuple):
    weight: int
    admitted: asyncio.Future[None]


class Gate:
    """A semaphore whose capacity can change, and whose holders can have different weights.

    Tasks are admitted strictly in the order of their arrival, so light ones cannot starve a heavy
    one. A task that weighs more than the whole capacity is admitted once the gate is empty. Like
    asyncio's own semaphore, it is not safe across threads.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held = 0  # The sum of the holders' weights.
        self._waiters: deque[_Waiter] = deque()

    def resize(self, capacity: int) -> None:
        """A smaller capacity evicts nobody: new tasks wait until enough holders have left."""
        self._capacity = capacity
        self._admit_waiters()

    @contextlib.asynccontextmanager
    async def hold(self, weight: int = 1) -> AsyncIterator[None]:
        await self.acquire(weight)
        try:
            yield
        finally:
            self.release(weight)

    async def acquire(self, weight: int = 1) -> None:
        waiter = _Waiter(weight, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._admit_waiters()
        try:
            await waiter.admitted
        except asyncio.CancelledError:
            if waiter.admitted.cancelled():
                self._admit_waiters()  # Those behind it may fit.
            else:
                self.release(weight)  # It was admitted, and cancelled before it could run.
            raise

    def release(self, weight: int = 1) -> None:
        self._held -= weight
        self._admit_waiters()

    def _admit_waiters(self) -> None:
        while self._waiters:
            first = self._waiters[0]
            if not first.admitted.cancelled():
                if self._held > 0 and self._held + first.weight > self._capacity:
                    return
                self._held += first.weight
                first.admitted.set_result(None)
            self._waiters.popleft()


async def for_each(
    items: Iterable[T], work: Callable[[T], Awaitable[object]], at_once: int | Gate
) -> None:
    """Does `work` for every item, with as many in flight as `at_once` allows.

    An item is taken from `items` only when there is room to begin it. The first error cancels
    the other items, and is raised once they have ended.
    """
    gate = at_once if isinstance(at_once, Gate) else Gate(at_once)

    async def run(item: T) -> None:
        await work(item)

    remaining = iter(items)
    try:
        async with asyncio.TaskGroup() as group:
            while True:
                await gate.acquire()
                try:
                    task = group.create_task(run(next(remaining)))
                except StopIteration:
                    gate.release()
                    break
                except BaseException:
                    gate.release()
                    raise
                task.add_done_callback(lambda _: gate.release())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def to_cancellable_thread(work: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, but a cancellation ends the work at its next turn or check."""
    cancellation = Cancellation()
    try:
        with cancellation.applied():  # The thread gets a copy of this context.
            return await asyncio.to_thread(work)
    finally:
        cancellation.cancel()


async def work_through(steps: Generator[Any, None, None]) -> None:
    """Runs a generator to its end in a thread. A cancellation stops it at its next `yield`."""
    cancelled = threading.Event()

    def take() -> None:
        with contextlib.closing(steps):
            for _ in steps:
                if cancelled.is_set():
                    return

    work = asyncio.get_running_loop().run_in_executor(None, take)
    try:
        await asyncio.shield(work)
    finally:
        cancelled.set()
        await asyncio.wait([work])


def bursts(items: Iterator[T], pause: float = 0.02, ahead: int = 64) -> Iterator[Iterator[T]]:
    """Splits a slow source into runs of the items that arrive close together.

    A thread reads up to `ahead` items in advance. A burst ends when the next item takes longer
    than `pause` seconds, so that the caller can finish what it has instead of waiting for more.
    """
    # It holds an item in a tuple, the source's error, or None for the source's end.
    ready: queue.Queue[tuple[T] | Exception | None] = queue.Queue(ahead)

    def read() -> None:
        try:
            for item in items:
                ready.put((item,))
            ready.put(None)
        except Exception as error:
            ready.put(error)

    def burst(entry: tuple[T] | Exception | None) -> Iterator[T]:
        while isinstance(entry, tuple):
            yield entry[0]
            try:
                entry = ready.get(timeout=pause)
            except queue.Empty:
                return
        ready.put(entry)  # The loop below ends on it.

    threading.Thread(target=read, daemon=True).start()
    while (first := ready.get()) is not None:
        if isinstance(first, Exception):
            raise first
        yield burst(first)
