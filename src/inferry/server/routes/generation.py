"""Chat and completions, whole or streamed."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from starlette.responses import Response

from inferry.core.errors import InferryError
from inferry.core.requests import GenerateRequest
from inferry.openai_api.bodies import ChatBody, CompletionBody, GenerationBody
from inferry.openai_api.errors import describe_error
from inferry.openai_api.replies import ChatWriter, CompletionWriter, Writer, encode_line
from inferry.openai_api.translation import chat_request, completion_request
from inferry.server.call import Call
from inferry.server.endpoint import Endpoint
from inferry.server.responses import Stream
from inferry.service.ticket import Ticket

KEEP_ALIVE_SECONDS = 15  # Proxies close a stream that stays silent through a long prefill.
UPDATES_A_WRITE = 64
EVENT_STREAM = "text/event-stream"


async def chat(call: Call) -> Response:
    """Answers a conversation."""
    body = await call.read(ChatBody)
    return await _respond(call, body, await call.compute(lambda: chat_request(body)), ChatWriter)


async def completions(call: Call) -> Response:
    """Continues one prompt or many, given as text or as token ids."""
    body = await call.read(CompletionBody)
    request = await call.compute(lambda: completion_request(body))
    return await _respond(call, body, request, CompletionWriter)


async def _respond(
    call: Call, body: GenerationBody, request: GenerateRequest, kind: type[Writer]
) -> Response:
    ticket = await call.submit(body.model, request, kind.id_prefix)
    writer = kind(request, ticket.id, ticket.model, ticket.created)
    if not body.stream:
        return await _whole(call, ticket, writer)
    # Only the worker can tell whether the request is valid, and a header cannot be taken back.
    await call.wait(ticket, lambda: ticket.output.accepted)
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Stream(_events(ticket, writer, with_usage), EVENT_STREAM, headers)


async def _whole(call: Call, ticket: Ticket, writer: Writer) -> Response:
    """The error of a job that failed midway has the reply so far."""
    status, failure = 200, None
    try:
        await call.wait(ticket)
    except InferryError as error:
        if not ticket.output.completion_tokens:
            raise
        status, failure = describe_error(error)

    def encode() -> bytes:
        reply = writer.whole(ticket.generation)
        return encode_line({"error": failure["error"] | {"partial": reply}} if failure else reply)

    return Response(await asyncio.to_thread(encode), status, media_type="application/json")


def _event(value: object) -> bytes:
    return b"data: " + encode_line(value) + b"\n\n"


async def _events(ticket: Ticket, writer: Writer, with_usage: bool) -> AsyncIterable[bytes]:
    async for data in _chunks(ticket, writer):
        yield data
    if ticket.failure:
        yield _event(describe_error(ticket.failure.exception())[1])
        return
    if with_usage:
        yield _event(writer.usage_chunk(ticket.output.usage()))
    yield b"data: [DONE]\n\n"


async def _chunks(ticket: Ticket, writer: Writer) -> AsyncIterator[bytes]:
    seen = 0
    while True:
        try:
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                updates = (await ticket.updates_after_async(seen))[:UPDATES_A_WRITE]
        except TimeoutError:
            yield b": waiting\n\n"
            continue
        if not updates:
            return
        seen += len(updates)
        yield b"".join(_event(chunk) for update in updates for chunk in writer.chunks(update))


_PRODUCES = ("application/json", EVENT_STREAM)
ENDPOINTS = [
    Endpoint("POST", "/v1/chat/completions", chat, ChatBody, produces=_PRODUCES),
    Endpoint("POST", "/v1/completions", completions, CompletionBody, produces=_PRODUCES),
]
