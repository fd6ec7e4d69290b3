"""Packed weights on disk: written once and atomically, and mapped ever after.

A file is the packed bytes, then a `PackedFileInfo` as JSON, then that JSON's length as four
little-endian bytes. Its name is a hash of the layout's version, the source files and the weights'
layout, so a stale file is never opened. Any of them may be deleted at any time. Each load compares
the bytes with a checksum that was made at packing, and packs a damaged file again.
"""

import contextlib
import hashlib
import logging
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from inferry.backends.native.panels import Bytes
from inferry.core import checks
from inferry.core.events import Progress
from inferry.core.hub_names import parse_hub_name
from inferry.system import checked_maps, host, locks, memory

LAYOUT_VERSION = 3
SUFFIX = ".packed"
QUIET_CHECK_SECONDS = 2  # A longer check, as from a cold disk, reports its progress.

log = logging.getLogger(__name__)


class PackedFileInfo(msgspec.Struct, frozen=True):
    """What a packed file holds. The field names are stored in the file."""

    source: str
    quant: str
    size: int  # Of the packed bytes.
    version: int
    checksum: str = ""


def _folder() -> Path:
    return host.cache_folder() / "packed"


def _read_info(path: Path) -> PackedFileInfo | None:
    """None for a file that is missing or not whole."""
    try:
        with path.open("rb") as file:
            end = file.seek(-4, os.SEEK_END)
            length = int.from_bytes(file.read(4), "little") % 2**16  # Small even if it is damaged.
            start = file.seek(end - length)
            info = msgspec.json.decode(file.read(length), type=PackedFileInfo)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return info if info.size == start else None


def _contents(info: PackedFileInfo) -> PackedFileInfo:
    """What a file is known by, before it is packed.

    All the names of a repository's model share one file, which has the first in its `source`.
    """
    name = parse_hub_name(info.source)
    source = name.repository if name else info.source
    return msgspec.structs.replace(info, source=source, checksum="")


def entries() -> dict[Path, PackedFileInfo]:
    """Every whole file in the cache."""
    found = {}
    for path in sorted(_folder().glob(f"*{SUFFIX}")):
        info = _read_info(path)
        if info:
            found[path] = info
    return found


def load(
    source: str,
    quant: str,
    size: int,
    identity: object,
    pack: Callable[[], Iterator[Bytes]],
    quota: int,
    sparse: Sequence[range] = (),
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Bytes:
    """The bytes that `pack` gives: from disk where they are there, or can be put there.

    Of the `sparse` ranges, a step reads only a few bytes.
    """
    info = PackedFileInfo(source, quant, size, LAYOUT_VERSION)
    key = hashlib.sha256(msgspec.json.encode([_contents(info), identity])).hexdigest()[:32]
    path = _folder() / f"{key}{SUFFIX}"
    file = _PackedFile(path, info, sparse, on_progress)
    try:
        return np.frombuffer(file.open() or file.store(pack, quota), np.uint8, size)
    except OSError as error:
        log.warning(
            "cannot cache packed weights in %s (%s); they stay in memory, and the next load "
            "will pack them again",
            path.parent,
            error.strerror or error,
        )
    packed = np.frombuffer(memory.allocate(size), np.uint8)
    filled = 0
    for piece in pack():
        packed[filled : filled + len(piece)] = piece
        filled += len(piece)
    return packed


class _PackedFile:
    """The file that should hold one model's packed weights, whether or not it does yet."""

    def __init__(
        self,
        path: Path,
        info: PackedFileInfo,
        sparse: Sequence[range],
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._path = path
        self._info = info
        self._sparse = sparse
        self._on_progress = on_progress

    def open(self) -> mmap.mmap | None:
        """Maps the file. None is for one that is missing, or damaged and now deleted."""
        stored = _read_info(self._path)
        if stored is None or _contents(stored) != _contents(self._info):
            return None
        with contextlib.suppress(OSError):  # A read-only cache is still worth reading.
            os.utime(self._path)
        quiet_until = time.monotonic() + QUIET_CHECK_SECONDS

        def report(done: int) -> None:
            if time.monotonic() > quiet_until:
                self._on_progress(Progress("Checking packed weights", done, stored.size))

        try:
            mapped = checked_maps.open_checked(
                self._path, stored.size, stored.checksum, self._sparse, report
            )
        except FileNotFoundError:  # Another process has just made room.
            return None
        if mapped is None:
            log.warning("%s is damaged, so %s is packed again", self._path, stored.source)
            self._path.unlink(missing_ok=True)
        return mapped

    def store(self, pack: Callable[[], Iterator[Bytes]], quota: int) -> mmap.mmap:
        """Packs the weights, unless another process does so meanwhile, and maps them."""
        if self._info.size > quota:
            raise OSError(f"the limit packed_cache_bytes is {checks.format_size(quota)}")
        # One writer at a time: so a model is packed once, and one name serves every partial file,
        # including the one that a killed writer left behind.
        partial = self._path.with_name("partial")
        with locks.holding(self._path.with_name("lock"), lambda: [partial], self._report_wait):
            if mapped := self.open():
                return mapped
            _make_room(self._info, quota)
            try:
                with partial.open("wb") as file:
                    _write(file, self._info, pack())
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
            if mapped := self.open():
                return mapped
        raise OSError("the file does not keep what is written to it")

    def _report_wait(self, written: int) -> None:
        self._on_progress(Progress("Waiting for another process to pack weights", written, 0))


def _write(file: BinaryIO, info: PackedFileInfo, pieces: Iterator[Bytes]) -> None:
    """It writes whole parts, since large aligned writes let the page cache use huge pages."""
    digests = []
    pending = bytearray()
    for piece in pieces:
        pending += piece.data
        while len(pending) >= checked_maps.PART_BYTES:
            with memoryview(pending)[: checked_maps.PART_BYTES] as part:
                digests.append(checked_maps.digest_of(part))
                file.write(part)
            del pending[: checked_maps.PART_BYTES]
    if pending:
        digests.append(checked_maps.digest_of(pending))
    checksum = checked_maps.checksum_of(digests)
    trailer = msgspec.json.encode(msgspec.structs.replace(info, checksum=checksum))
    file.write(pending + trailer + len(trailer).to_bytes(4, "little"))
    file.flush()
    os.fsync(file.fileno())


def _replaces(new: PackedFileInfo, old: PackedFileInfo) -> bool:
    """At the same size, `quant` is another name for the same weights, as Q4_K is for Q4_K_M."""
    return new.source == old.source and (new.quant == old.quant or new.size == old.size)


def _make_room(new: PackedFileInfo, quota: int) -> None:
    """Removes what the new file replaces, and then the least recently used files."""
    used = new.size
    for path in sorted(_folder().glob(f"*{SUFFIX}"), key=lambda path: -path.stat().st_mtime):
        info = _read_info(path)
        if info and not _replaces(new, info) and used + info.size <= quota:
            used += info.size
        else:
            with contextlib.suppress(OSError):  # Windows keeps a file that a worker has mapped.
                path.unlink()
