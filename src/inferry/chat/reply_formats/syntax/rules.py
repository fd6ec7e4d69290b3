"""Writing a reply's grammar."""

import re
from collections.abc import Callable, Hashable, Sequence

from inferry.chat import lark
from inferry.chat.reply_formats.syntax import markup

GAP = "GAP?"
_FIELD_PATTERNS = {"$id": "/[A-Za-z0-9_-]{1,40}/", "$index": "/[0-9]{1,4}/"}


def either(alternatives: Sequence[str]) -> str:
    return "(" + " | ".join(alternatives) + ")"


def repeated(item: str, least: int, most: int | None, separator: str = "") -> str:
    """The expression of so many items. With no `most`, any number from the least on."""
    if most == 0:
        return '""'
    more = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
    items = item if most == 1 else f"{item} ({separator} {item}){{{more}}}"
    return f"({items})" if least else f"({items})?"


def text_without(*markers: str) -> str:
    """The expression, for a terminal, of any text that holds none of these."""
    patterns = "|".join(re.sub(r"([\\/.^$*+?()\[\]{}|])", r"\\\1", each) for each in markers)
    patterns = patterns.replace("\n", r"\n")
    return f"({lark.ANY_TEXT} & ~/(?s:.*)(?:{patterns})(?s:.*)/)" if markers else lark.ANY_TEXT


class Rules:
    """The rules of one grammar, while it is written. Each method returns an expression.

    llguidance's lexer takes the longest match and never goes back. So free text must share a
    terminal with the plain text that ends it, and may otherwise end only at a special token.
    """

    def __init__(self, special: lark.SpecialTokens) -> None:
        self.lines = [r"GAP: /[ \t\n]{1,12}/"]  # Bounded, so that no model pads for ever.
        self._special = special
        self._terminals: dict[str, str] = {}
        self._shared: dict[Hashable, str] = {}
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def rule(self, expression: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self.lines.append(f"{name}: {expression}")
        return name

    def shared(self, key: Hashable, write: Callable[[], str]) -> str:
        """A rule that is written once, however many ways to write a call need it."""
        if key not in self._shared:
            self._shared[key] = self.rule(write())
        return self._shared[key]

    def terminal(self, expression: str) -> str:
        if expression not in self._terminals:
            self._terminals[expression] = self.rule(expression, f"TEXT{len(self._terminals)}")
        return self._terminals[expression]

    def members(self, members: Sequence[lark.Member], separator: str = "") -> str:
        name = self.new_name()
        self.lines += lark.members(name, members, separator)
        return name

    def begins_with_token(self, text: str) -> bool:
        """Whether the markup begins with a special token of this vocabulary."""
        return any(self._is_token(piece) for piece in markup.pieces(text)[:1])

    def markup(self, text: str, after: str = "", **fields: str) -> str:
        """The markup, with these fields filled in.

        `after` is the expression, for a terminal, of free text that the markup ends.
        """
        sequence = []
        plain = ""
        for piece in (*markup.pieces(text), None):
            if piece is None:
                element = ""
            elif markup.GAP.fullmatch(piece):
                element = GAP
            elif self._is_token(piece):
                element = lark.marker(piece, self._special)
            elif piece in _FIELD_PATTERNS:
                element = _FIELD_PATTERNS[piece]
            else:
                plain += markup.spell(piece, **fields)
                continue
            literal = lark.literal(plain) if plain else ""
            sequence += [self.terminal(f"{after} {literal}") if after else literal, element]
            plain = after = ""
        return " ".join(filter(None, sequence)) or '""'

    def _is_token(self, piece: str) -> bool:
        return markup.TOKEN.fullmatch(piece) is not None and self._special(piece) is not None
