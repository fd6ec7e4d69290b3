"""Values that nest as JSON does but are spelled otherwise, read as JSON while they stream."""

import json
import re
from collections.abc import Callable

from inferry.chat.reply_formats.syntax.json_calls import escaping
from inferry.chat.reply_formats.syntax.parameters import Parameter, type_of
from inferry.chat.scanner import Reading, Scanner, Sink

# Streams a string to the sink as JSON, if one comes next, and returns whether one did.
CopyString = Callable[[Scanner, Sink], Reading[bool]]

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PUNCTUATION = ",:=()[]{}"


def copy_literal(
    scanner: Scanner, sink: Sink, copy_string: CopyString, *, is_call: bool = False
) -> Reading[bool]:
    """Streams a value that begins with a bracket. Returns False if it does not close.

    Keys may be bare, and may end at `=`. With `is_call`, the first bracket holds keys and values.
    """
    closers: list[str] = []  # Of the JSON arrays and objects that are open.
    comma = ""  # It is held until a value follows, because JSON allows none at the end.
    while True:
        yield from scanner.skip()
        letter = yield from scanner.peek()
        if not letter:
            return False
        if letter == ",":
            scanner.advance(1)
            comma = ", "
            continue
        if letter in ")]}":
            scanner.advance(1)
            sink(closers.pop())
            if not closers:
                return True
        elif letter in ":=":
            scanner.advance(1)
            sink(": ")
        elif letter in "([{":
            scanner.advance(1)
            is_object = letter == "{" or (is_call and not closers)
            sink(comma + ("{" if is_object else "["))
            closers.append("}" if is_object else "]")
        else:
            sink(comma)
            if not (yield from copy_string(scanner, sink)):
                if letter == "<":  # The model has gone on to its closing markup too soon.
                    return False
                yield from _copy_word(scanner, sink)
        comma = ""


def _copy_word(scanner: Scanner, sink: Sink) -> Reading[None]:
    word = yield from scanner.read_while(lambda letter: letter not in _PUNCTUATION + "<")
    word = word.strip()
    following = yield from scanner.peek()
    if not following:
        return
    scalar = CONSTANTS.get(word, word)
    is_scalar = following not in ":=" and _SCALAR.fullmatch(scalar)
    sink(scalar if is_scalar else json.dumps(word, ensure_ascii=False))


def copy_python_string(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """Either quote. One that no punctuation follows is a part of the text, as in 'it's'."""
    quote = yield from scanner.peek()
    if quote not in ("'", '"'):
        return False
    scanner.advance(1)
    sink('"')
    while found := (yield from scanner.copy_until([quote, "\\"], escaping(sink), trim=False)):
        scanner.advance(1)
        if found != quote:
            sink((yield from _read_escape(scanner)))
        elif (yield from _sees_punctuation(scanner)):
            sink('"')
            break
        else:
            escaping(sink)(quote)
    return True


def _sees_punctuation(scanner: Scanner) -> Reading[bool]:
    offset = 0
    while (letter := (yield from scanner.peek(offset))).isspace():
        offset += 1
    return letter in ",:)]}"


def _read_escape(scanner: Scanner) -> Reading[str]:
    """What follows a backslash, as JSON writes the same."""
    letter = yield from scanner.peek()
    if letter == "'":
        return scanner.advance(1)
    if letter and letter in '"\\/bfnrt':
        return "\\" + scanner.advance(1)
    length = {"x": 2, "u": 4}.get(letter)
    if length:
        yield from scanner.peek(length)
        digits = scanner.unread[1 : length + 1]
        if re.fullmatch(f"[0-9a-fA-F]{{{length}}}", digits):
            scanner.advance(length + 1)
            return "\\u" + digits.zfill(4)
    return "\\\\"  # Python keeps the backslash of an escape that it does not know.


def python_as_json(text: str) -> str:
    """A whole Python literal as JSON, which is unchecked. Any other text stays as it is."""
    if not text.startswith(("[", "{")):
        return CONSTANTS.get(text, text)
    scanner = Scanner()
    scanner.feed(text, last=True)
    pieces: list[str] = []
    next(copy_literal(scanner, pieces.append, copy_python_string), None)
    return text if scanner.unread else "".join(pieces)


def python_constants(branch: Parameter) -> list[str]:
    """The expressions of Python's words for the values of a boolean or null branch."""
    values = [value for value in (True, False, None) if type_of(value) == branch.type]
    return [f'"{value}"' for value in values if value in branch.schema.get("enum", values)]
