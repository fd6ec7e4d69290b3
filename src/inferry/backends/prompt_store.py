"""Cached prompts on disk: a folder for each way of running a model, with a file for each block.

A file is `MAGIC`, the format's version and the length of the model's source as two little-endian
32-bit numbers, that source, the block's bytes, and a 64-bit XXH3 checksum. The checksum also covers
the names of the folder and of the file. A file's modification time is the time at which it expires.

There is no index and no lock. A file appears whole, by a rename, and any process may delete any of
them at any time. Nothing is synced, since the checksum shows what a power failure has torn.
"""

import contextlib
import logging
import math
import os
import shutil
import stat
import struct
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import xxhash

from inferry.system import host

MAGIC = b"IFPC"
FORMAT_VERSION = 1
HEADER = struct.Struct("<4sII")
CHECKSUM_BYTES = 8
LONGEST_SOURCE = 2**16  # In bytes.
SUFFIX = ".block"
PARTIAL_SUFFIX = ".partial"
ABANDONED_SECONDS = 600  # By then, a partial file or an empty folder is no living writer's.
EXPIRY_INTERVAL_SECONDS = 600
FREE_BYTES_KEPT = 2**30  # The cache leaves this much of a disk to others.
# A writer makes room for this share of the quota at a time, since that lists every file.
SHARE_CLEARED = 1 / 16

log = logging.getLogger("inferry")


class StoredPrompts(NamedTuple):
    """One folder of the cache."""

    folder: Path
    source: str | None  # None if no file in it is whole enough to say.
    size: int


class _File(NamedTuple):
    expires_at: float
    size: int
    path: str


class PromptStore:
    """One model's blocks, by name. A fault of the disk never raises, and only loses blocks.

    Any thread may read, and one may write.
    """

    def __init__(self, source: str, identity: str, quota: int) -> None:
        """`identity` must differ wherever the same tokens could give other bytes."""
        self._folder = root_folder() / identity
        self._source = os.fsencode(source)
        self._quota = quota
        self._room = 0  # The bytes that it may write before it looks at the quota again.
        self._has_warned = False

    def has(self, name: str) -> bool:
        expires_at = self._expiry_of(name)
        return expires_at is not None and expires_at > time.time()

    def read(self, name: str, parts: list[memoryview]) -> bool:
        """Fills the parts. Returns false, and deletes the file, if it is not what was written."""
        path = self._path(name)
        try:
            with path.open("rb") as file:
                if self._read_into(file, name, parts):
                    return True
            log.warning("%s is damaged, so its tokens are computed again", path)
            path.unlink()
        except OSError:
            pass
        return False

    def renew(self, name: str, expires_at: float) -> bool:
        """Makes a block last until then, at least. Returns false if there is none."""
        current = self._expiry_of(name)
        if current is not None and current < expires_at:
            with contextlib.suppress(OSError):
                os.utime(self._path(name), (expires_at, expires_at))
        return current is not None

    def write(self, name: str, pieces: Iterable[bytes], size: int, expires_at: float) -> bool:
        """Returns whether the block was stored. If `pieces` raises, nothing is left behind."""
        try:
            self._make_room(HEADER.size + len(self._source) + size + CHECKSUM_BYTES)
            self._write_file(name, pieces, expires_at)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                cause = error.strerror or error
                log.warning("cannot cache prompts in %s (%s)", self._folder.parent, cause)
            return False
        return True

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}{SUFFIX}"

    def _expiry_of(self, name: str) -> float | None:
        try:
            status = self._path(name).stat()
        except OSError:
            return None
        return status.st_mtime if stat.S_ISREG(status.st_mode) else None

    def _new_checksum(self, name: str) -> xxhash.xxh3_64:
        return xxhash.xxh3_64(f"{self._folder.name}/{name}".encode())

    def _read_into(self, file: BufferedReader, name: str, parts: list[memoryview]) -> bool:
        source = _read_source(file)
        if source is None:
            return False
        checksum = self._new_checksum(name)
        checksum.update(source)
        for part in parts:
            if file.readinto(part) != len(part):
                return False
            checksum.update(part)
        return file.read(CHECKSUM_BYTES + 1) == checksum.digest()

    def _make_room(self, size: int) -> None:
        if size > self._quota:
            raise OSError("a block is larger than the limit disk_cache_bytes")
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        if size > self._room:
            self._room = max(size, int(self._quota * SHARE_CLEARED))
            sweep(self._quota - self._room)
        if shutil.disk_usage(self._folder).free - size < FREE_BYTES_KEPT:
            raise OSError("the disk is nearly full")
        self._room -= size

    def _write_file(self, name: str, pieces: Iterable[bytes], expires_at: float) -> None:
        checksum = self._new_checksum(name)
        checksum.update(self._source)
        descriptor, partial = tempfile.mkstemp(PARTIAL_SUFFIX, dir=self._folder)  # Mode 600.
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(HEADER.pack(MAGIC, FORMAT_VERSION, len(self._source)) + self._source)
                for piece in pieces:
                    checksum.update(piece)
                    file.write(piece)
                file.write(checksum.digest())
            os.utime(partial, (expires_at, expires_at))
            Path(partial).replace(self._path(name))
        finally:
            Path(partial).unlink(missing_ok=True)


