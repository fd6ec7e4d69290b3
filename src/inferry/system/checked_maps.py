"""Mapped files whose bytes are checked when they are opened, and watched while they are in use.

A file's times say nothing of damage below the file system, so an opening always reads every byte.
From then on the bytes are in memory, and only a write changes them, which does change the times.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import xxhash

from inferry.system import host, memory

PART_BYTES = 2**22  # Each part has a digest of its own, so that all cores can share the checking.
MOST_THREADS = 8  # They are enough to keep memory or a disk busy.


@dataclass
class _Watch:
    path: Path
    descriptor: int  # It names the mapped file even after that is deleted or replaced.
    size: int  # Of the bytes that the checksum covers.
    checksum: str
    stamp: tuple[int, ...]  # From just before the latest check.


_watches: weakref.WeakKeyDictionary[mmap.mmap, _Watch] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def digest_of(part: memoryview | bytearray) -> bytes:
    hasher = xxhash.xxh3_128()
    hasher.update(part)  # Unlike the function, this releases the GIL.
    return hasher.digest()


def checksum_of(digests: Iterable[bytes]) -> str:
    """The checksum of some bytes, from the digest of each `PART_BYTES` of them."""
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def open_checked(
    path: Path, size: int, checksum: str, sparse: Iterable[range], on_checked: Callable[[int], None]
) -> mmap.mmap | None:
    """Maps a file, or gives None if its first `size` bytes do not have this checksum.

    `on_checked` hears how many bytes are done. Of the `sparse` ranges, little will be read later.
    """
    with path.open("rb") as file:
        mapped = memory.map_open_file(file, sparse)
        descriptor = os.dup(file.fileno())
    weakref.finalize(mapped, os.close, descriptor)
    watch = _Watch(path, descriptor, size, checksum, _stamp(descriptor))
    if not _is_intact(mapped, watch, on_checked):
        return None
    with _lock:
        _watches[mapped] = watch
    return mapped


def find_changed() -> Path | None:
    """A file whose bytes have changed while this process has had it mapped, if there is one.

    It costs one system call for each file, unless that file's times have changed.
    """
    with _lock:
        for mapped, watch in list(_watches.items()):
            stamp = _stamp(watch.descriptor)
            if stamp == watch.stamp:
                continue
            # Being opened by another process, linked or deleted changes the times too.
            if not _is_intact(mapped, watch, lambda _: None):
                return watch.path
            watch.stamp = stamp
    return None


def _stamp(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_intact(mapped: mmap.mmap, watch: _Watch, on_checked: Callable[[int], None]) -> bool:
    if min(len(mapped), mapped.size()) < watch.size:  # A read past the file's end would crash.
        return False
    parts = [
        range(start, min(start + PART_BYTES, watch.size))
        for start in range(0, watch.size, PART_BYTES)
    ]
    digests = []
    with ThreadPoolExecutor(min(MOST_THREADS, host.usable_cores())) as threads:
        for part, digest in zip(
            parts, threads.map(partial(_digest_part, mapped), parts), strict=True
        ):
            digests.append(digest)
            on_checked(part.stop)
    return checksum_of(digests) == watch.checksum


def _digest_part(mapped: mmap.mmap, part: range) -> bytes:
    digest = digest_of(memoryview(mapped)[part.start : part.stop])
    memory.unmap_pages(mapped, part)  # Or the weights that no step reads would count as resident.
    return digest
