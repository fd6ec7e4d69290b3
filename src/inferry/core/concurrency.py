"""Running coroutines: from plain code, and a bounded number at a time."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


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
