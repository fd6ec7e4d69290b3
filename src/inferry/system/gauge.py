"""Measures JSON before it is parsed."""

from itertools import accumulate

from inferry.core.limits import Limits

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


class JsonGauge:
    """Measures JSON in pieces: how deep it nests, and about how many values it has."""

    def __init__(self) -> None:
        self.values = 0
        self.deepest = 0
        self._depth = 0
        self._in_string = False
        self._escape = b""  # A backslash whose partner is in the next piece.

    def add(self, piece: bytes) -> None:
        """Takes the next piece. No step is a Python loop over bytes, since a piece may be large."""
        structure = self._outside_strings(piece).translate(None, _NOT_STRUCTURE)
        # Each comma and each opening bracket stands before about one value.
        self.values += len(structure) - structure.count(b"]") - structure.count(b"}")
        changes = map(_DEPTH_CHANGE.__getitem__, structure.replace(b",", b""))
        depths = list(accumulate(changes, initial=self._depth))
        self._depth = depths[-1]
        self.deepest = max(self.deepest, *depths)

    def _outside_strings(self, piece: bytes) -> bytes:
        # Without the escaped backslashes and quotes, every quote begins or ends a string.
        plain = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        parts = plain.split(b'"')
        outside = parts[1::2] if self._in_string else parts[::2]
        quotes = len(parts) - 1
        if quotes % 2 == 1:
            self._in_string = not self._in_string
        return b"".join(outside)

    def enforce(self, limits: Limits, name: str) -> None:
        limits.enforce("json_depth", self.deepest, name, "levels of nesting")
        limits.enforce("body_values", self.values, name, "values")
