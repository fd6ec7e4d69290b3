"""JSON Lines: written so that any reader takes them, and read however they were saved."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec

from inferry.core.errors import InvalidRequestError, LimitError
from inferry.core.limits import Limits
from inferry.system.files import encoding_of
from inferry.system.gauge import JsonGauge

BLOCK = 2**16
UNDECODED = "\udcff"  # Stands for bytes that the encoding does not allow.
codecs.register_error("inferry.mark", lambda error: (UNDECODED, getattr(error, "end", 0)))
# Valid inside a JSON string, and yet many readers split lines at them.
_LINE_BREAKS = {letter.encode(): b"\\u%04x" % ord(letter) for letter in "\x85\u2028\u2029"}


class Line(NamedTuple):
    """One line of a file, with either its value or the reason why it has none."""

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
    """Parses each line that is not blank. A bad line carries its error, and the rest go on."""
    for number, (text, position) in enumerate(split_lines(stream, limits.body_bytes), 1):
        if text is not None:
            # Files that were joined keep their byte order marks, and DOS ends one with Ctrl-Z.
            text = text.strip("\ufeff\x1a \t\xa0")
            if not text:
                continue
        try:
            value = _parse(checked_text(text, number, limits), f"line {number}", limits)
        except InvalidRequestError as error:
            yield Line(number, position, None, error, text or "")
        else:
            yield Line(number, position, value, None, text or "")


def split_lines(stream: BinaryIO, longest: int) -> Iterator[tuple[str | None, int]]:
    """Each line's text, and the bytes read so far. None stands for a line that is too long."""
    block = stream.read(4)
    decoder = codecs.getincrementaldecoder(encoding_of(block))("inferry.mark")
    read = getattr(stream, "read1", stream.read)  # On a pipe, `read1` waits for no full block.
    pieces: list[str] = []  # Of the line that is under way.
    size = 0
    position = 0
    after_return = False
    while True:
        position += len(block)
        text = decoder.decode(block, final=not block)
        if text:
            if after_return:  # A CRLF may be split between two blocks.
                text = text.removeprefix("\n")
            after_return = text.endswith("\r")
        *ended, rest = re.split(r"\r\n?|\n", text)
        for piece in ended:
            fits = size + len(piece) <= longest
            yield ("".join([*pieces, piece]) if fits else None), position
            pieces = []
            size = 0
        size += len(rest)
        fits = size <= longest
        if fits:
            pieces.append(rest)
        else:
            pieces = []
        if not block:
            yield ("".join(pieces) if fits else None), position
            return
        block = read(BLOCK)


def checked_text(text: str | None, number: int, limits: Limits) -> str:
    """Refuses a line from `split_lines` that is too long, or is no text."""
    if text is None:
        raise LimitError(f"line {number} is too long: {limits.describe('body_bytes')}")
    if UNDECODED in text:
        raise InvalidRequestError(f"line {number} is not UTF-8 text; save the file as UTF-8")
    return text


def _parse(text: str, name: str, limits: Limits) -> Any:
    gauge = JsonGauge()
    gauge.add(text.encode(errors="replace"))
    gauge.enforce(limits, name)
    try:
        value = json.loads(text, parse_constant=lambda _: None)  # Python and pandas write NaN.
        if "\\u" in text:  # Encoding it again finds an escape for half of a surrogate pair.
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{name} has half of a surrogate pair") from None
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        spans_lines = text[0] in "[]" or text[-1] in ",{"
        hint = "; each line must be one whole value" if spans_lines else ""
        raise InvalidRequestError(f"{name} is not JSON: {cause}{hint}") from None
    return value
