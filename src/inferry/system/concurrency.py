"""Running coroutines from plain code or a few at a time, and reading ahead."""

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

THREAD_FROM_BYTES = 2**16  # A larger body is worked on in a thread, so that others are served.


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs it on a loop in another thread, so that the caller may have a loop, as a notebook does.

    An interruption cancels it, and waits for it to clean up.
    """
    loop, finished = asyncio.new_event_loop(), threading.Event()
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


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]], most: int) -> None:
    """Takes an item only when there is room to begin it. The first error cancels the rest."""
    remaining = iter(items)

    async def drain() -> None:
        for item in remaining:
            await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(most):
                group.create_task(drain())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def work_through(steps: Generator[Any, None, None]) -> None:
    """Takes the steps in a thread. A cancellation waits for the one that is under way."""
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
    """Reads ahead in a thread, and ends a burst whenever the next item keeps it waiting."""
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
        ready.put(entry)

    threading.Thread(target=read, daemon=True).start()
    while (first := ready.get()) is not None:
        if isinstance(first, Exception):
            raise first
        yield burst(first)
