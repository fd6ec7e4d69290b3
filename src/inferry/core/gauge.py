"""Measures JSON before it is parsed."""

from itertools import accumulate

from inferry.core.limits import Limits

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_DEPTH_CHANGE = [(byte in b"[{") - (byte in b"]}") for byte in range(256)]


class JsonGauge:
    """Measures JSON in pieces: how deep it nests, and about how many values it has."""

    def __init__(self) -> None:
        self.values = self.deepest = self._depth = 0
        self._quoted = False
        self._escape = b""  # A backslash whose partner is in the next piece.

    def add(self, piece: bytes) -> None:
        plain = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        parts = plain.split(b'"')
        structure = b"".join(parts[self._quoted :: 2]).translate(None, _NOT_STRUCTURE)
        self._quoted ^= len(parts) % 2 == 0
        self.values += len(structure) - structure.count(b"]") - structure.count(b"}")
        changes = map(_DEPTH_CHANGE.__getitem__, structure.replace(b",", b""))
        depths = list(accumulate(changes, initial=self._depth))
        self._depth, self.deepest = depths[-1], max(self.deepest, *depths)

    def enforce(self, limits: Limits, name: str) -> None:
        limits.enforce("json_depth", self.deepest, name, "levels of nesting")
        limits.enforce("body_values", self.values, name, "values")
