"""Markup: the fixed text around a call, as a format describes it.

One string serves the parser, the grammar and the spelling of past calls. In it:

- `$name` and `$key` stand for a tool's name and an argument's. `$id`, `$index` and `$type` stand
  for what some families write beside them.
- A line break is white space that the family usually writes, and `~` is white space that it usually
  leaves out. A grammar allows a little of any, or none, at both.
- `$newline` is a line break that must be there, in a channel's header.
- The parser takes any white space, or none, wherever the markup has some.
"""

import re
from functools import cache

from inferry.chat.scanner import Reading, Scanner

FIELD = re.compile(r"\$(name|key|id|index|type|newline)")
GAP = re.compile(r"[\n~]+")
# What may be a token of its own: <this>, <|this|>, [THIS], and DeepSeek's and MiniMax's prefixes.
TOKEN = re.compile(r"<｜[^<>｜]+｜>|｜\w+｜|\]<\]\w+\[>\[|<[^<>\s｜$]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(rf"(\$(?:name|key|id|index|type|newline)|{GAP.pattern}|{TOKEN.pattern})")
_NOT_IN_A_NAME = '<>[]{}()"`'


@cache
def pieces(markup: str) -> tuple[str, ...]:
    """Its fields, gaps and tokens, and the text between them."""
    return tuple(piece for piece in _PIECE.split(markup) if piece)


@cache
def words(markup: str) -> tuple[str, ...]:
    """What the parser must find before the first field."""
    return tuple(FIELD.split(markup)[0].replace("~", " ").split())


def trigger(markup: str) -> str:
    """Its start, as far as that is always written in the same way."""
    return GAP.split(FIELD.split(markup)[0])[0]


def tokens(*markups: str) -> list[str]:
    """The pieces that a vocabulary may have as special tokens."""
    return list(dict.fromkeys(token for markup in markups for token in TOKEN.findall(markup)))


def spell(markup: str, **fields: str) -> str:
    fields["newline"] = "\n"
    return FIELD.sub(lambda field: fields[field[1]], markup.replace("~", ""))


def read(scanner: Scanner, markup: str) -> Reading[dict[str, str] | None]:
    """Reads the markup, and returns its fields. None if something else comes."""
    first, *rest = FIELD.split(markup)
    if not (yield from scanner.accept_words(words(first))):
        return None
    fields = {}
    for field, following in zip(rest[::2], rest[1::2], strict=True):
        yield from scanner.skip()
        fields[field] = yield from _read_field(scanner, field, following[:1])
        if not fields[field] or not (yield from scanner.accept_words(words(following))):
            return None
    return fields


def read_closing(scanner: Scanner, markup: str) -> Reading[None]:
    """Reads as much of a closing as there is. Models often leave one out."""
    for part in GAP.split(markup):
        yield from scanner.accept_words(words(part))


def _read_field(scanner: Scanner, field: str, following: str) -> Reading[str]:
    def belongs(letter: str) -> bool:
        if letter in (following, "\n"):
            return False
        return field == "key" or not (letter.isspace() or letter in _NOT_IN_A_NAME)

    return (yield from scanner.read_while(belongs)).strip()
