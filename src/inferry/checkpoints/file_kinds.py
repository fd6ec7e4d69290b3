"""What a file is, by its first bytes. Its name may be a hash, or may be wrong."""

import re
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import CheckpointError

START_BYTES = 256  # Enough to tell every kind.


class FileKind(NamedTuple):
    """A kind of file that may be found where a model's file should be."""

    start: bytes  # A pattern for its first bytes.
    name: str  # As in "this is ...".
    advice: str = ""  # For a user who gave it in another file's place.


_LEAD = rb"(\xef\xbb\xbf)?\s*"  # What may come before a text's first word.
_FETCH_AGAIN = "the download may have saved an error or a sign-in page, so fetch the file again"

GGUF = FileKind(rb"GGUF", "a GGUF file", "give the file's own path as the model")
SAFETENSORS = FileKind(
    rb".{4}\x00{4}\{",  # The length of a header, which is JSON.
    "a safetensors file",
    "give the folder that has config.json, and these weights as model.safetensors",
)
# A protocol buffer has no signature. ONNX's begins with a small version, and then a known field.
ONNX = FileKind(
    rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",
    "an ONNX file",
    "give the file's own path as the model",
)
LFS_POINTER = FileKind(
    _LEAD + rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"
)
WEB_PAGE = FileKind(
    _LEAD + rb"(?i:<!doctype html|<html|<head|<body|<\?xml)", "a web page", _FETCH_AGAIN
)
JSON = FileKind(_LEAD + rb'\{\s*"', "JSON text", _FETCH_AGAIN)
TEXT = FileKind(rb"[\x20-\x7e\t\r\n]{5,}\Z", "plain text", _FETCH_AGAIN)
KINDS = (
    GGUF,
    SAFETENSORS,
    ONNX,
    LFS_POINTER,
    WEB_PAGE,
    JSON,
    FileKind(
        rb"PK\x03\x04.{26,}data\.pkl|\x80[\x02-\x05]",
        "a pickle",
        "pickles are never loaded, so convert it to safetensors",
    ),
    FileKind(rb"PK\x03\x04|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ", "an archive", "unpack it"),
    FileKind(rb"lmgg|fmgg|tjgg", "a GGML file from before GGUF", "convert it to GGUF"),
    FileKind(rb"\x00{64}", "blank at its start", "the program that wrote it did not finish"),
    FileKind(
        rb"\xff\xfe([\x01-\x7f]\x00){4}",
        "UTF-16 text",
        "PowerShell's `>` saves a download so; fetch it again with `curl -o`",
    ),
    TEXT,
)


def read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(START_BYTES)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def kind_of(start: bytes) -> FileKind | None:
    """The kind of a file that begins with these bytes, if it is a known one."""
    for kind in KINDS:
        if re.match(kind.start, start[:START_BYTES], re.DOTALL):
            return kind
    return None


def mismatch(label: object, found: FileKind, wanted: str) -> str:
    """The message for a file that is not what was wanted."""
    message = f"{label} is {found.name}, not {wanted}"
    return f"{message}; {found.advice}" if found.advice else message


def refuse_other_kinds(label: object, start: bytes, wanted: FileKind) -> None:
    """Raises if the file is known to be something else. Its reader judges all the others."""
    found = kind_of(start)
    if found and found != wanted:
        raise CheckpointError(mismatch(label, found, wanted.name))
