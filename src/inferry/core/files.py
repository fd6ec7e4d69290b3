"""Reading text that people and other programs saved."""

import codecs
from pathlib import Path

from inferry.core.errors import InvalidRequestError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, name: str) -> str:
    """Reads UTF-8, or UTF-16 or UTF-32 with a byte order mark, and makes every line end `\\n`."""
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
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
