"""Reading files that people and other programs saved, and writing our own."""

import codecs
import contextlib
import errno
import hashlib
import os
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from inferry.core import checks
from inferry.core.errors import BusyError, InvalidRequestError, StorageError
from inferry.system.turns import check_cancellation

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """A file's encoding, by the byte order mark in its first four bytes."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    return "utf-8-sig"


def decode_text(data: bytes, name: str) -> str:
    """Reads UTF-8, or UTF-16 or UTF-32 with a byte order mark, and makes every line end `\\n`."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequestError(
            f"{name} is not UTF-8 text (line {line} has the byte "
            f"0x{error.object[error.start]:02X}); save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InvalidRequestError(
            f"{name} has NUL bytes, so it is not UTF-8 text; save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None


@contextlib.contextmanager
def read_toml(path: Path, version: int, param: str) -> Iterator[dict[str, Any]]:
    """Checks a TOML file's version, and gives its other fields.

    An `InvalidRequestError` from within the `with` block gets the file's name added.
    """
    import tomllib

    text = read_text(path)
    try:
        fields = tomllib.loads(text)
        found = checks.integer("version", fields.pop("version", version), 1)
        if found != version:
            raise InvalidRequestError(
                f"it has the version {found!r}, and this release reads {version}"
            )
        yield fields
    except (tomllib.TOMLDecodeError, RecursionError, InvalidRequestError) as error:
        raise InvalidRequestError(f"{path}: {error}", param=param) from None


def printable(path: str | os.PathLike[str]) -> str:
    """A path that is safe to show, with escapes for invalid text and for control characters."""
    text = os.fspath(path).encode(errors="backslashreplace").decode()
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def real_path(path: Path) -> Path:
    """The path with its links followed. Unlike pathlib's method, it takes a link that loops."""
    return Path(os.path.realpath(path))


def file_digest(path: Path) -> str:
    """The SHA-256 of a regular file, in hex."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidRequestError(
                f"{printable(path)} is no file, or a folder that cannot be read"
            )
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while piece := file.read(2**20):
                check_cancellation()  # A model's weights can take minutes.
                digest.update(piece)
        return digest.hexdigest()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {printable(path)}: {error.strerror}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a temporary file, which takes the place of `path` once the block has written it.

    A reader, or a run after a crash, finds the old file or the new one, and never a part.
    """
    # The name is cut so that the temporary one is not too long, and its checksum keeps it apart.
    checksum = zlib.crc32(os.fsencode(path.name))
    partial = path.with_name(f".{path.name[:50]}{checksum:08x}.partial")
    try:
        with partial.open("wb") as file:
            with contextlib.suppress(OSError):
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise StorageError(f"cannot write {printable(path)}: {error.strerror}") from None


@contextlib.contextmanager
def locked(lock: Path, name: str) -> Iterator[None]:
    """Holds a lock file for the block, or raises `BusyError` at once if another run has it.

    It makes the lock's folder. `name` is what errors call the thing that the lock guards.
    """
    import filelock  # Slow to import.

    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(lock, thread_local=False).acquire(blocking=False)
    except filelock.Timeout:
        raise BusyError(f"another run is writing to {name}") from None
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        kind = StorageError if is_full else InvalidRequestError
        raise kind(f"cannot write to {name}: {error.strerror}") from None
    with held:
        yield


@contextlib.contextmanager
def storing(what: str) -> Iterator[None]:
    """Turns a failure of the disk within the block into a `StorageError` that names `what`."""
    import sqlite3

    try:
        yield
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise StorageError(f"cannot keep {what}: {cause}") from None
