"""JSON replies, and errors in OpenAI's form."""

import asyncio
import math
from collections.abc import AsyncIterable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from inferry.core.errors import InferryError
from inferry.protocols.openai.errors import HttpError, describe_error
from inferry.system.jsonl import encode_line


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode_line(value), status, headers, "application/json")


def error_response(error: InferryError) -> Response:
    status, body = describe_error(error)
    headers = error.headers if isinstance(error, HttpError) else {}
    if error.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(error.retry_after))
    return json_response(body, status, headers)


class Stream(Response):
    """A body in pieces. Starlette's own would compete with our calls for the disconnect."""

    def __init__(
        self, pieces: AsyncIterable[bytes], media_type: str, headers: Mapping[str, str]
    ) -> None:
        self._pieces, self.status_code, self.media_type = pieces, 200, media_type
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for piece in self._pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)  # A fast reader must not keep the loop to itself.
        await send({"type": "http.response.body", "body": b""})
