"""JSON Lines: written so that any reader takes them, and read however they were saved."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec

from inferry.core.errors import InvalidRequestError, LimitError
from inferry.core.gauge import JsonGauge
from inferry.core.limits import Limits
from inferry.system.files import encoding_of

BLOCK = 2**16
UNDECODED = "\udcff"  # Stands for bytes that the encoding does not allow.
codecs.register_error("inferry.mark", lambda error: (UNDECODED, getattr(error, "end", 0)))
# Valid inside a JSON string, and yet many readers split lines at them.
_LINE_BREAKS = {letter.encode(): b"\\u%04x" % ord(letter) for letter in "\x85\u2028\u2029"}


class Line(NamedTuple):
    number: int
    position: int  # About how many bytes have been read.
    value: Any
    error: InvalidRequestError | None
    text: str


def encode_line(value: object) -> bytes:
    """JSON that is one line to every reader."""
    data = msgspec.json.encode(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data


def read_lines(stream: BinaryIO, limits: Limits) -> Iterator[Line]:
    """Skips blank lines. A bad line has an error, and costs no other."""
    for number, (text, position) in enumerate(_split(stream, limits.body_bytes), 1):
        # Files that were joined keep their byte order marks, and DOS ends one with Ctrl-Z.
        if text is not None and not (text := text.strip("\ufeff\x1a \t\xa0")):
            continue
        try:
            yield Line(number, position, _parse(text, f"line {number}", limits), None, text or "")
        except InvalidRequestError as error:
            yield Line(number, position, None, error, text or "")


def _split(stream: BinaryIO, longest: int) -> Iterator[tuple[str | None, int]]:
    """None stands for a line that is too long to keep."""
    block = stream.read(4)
    decoder = codecs.getincrementaldecoder(encoding_of(block))("inferry.mark")
    pieces: list[str] = []
    size, position, after_return = 0, 0, False
    while True:
        position += len(block)
        if text := decoder.decode(block, final=not block):
            text, after_return = text.removeprefix("\n" * after_return), text.endswith("\r")
        *ended, rest = re.split(r"\r\n?|\n", text)
        for piece in ended:
            yield "".join([*pieces, piece]) if size + len(piece) <= longest else None, position
            pieces, size = [], 0
        size += len(rest)
        pieces = [*pieces, rest] if size <= longest else []
        if not block:
            yield "".join(pieces) if size <= longest else None, position
            return
        block = getattr(stream, "read1", stream.read)(BLOCK)


def _parse(text: str | None, name: str, limits: Limits) -> Any:
    if text is None:
        raise LimitError(f"{name} is too long: {limits.describe('body_bytes')}")
    if UNDECODED in text:
        raise InvalidRequestError(f"{name} is not UTF-8 text; save the file as UTF-8")
    (gauge := JsonGauge()).add(text.encode(errors="replace"))
    gauge.enforce(limits, name)
    try:
        value = json.loads(text, parse_constant=lambda _: None)  # Python and pandas write NaN.
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{name} has half of a surrogate pair") from None
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg.removesuffix(' at')} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        hint = "; each line must be one whole value" if text[0] in "[]" or text[-1] in ",{" else ""
        raise InvalidRequestError(f"{name} is not JSON: {cause}{hint}") from None
    return value
