"""Replies that are kept on disk, so that a later request can go on from them.

A reply is one ZIP file of JSON parts, so a part can be read alone and has a checksum. The file's
comment is the format's version, and its modification time is when it was stored. There is no index
and no lock: servers may share the folder, any file may be deleted at any time, and damage to one
costs only that reply.
"""

import contextlib
import hashlib
import io
import logging
import os
import re
import tempfile
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from inferry.core.errors import InferryError
from inferry.core.limits import Limits
from inferry.system.files import printable, storing

FORMAT = b"inferry reply 1"
KEY_CHARACTERS = 32
BLOCK_BYTES = 4096  # Even the smallest file takes this much of a disk.
# A full store frees this share of its quota, so that it need not list its files at every write.
SHARE_TO_FREE = 1 / 8
SWEEPS_PER_LIFETIME = 1000  # At most. An expired file cannot be read while it waits for one.

_OWN_NAME = re.compile(rf"[0-9a-f]{{{KEY_CHARACTERS}}}\.(zip|\w+\.partial)")
# What `zipfile` raises for a damaged file. It takes some damage for a password, or a new feature.
_DAMAGE = (OSError, EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)

log = logging.getLogger("inferry")


def key_of(reply_id: str) -> str:
    """What a reply is stored under. A client may choose an id, so an id is never a file's name."""
    return hashlib.sha256(reply_id.encode(errors="replace")).hexdigest()[:KEY_CHARACTERS]


class ReplyStore:
    """The folder of stored replies, with its quota and the timer that deletes expired ones.

    Any thread may call it, and every method may wait for the disk.
    """

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder = folder
        self._quota = limits.stored_response_bytes
        self._lifetime = limits.stored_response_seconds
        self._lock = threading.Lock()
        self._used: int | None = None  # What the last sweep found, and what we have written since.
        self._timer: threading.Timer | None = None

    def watch(self) -> None:
        """Begins to delete, as they expire, the replies that an earlier server left."""
        with self._lock:
            self._sweep_after(0)

    def has(self, key: str) -> bool:
        with contextlib.suppress(OSError):
            return self._path(key).stat().st_mtime + self._lifetime > time.time()
        return False

    def save(self, key: str, parts: Mapping[str, bytes]) -> bool:
        """Returns whether the reply was stored. If the quota is full, the oldest go early."""
        data = _pack(parts)
        size = _size_on_disk(len(data))
        if size > self._quota:
            log.warning("a response is larger than stored_response_bytes, and is not stored")
            return False
        with self._lock:
            if self._used is None or self._used + size > self._quota:
                self._used = self._sweep(room=size)
            try:
                self._write(key, data)
            except OSError as error:
                folder = printable(self._folder)
                log.warning("cannot store a response in %s: %s", folder, error.strerror)
                return False
            self._used += size
            self._sweep_after(self._lifetime)
        return True

    def read(self, key: str, part: str, reserve: Callable[[int], None]) -> bytes | None:
        """One part, or None if the reply is missing or damaged. `reserve` hears its size first."""
        if not self.has(key):
            return None
        path = self._path(key)
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.comment != FORMAT:
                    raise ValueError("it has another version of the format")
                member = archive.getinfo(f"{part}.json")
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("it names a compression that we never write")
                reserve(member.file_size)
                return archive.read(member)
        except InferryError:  # The refusal of `reserve`, which may be a ValueError too.
            raise
        except _DAMAGE as error:
            log.warning("cannot read the stored response %s: %s", printable(path), error)
            return None

    def delete(self, key: str) -> bool:
        """Returns whether there was such a reply."""
        if not self.has(key):
            return False
        with storing("responses in the state folder"):
            self._path(key).unlink(missing_ok=True)
        return True

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.zip"

    def _write(self, key: str, data: bytes) -> None:
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".partial", f"{key}.", self._folder)  # Its mode is 600.
        partial = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
            partial.replace(self._path(key))
        finally:
            partial.unlink(missing_ok=True)

    def _sweep_after(self, seconds: float) -> None:
        """Starts the timer, unless it is running already for an older reply."""
        if self._timer is None:
            self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._on_timer)
            self._timer.daemon = True
            self._timer.start()

    def _on_timer(self) -> None:
        with self._lock:
            self._timer = None
            self._used = self._sweep(room=0)

    def _sweep(self, room: int) -> int:
        """Deletes what has expired or leaves no `room`, and returns the size of the rest."""
        files = self._files_by_age()
        used = sum(size for _, size, _ in files)
        most = self._quota - room
        if used > most:
            most -= int(self._quota * SHARE_TO_FREE)
        for stored_at, size, path in files:
            seconds_left = stored_at + self._lifetime - time.time()
            if seconds_left > 0 and used <= most:
                self._sweep_after(max(seconds_left, self._lifetime / SWEEPS_PER_LIFETIME))
                break
            with contextlib.suppress(OSError):
                path.unlink()
            used -= size
        return used

    def _files_by_age(self) -> list[tuple[float, int, Path]]:
        """Each file's time, size and path, oldest first. A crash may have left a partial one."""
        files = []
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                if _OWN_NAME.fullmatch(path.name):
                    with contextlib.suppress(OSError):
                        status = path.stat()
                        files.append((status.st_mtime, _size_on_disk(status.st_size), path))
        return sorted(files)


def _pack(parts: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.comment = FORMAT
        for name, data in parts.items():
            archive.writestr(f"{name}.json", data)
    return packed.getvalue()


def _size_on_disk(size: int) -> int:
    return size + -size % BLOCK_BYTES
