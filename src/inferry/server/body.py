"""Reads a JSON body, and refuses one that is past a limit before any of it is parsed."""

import asyncio
import codecs
from itertools import accumulate

import msgspec
from starlette.requests import Request

from inferry.core.errors import InvalidRequestError, LimitError
from inferry.core.limits import Limits
from inferry.server.responses import HttpError
from inferry.service.budget import Reservation

# A body lives as bytes, then as Python values, then as the request to the worker.
BYTES_PER_BYTE = 3
BYTES_PER_VALUE = 100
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


async def read_bytes(request: Request, limits: Limits, reservation: Reservation) -> bytearray:
    def check_size(size: int) -> None:
        try:
            limits.enforce("body_bytes", size, "the body", "bytes")
        except LimitError as error:
            raise HttpError(413, error.code, str(error)) from None

    declared = request.headers.get("content-length", "")
    check_size(int(declared) if declared.isdecimal() else 0)
    data, gauge, pieces = bytearray(), JsonGauge(), request.stream()
    while True:
        try:
            async with asyncio.timeout(limits.client_seconds):
                piece = await anext(pieces, None)
        except TimeoutError:
            stalled = f"the body stopped coming, and {limits.describe('client_seconds')}"
            raise HttpError(408, "request_timeout", stalled, {"Connection": "close"}) from None
        if piece is None:
            return data
        check_size(len(data) + len(piece))
        before = gauge.values
        gauge.add(piece)
        limits.enforce("json_depth", gauge.deepest, "the body", "levels of nesting")
        limits.enforce("body_values", gauge.values, "the body", "values")
        size = BYTES_PER_BYTE * len(piece) + BYTES_PER_VALUE * (gauge.values - before)
        reservation.grow(size, "the body")
        data += piece


def parse_json(data: bytearray) -> object:
    """No body at all is an empty object."""
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    try:
        return msgspec.json.decode(memoryview(data)[start:]) if data else {}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON in UTF-8: {error}") from None
