"""Reads a body, and refuses one that is past a limit before any of it is parsed."""

import asyncio
import codecs
from collections.abc import AsyncIterator

import msgspec
from starlette.requests import Request

from inferry.core.errors import InvalidRequestError, LimitError
from inferry.core.limits import Limits
from inferry.protocols.errors import HttpError
from inferry.service.budget import Reservation
from inferry.system.gauge import JsonGauge

# A body lives as bytes, then as Python values, then as the request to the worker.
BYTES_PER_BYTE = 3
BYTES_PER_VALUE = 100


async def pieces_of(
    request: Request, limits: Limits, limit: str, slack: int = 0
) -> AsyncIterator[bytes]:
    """The body as it arrives, which may be `slack` bytes longer than the limit of this name."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        check_size(limits, limit, int(declared) - slack)
    size = 0
    pieces = request.stream()
    while True:
        try:
            async with asyncio.timeout(limits.client_seconds):
                piece = await anext(pieces, None)
        except TimeoutError:
            stalled = f"the body stopped coming, and {limits.describe('client_seconds')}"
            raise HttpError(408, "request_timeout", stalled, {"Connection": "close"}) from None
        if piece is None:
            return
        size += len(piece)
        check_size(limits, limit, size - slack)
        yield piece


def check_size(limits: Limits, limit: str, size: int) -> None:
    try:
        limits.enforce(limit, size, "the body", "bytes")
    except LimitError as error:
        raise HttpError(413, error.code, str(error)) from None


async def read_bytes(request: Request, limits: Limits, reservation: Reservation) -> bytearray:
    """A JSON body, whose size, depth and count of values are checked as it arrives."""
    data = bytearray()
    gauge = JsonGauge()
    async for piece in pieces_of(request, limits, "body_bytes"):
        before = gauge.values
        gauge.add(piece)
        gauge.enforce(limits, "the body")
        size = BYTES_PER_BYTE * len(piece) + BYTES_PER_VALUE * (gauge.values - before)
        reservation.grow(size, "the body")
        data += piece
    return data


def parse_json(data: bytes | bytearray) -> object:
    """The body's value. No body at all is an empty object."""
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    try:
        return msgspec.json.decode(memoryview(data)[start:]) if data else {}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not valid JSON in UTF-8: {error}") from None
