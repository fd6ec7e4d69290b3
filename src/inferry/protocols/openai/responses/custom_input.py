"""The raw input of a custom tool, taken out of the JSON arguments that the model wrote."""

import re

import msgspec

from inferry.protocols.openai.responses.tools import CUSTOM_ARGUMENT

_HEX = "[0-9a-fA-F]"
_HIGH_SURROGATE = rf"\\u[dD][89abAB]{_HEX}{{2}}"
_OPENING = re.compile(rf'\s*{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
# Plain text, or one escape. A surrogate pair counts as one.
_PIECE = re.compile(rf'[^"\\]+|(?:{_HIGH_SURROGATE})?\\u{_HEX}{{4}}|\\.', re.DOTALL)
# Nothing, or the beginning of an escape.
_UNFINISHED = re.compile(rf"(?:{_HIGH_SURROGATE})?(?:\\(?:u{_HEX}{{0,3}})?)?")


class CustomInput:
    """Turns `{"input": "…"}` into the string's own text, as the arguments arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_open = False  # Whether the string has begun.
        self._is_closed = False

    def add(self, arguments: str) -> str:
        """Takes more of the arguments, and gives the text that they settle."""
        if self._is_closed:
            return ""
        self._unread += arguments
        position = 0
        if not self._is_open:
            opening = _OPENING.match(self._unread)
            if not opening:
                return ""
            self._is_open = True
            position = opening.end()
        texts = []
        while not _UNFINISHED.fullmatch(self._unread, position):
            piece = _PIECE.match(self._unread, position)
            if piece is None:  # The closing quote.
                self._is_closed = True
                break
            texts.append(_unescape(piece[0]))
            position = piece.end()
        self._unread = self._unread[position:]
        return "".join(texts)

    def finish(self) -> str:
        """The input of a whole call whose arguments had another shape. The client can judge it."""
        if self._is_open:
            return ""
        try:
            value = msgspec.json.decode(self._unread)
        except (msgspec.DecodeError, RecursionError):
            return self._unread
        if isinstance(value, dict) and CUSTOM_ARGUMENT in value:
            value = value[CUSTOM_ARGUMENT]
        elif isinstance(value, dict) and len(value) == 1:  # The model chose another name.
            (value,) = value.values()
        return value if isinstance(value, str) else self._unread


def _unescape(piece: str) -> str:
    """An escape that JSON lacks, such as a pattern's `\\d`, stays as it was written."""
    if not piece.startswith("\\"):
        return piece
    try:
        return msgspec.json.decode(f'"{piece}"', type=str)
    except msgspec.DecodeError:
        return piece
