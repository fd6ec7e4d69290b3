"""Chat, completions and responses, whole or streamed."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable

from starlette.responses import Response

from inferry.core.errors import InferryError
from inferry.core.events import Update
from inferry.core.requests import GenerateRequest
from inferry.protocols.openai.bodies import ChatBody, CompletionBody, GenerationBody
from inferry.protocols.openai.errors import describe_error
from inferry.protocols.openai.messages import Json
from inferry.protocols.openai.replies import ChatWriter, CompletionWriter, Writer
from inferry.protocols.openai.responses.body import ResponsesBody
from inferry.protocols.openai.responses.request import responses_request, use_own_names
from inferry.protocols.openai.responses.writer import ID_PREFIX, ResponseWriter
from inferry.protocols.openai.translation import chat_request, completion_request
from inferry.server.call import Call
from inferry.server.endpoint import Endpoint
from inferry.server.responses import Stream
from inferry.service.job_state import JobState
from inferry.system.jsonl import encode_line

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


async def responses(call: Call) -> Response:
    """Answers a list of items. Nothing is stored, so each request holds the whole conversation."""
    body = await call.read(ResponsesBody)
    request = await call.compute(lambda: responses_request(body))
    try:
        ticket = await call.submit(body.model, request, ID_PREFIX)
        writer = ResponseWriter(body, request, ticket)
        if not body.stream:
            return await _whole(call, ticket, writer.whole)
        return await _stream(call, ticket, _response_events(ticket, writer))
    except InferryError as error:
        use_own_names(error)
        raise


async def _respond(
    call: Call, body: GenerationBody, request: GenerateRequest, kind: type[Writer]
) -> Response:
    ticket = await call.submit(body.model, request, kind.id_prefix)
    writer = kind(request, ticket.id, ticket.model, ticket.created)
    if not body.stream:
        return await _whole(call, ticket, lambda: writer.whole(ticket.generation))
    with_usage = bool(body.stream_options and body.stream_options.include_usage)
    return await _stream(call, ticket, _events(ticket, writer, with_usage))


async def _stream(call: Call, ticket: JobState, events: AsyncIterable[bytes]) -> Response:
    # Only the worker can tell whether the request is valid, and a header cannot be taken back.
    await call.wait(ticket, lambda: ticket.output.accepted)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return Stream(events, EVENT_STREAM, headers)


async def _whole(call: Call, ticket: JobState, write: Callable[[], Json]) -> Response:
    """The error of a job that failed midway has the reply so far."""
    status, failure = 200, None
    try:
        await call.wait(ticket)
    except InferryError as error:
        if not ticket.output.completion_tokens:
            raise
        status, failure = describe_error(error)

    def encode() -> bytes:
        reply = write()
        return encode_line({"error": failure["error"] | {"partial": reply}} if failure else reply)

    return Response(await asyncio.to_thread(encode), status, media_type="application/json")


def _event(value: object) -> bytes:
    return b"data: " + encode_line(value) + b"\n\n"


async def _events(ticket: JobState, writer: Writer, with_usage: bool) -> AsyncIterable[bytes]:
    async for data in _chunks(ticket, lambda update: b"".join(map(_event, writer.chunks(update)))):
        yield data
    if ticket.failure:
        yield _event(describe_error(ticket.failure.exception())[1])
        return
    if with_usage:
        yield _event(writer.usage_chunk(ticket.output.usage()))
    yield b"data: [DONE]\n\n"


def _named(events: list[Json]) -> bytes:
    return b"".join(f"event: {event['type']}\n".encode() + _event(event) for event in events)


async def _response_events(ticket: JobState, writer: ResponseWriter) -> AsyncIterable[bytes]:
    yield _named(writer.opening())
    async for data in _chunks(ticket, lambda update: _named(writer.events(update))):
        yield data
    yield await asyncio.to_thread(lambda: _named(writer.ending()))  # It repeats the whole reply.


async def _chunks(ticket: JobState, write: Callable[[Update], bytes]) -> AsyncIterator[bytes]:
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
        yield b"".join(map(write, updates))


_PRODUCES = ("application/json", EVENT_STREAM)
ENDPOINTS = [
    Endpoint("POST", "/v1/chat/completions", chat, ChatBody, produces=_PRODUCES),
    Endpoint("POST", "/v1/completions", completions, CompletionBody, produces=_PRODUCES),
    Endpoint("POST", "/v1/responses", responses, ResponsesBody, produces=_PRODUCES),
]
