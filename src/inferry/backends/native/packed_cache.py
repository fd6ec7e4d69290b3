"""Packed weights on disk: written once and atomically, and mapped ever after.

A file is the packed bytes, then a `PackedFileInfo` as JSON, then that JSON's length as four
little-endian bytes. Its name is a hash of the layout's version, the source files and the weights'
layout, so a stale file is never opened. Any of them may be deleted at any time.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from inferry.backends.native.panels import Bytes
from inferry.core import checks
from inferry.core.hub_names import parse_hub_name
from inferry.system import host, memory

LAYOUT_VERSION = 2
SUFFIX = ".packed"
WRITE_BYTES = 2**22  # Large aligned writes let the page cache keep the file on huge pages.

log = logging.getLogger(__name__)


class PackedFileInfo(msgspec.Struct, frozen=True):
    """What a packed file holds. The field names are stored in the file."""

    source: str
    quant: str
    size: int  # Of the packed bytes.
    version: int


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


def _unspelled(info: PackedFileInfo) -> PackedFileInfo:
    """All the names of a repository's model share one file, which has the first in its `source`."""
    name = parse_hub_name(info.source)
    return msgspec.structs.replace(info, source=name.repository) if name else info


def _holds(path: Path, info: PackedFileInfo) -> bool:
    stored = _read_info(path)
    return stored is not None and _unspelled(stored) == _unspelled(info)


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
    sparse: Iterable[range] = (),
) -> Bytes:
    """The bytes that `pack` gives: from disk where they are there, or can be put there.

    Of the `sparse` ranges, a step reads only a few bytes.
    """
    info = PackedFileInfo(source, quant, size, LAYOUT_VERSION)
    key = hashlib.sha256(msgspec.json.encode([_unspelled(info), identity])).hexdigest()[:32]
    path = _folder() / f"{key}{SUFFIX}"
    try:
        if not _holds(path, info):
            _store(path, info, pack, quota)
        with contextlib.suppress(OSError):  # A read-only cache is still worth reading.
            os.utime(path)
        return np.frombuffer(memory.map_file(path, sparse), np.uint8, size)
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


def _store(
    path: Path, info: PackedFileInfo, pack: Callable[[], Iterator[Bytes]], quota: int
) -> None:
    import filelock  # Slow to import, and a warm load never needs it.

    if info.size > quota:
        raise OSError(f"the limit packed_cache_bytes is {checks.format_size(quota)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    # One writer at a time: so a model is packed once, and one name serves every partial file,
    # including the one that a killed writer left behind.
    partial = path.with_name("partial")
    with filelock.FileLock(path.with_name("lock")):
        if _holds(path, info):
            return
        _make_room(info, quota)
        try:
            with partial.open("wb") as file:
                pending = bytearray()
                for piece in pack():
                    pending += piece.data
                    whole = len(pending) // WRITE_BYTES * WRITE_BYTES
                    if whole:
                        file.write(memoryview(pending)[:whole])
                        del pending[:whole]
                trailer = msgspec.json.encode(info)
                file.write(pending + trailer + len(trailer).to_bytes(4, "little"))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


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
