"""Waiting for a lock file that another process holds through long work, such as a download."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

POLL_SECONDS = 0.25
PATIENCE_SECONDS = 60  # With a holder that writes nothing, and may be stuck or suspended.


class StuckLockError(OSError):
    """The process that holds a lock makes no progress."""


@contextlib.contextmanager
def holding(
    lock: Path, being_written: Callable[[], Iterable[Path]], on_wait: Callable[[int], None]
) -> Iterator[None]:
    """Holds a lock file for the block. It waits for as long as the holder's files keep changing.

    Meanwhile `on_wait` hears of their size a few times a second, which shows that we are alive.
    """
    import filelock  # Slow to import, and a warm load never needs it.

    lock.parent.mkdir(parents=True, exist_ok=True)
    file_lock = filelock.FileLock(lock)
    written = None
    changed_at = time.monotonic()
    while True:
        with contextlib.suppress(filelock.Timeout):
            held = file_lock.acquire(timeout=POLL_SECONDS)
            break
        size = _total_size(being_written())
        if size != written:
            written = size
            changed_at = time.monotonic()
        elif time.monotonic() - changed_at > PATIENCE_SECONDS:
            raise StuckLockError(f"another process holds {lock}, and writes nothing")
        on_wait(size)
    with held:
        yield


def _total_size(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):  # It may have been finished meanwhile.
            total += path.stat().st_size
    return total
