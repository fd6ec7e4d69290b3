"""The responses that routes return: JSON, an error, and a job's updates as a stream."""

import asyncio
import math
from collections.abc import AsyncIterable, AsyncIterator, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inferry.core.errors import InferryError
from inferry.protocols.base import Protocol, StreamWriter
from inferry.protocols.call import Call
from inferry.protocols.errors import ErrorDetails, HttpError
from inferry.service.job_state import JobState
from inferry.system.jsonl import encode_line

UPDATES_PER_WRITE = 64
UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode_line(value), status, headers, "application/json")


def error_response(protocol: Protocol, error: InferryError) -> Response:
    details = ErrorDetails.of(error)
    headers = error.headers if isinstance(error, HttpError) else {}
    if error.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(error.retry_after))
    return json_response(protocol.error_body(details), details.status, headers)


class Stream(Response):
    """A response whose body is sent in pieces.

    Starlette's own would compete with the server's call for the message of a disconnect.
    """

    def __init__(
        self, pieces: AsyncIterable[bytes], media_type: str, headers: Mapping[str, str]
    ) -> None:
        self._pieces = pieces
        self.status_code = 200
        self.media_type = media_type
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for piece in self._pieces:
            if piece:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)  # A fast reader must not keep the loop to itself.
        await send({"type": "http.response.body", "body": b""})


async def stream_response(call: Call, job: JobState, writer: StreamWriter) -> Response:
    """Streams a generation. One that fails before its worker accepts it raises instead."""
    # Only the worker can tell whether the request is valid, and a status cannot be taken back.
    await call.wait(job, lambda: job.output.accepted)
    return Stream(_write_stream(call, job, writer), writer.media_type, UNBUFFERED)


async def _write_stream(call: Call, job: JobState, writer: StreamWriter) -> AsyncIterator[bytes]:
    yield writer.opening()
    seen = 0
    loop = asyncio.get_running_loop()
    # Updates that a writer holds back leave the client in silence too, so only bytes count.
    wrote_at = loop.time()
    while True:
        due = wrote_at + writer.keep_alive_seconds
        if loop.time() >= due:
            yield writer.keep_alive()
            wrote_at = loop.time()
            continue
        try:
            async with asyncio.timeout_at(due):
                updates = (await job.updates_after_async(seen))[:UPDATES_PER_WRITE]
        except TimeoutError:
            continue
        if not updates:
            break
        seen += len(updates)
        piece = b"".join(map(writer.write, updates))
        yield piece
        if piece:
            wrote_at = loop.time()
    error = ErrorDetails.of(job.failure.exception()) if job.failure else None
    # An ending may repeat the whole reply.
    yield await call.compute(lambda: writer.ending(error), call.reservation.size)
