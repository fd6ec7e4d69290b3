"""The SHA-256 of large files, each of which is read only once for as long as it is unchanged."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

import msgspec

from inferry.system import host
from inferry.system.files import file_digest, printable, real_path
from inferry.system.turns import Turns

FORMAT_VERSION = 1
SMALL_BYTES = 2**24  # Such a file takes milliseconds, so it is simply read again.

log = logging.getLogger("inferry")


class _FileState(msgspec.Struct, frozen=True):
    """What any write to a file changes. A program can put back the first time, not the second."""

    path: bytes
    size: int
    modified_ns: int
    changed_ns: int
    inode: int


class _Note(msgspec.Struct):
    """What the cache folder keeps for one file."""

    version: int
    state: _FileState
    sha256: str


_known: dict[_FileState, str] = {}  # It also serves where the cache cannot be written.
_reading = Turns(1)  # So that callers who come together read a file once.


def cached_digest(path: Path, *, wait: bool) -> str | None:
    """Without `wait`, it gives None where a large file would have to be read."""
    path = real_path(path)
    stat = path.stat()
    if stat.st_size <= SMALL_BYTES:
        return file_digest(path)
    state = _FileState(
        os.fsencode(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
    )
    digest = _known.get(state) or _read_note(state)
    if digest or not wait:
        return digest
    with _reading.take():
        if state not in _known:
            log.info("reading %s once, to tell it from other weights", printable(path))
            _known[state] = file_digest(path)
            _write_note(state, _known[state])
    return _known[state]


def _note_path(state: _FileState) -> Path:
    return host.cache_folder() / "digests" / hashlib.sha256(state.path).hexdigest()


def _read_note(state: _FileState) -> str | None:
    try:
        note = msgspec.json.decode(_note_path(state).read_bytes(), type=_Note)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return note.sha256 if note.version == FORMAT_VERSION and note.state == state else None


def _write_note(state: _FileState, digest: str) -> None:
    """A note that is lost or torn only costs another reading."""
    path = _note_path(state)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(_Note(FORMAT_VERSION, state, digest)))
