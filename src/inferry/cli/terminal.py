"""What commands show: progress, notes, tables and JSON."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

if TYPE_CHECKING:
    import rich.progress

    from inferry.api.session import Session
    from inferry.core.events import Progress

ROW_LINE_SECONDS = 5
# A terminal would act on these, and a model can be made to write them. The last two reverse text.
CONTROL_CHARACTERS = (*range(9), 11, 12, *range(14, 32), *range(127, 160), 0x202D, 0x202E)
REPLACEMENTS = {**dict.fromkeys(CONTROL_CHARACTERS, "�"), ord("\r"): ""}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def harmless(text: str) -> str:
    """The text with nothing in it that a terminal would act on, but for line ends and tabs."""
    return text.translate(REPLACEMENTS)


def can_draw_on(file: TextIO) -> bool:
    """Whether it is a terminal that can move its cursor."""
    return file.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")


def show_warnings() -> None:
    logging.basicConfig(format="inferry: %(message)s")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_json(value: object) -> None:
    import json  # It escapes what the terminal's encoding may lack.

    print(json.dumps(msgspec.to_builtins(value), indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


class ProgressDisplay:
    """Shows progress as a bar on a terminal, and elsewhere as an occasional line."""

    def __init__(self, *, bars: bool = True) -> None:
        self._draws_bars = bars and sys.stderr.isatty()
        self._bar: rich.progress.Progress | None = None
        self._task = ""  # The latest one.
        self._quarters = 0  # How many quarters of it were done.
        self._next_line_at = 0.0
        self._lock = threading.Lock()

    def __call__(self, progress: "Progress") -> None:
        with self._lock:
            finished = progress.done >= progress.total > 0
            quarters = 4 * progress.done // progress.total if progress.total else 0
            is_new = progress.task != self._task
            if self._draws_bars:
                self._draw(progress, is_new, finished)
            elif progress.unit == "bytes":
                if not finished and (is_new or quarters != self._quarters):
                    note(f"{progress.task}: {25 * quarters}%")
            elif progress.total:
                # Every page or step gets a line. Rows are too many for that.
                is_due = is_new or finished or time.monotonic() > self._next_line_at
                if is_due or progress.unit != "rows":
                    self._next_line_at = time.monotonic() + ROW_LINE_SECONDS
                    note(f"{progress.task}: {progress.done} of {progress.total}")
            self._task = progress.task
            self._quarters = quarters

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw(self, progress: "Progress", is_new: bool, finished: bool) -> None:
        import rich.console
        import rich.progress as bars

        if is_new or finished:
            self.close()
        if finished:
            return
        if self._bar is None:
            self._bar = bars.Progress(
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(),
                bars.DownloadColumn(binary_units=True)
                if progress.unit == "bytes"
                else bars.MofNCompleteColumn(),
                bars.TimeRemainingColumn(),
                console=rich.console.Console(stderr=True),
                transient=True,
                refresh_per_second=2,
                speed_estimate_period=30 if progress.unit == "bytes" else 3600,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(progress.task, total=progress.total or None)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=progress.done)


@contextmanager
def open_session(display: ProgressDisplay | None = None, **settings: Any) -> Iterator["Session"]:
    from inferry.api.session import Session

    show_warnings()
    display = display or ProgressDisplay()
    try:
        with Session(on_progress=display, **settings) as session:
            yield session
    finally:
        display.close()
