"""Memory that comes straight from the operating system, and goes straight back."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

M_MMAP_THRESHOLD = -3


def _advise(memory: mmap.mmap, advice: str, *start_and_length: int) -> None:
    if hasattr(mmap, advice):
        with contextlib.suppress(OSError):  # Advice is optional, and old kernels know less of it.
            memory.madvise(getattr(mmap, advice), *start_and_length)


def allocate(size: int) -> mmap.mmap:
    """Zeroed memory, on huge pages where possible. A page counts only once it is touched."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _advise(memory, "MADV_HUGEPAGE")
    return memory


def discard(memory: mmap.mmap) -> None:
    """Gives back the pages of `allocate`d memory. It stays usable, and its contents are lost."""
    _advise(memory, "MADV_DONTNEED" if sys.platform == "linux" else "MADV_FREE")


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return map_open_file(file)


def map_open_file(file: BinaryIO, sparse: Iterable[range] = ()) -> mmap.mmap:
    """On huge pages where possible, but for the `sparse` bytes, of which little is ever read."""
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _advise(memory, "MADV_HUGEPAGE")
    for part in sparse:
        start = part.start - part.start % mmap.PAGESIZE
        _advise(memory, "MADV_NOHUGEPAGE", start, part.stop - start)
    return memory


def unmap_pages(memory: mmap.mmap, part: range) -> None:
    """Stops counting some pages of a mapped file as resident. They stay in the page cache."""
    if sys.platform == "linux":  # Elsewhere, this advice has the system evict them.
        _advise(memory, "MADV_DONTNEED", part.start, len(part))


def _call_glibc(function: str, *arguments: int) -> None:
    """Calls a function of the C library, if it has one of this name."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, function):
            getattr(libc, function)(*arguments)


def trim_heap() -> None:
    """Has glibc give back freed memory, which it otherwise keeps for later."""
    _call_glibc("malloc_trim", 0)


def free_large_blocks_at_once() -> None:
    """Has glibc map each block past 1 MiB by itself. It leaves no holes, but costs page faults."""
    _call_glibc("mallopt", M_MMAP_THRESHOLD, 2**20)
