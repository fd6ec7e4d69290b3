"""Named, nested timings. They cost nothing unless a `Trace` is listening."""

import contextlib
import contextvars
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self


@dataclass(eq=False)
class Span:
    """One timed piece of work, within its parent's."""

    name: str
    parent: "Span | None"
    attributes: dict[str, object]
    start: float
    seconds: float = 0.0

    @property
    def path(self) -> tuple[str, ...]:
        above = self.parent.path if self.parent else ()
        return (*above, self.name)


_current: contextvars.ContextVar[tuple["Trace", Span | None] | None]
_current = contextvars.ContextVar("inferry.span", default=None)


class Trace:
    """Collects the spans of its `with` block, and of the tasks and threads that work for it."""

    def __init__(self) -> None:
        self.spans: list[Span] = []  # In the order in which they began.

    def __enter__(self) -> Self:
        self._token = _current.set((self, None))
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def summary(self) -> str:
        """A table with a row for each name, under its parent. Concurrent spans add up."""
        times: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for each in self.spans:
            times[each.path].append(each.seconds)
        first_seen = {path: index for index, path in enumerate(times)}

        def tree_order(path: tuple[str, ...]) -> list[int]:
            return [first_seen[path[:depth]] for depth in range(1, len(path) + 1)]

        lines = [f"{'span':<24}{'count':>7}{'total s':>11}{'mean s':>11}{'most s':>11}"]
        for path in sorted(times, key=tree_order):
            name = "  " * (len(path) - 1) + path[-1]
            seconds = times[path]
            figures = (sum(seconds), sum(seconds) / len(seconds), max(seconds))
            lines.append(f"{name:<24}{len(seconds):>7}" + "".join(f"{x:>11.3f}" for x in figures))
        return "\n".join(lines)


@contextlib.contextmanager
def span(name: str, **attributes: object) -> Iterator[dict[str, object]]:
    """Times its `with` block. It gives the attributes, so that the block can add to them."""
    if (current := _current.get()) is None:
        yield attributes
        return
    trace, parent = current
    this = Span(name, parent, attributes, time.perf_counter())
    trace.spans.append(this)
    token = _current.set((trace, this))
    try:
        yield attributes
    finally:
        this.seconds = time.perf_counter() - this.start
        _current.reset(token)