def root_folder() -> Path:
    return host.cache_folder() / "prompts"


def stored_prompts() -> list[StoredPrompts]:
    """Every folder that has a file."""
    found = []
    for folder in _folders():
        if files := list(_files_in(folder)):
            source = next(filter(None, map(_source_of, files)), None)
            found.append(StoredPrompts(folder, source, sum(file.size for file in files)))
    return found


def remove(folders: Iterable[StoredPrompts]) -> int:
    """Returns the bytes that were freed."""
    freed = 0
    for prompts in folders:
        for file in _files_in(prompts.folder):
            if _delete(file):
                freed += file.size
        with contextlib.suppress(OSError):
            prompts.folder.rmdir()
    return freed


def sweep(quota: float = math.inf) -> None:
    """Deletes what has expired, and then what would expire soonest, until the rest fits."""
    now = time.time()
    files: list[_File] = []
    for folder in _folders():
        files += _files_in(folder)
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < now - ABANDONED_SECONDS:
                folder.rmdir()  # It fails unless the folder is empty.
    total = sum(file.size for file in files)
    for file in sorted(files):
        if file.expires_at > now and total <= quota:
            return
        _delete(file)
        total -= file.size


def expire_regularly() -> None:
    """Starts a thread that deletes expired blocks, now and for as long as the process lives."""

    def expire() -> None:
        while True:
            sweep()
            time.sleep(EXPIRY_INTERVAL_SECONDS)

    threading.Thread(target=expire, name="inferry-cache-expiry", daemon=True).start()


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _folders() -> list[Path]:
    entries = _listing(root_folder())
    return sorted(Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False))


def _files_in(folder: Path) -> Iterator[_File]:
    """Only those of our own kinds, so that nothing else is ever deleted."""
    for entry in _listing(folder):
        if entry.name.endswith((SUFFIX, PARTIAL_SUFFIX)):
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:
                continue
            grace = ABANDONED_SECONDS if entry.name.endswith(PARTIAL_SUFFIX) else 0
            if stat.S_ISREG(status.st_mode):
                yield _File(status.st_mtime + grace, status.st_size, entry.path)


def _delete(file: _File) -> bool:
    try:
        Path(file.path).unlink()
    except OSError:
        return False
    return True


def _read_source(file: BufferedReader) -> bytes | None:
    """Reads a file's header. None is for one that is damaged, or of another version."""
    header = file.read(HEADER.size)
    if len(header) < HEADER.size:
        return None
    magic, version, length = HEADER.unpack(header)
    if magic != MAGIC or version != FORMAT_VERSION or length > LONGEST_SOURCE:
        return None
    source = file.read(length)
    return source if len(source) == length else None


def _source_of(file: _File) -> str | None:
    try:
        with Path(file.path).open("rb") as opened:
            source = _read_source(opened)
    except OSError:
        return None
    return source.decode(errors="replace") if source else None
