"""Making a response, counting its tokens, and reading or deleting a stored one."""

from functools import partial

from starlette.responses import Response

from inferry.core.errors import ContextLengthError, InferryError
from inferry.core.requests import TokenizeRequest
from inferry.core.results import TokenCount
from inferry.protocols.base import Route
from inferry.protocols.call import Call
from inferry.protocols.errors import unsupported
from inferry.protocols.openai.responses.body import PlacedItem, ResponsesBody
from inferry.protocols.openai.responses.listing import page_of
from inferry.protocols.openai.responses.request import (
    Translation,
    refuse_unsupported,
    translate,
    use_own_names,
)
from inferry.protocols.openai.responses.stored import StoredResponses
from inferry.protocols.openai.responses.writer import ID_PREFIX, ResponseWriter
from inferry.protocols.openai.routes.generation import WHOLE_OR_STREAM, whole_response
from inferry.protocols.openai.streams import ResponseStream
from inferry.protocols.responses import json_response, stream_response
from inferry.service.job_state import JobState


async def create(call: Call) -> Response:
    """Answers a list of items. The response is stored, unless `store` is false."""
    body = await call.read(ResponsesBody)
    stored = _open_store(call)
    call.stores_reply = stored.will_store(body)
    items, translation = await _translate(call, body, stored)
    save = partial(stored.save, items) if call.stores_reply else None
    try:
        job = await call.submit(body.model, translation.request, ID_PREFIX)
        if body.reasoning.effort not in (None, "none"):
            await call.ignore_unless_model_thinks(job, "reasoning.effort")
        writer = ResponseWriter(body, translation, job, save)
        if body.stream:
            return await _stream(call, job, ResponseStream(writer))
        return await whole_response(call, job, writer.whole)
    except InferryError as error:
        use_own_names(error)
        raise


async def count_tokens(call: Call) -> Response:
    """The number of tokens in a response's prompt, which need not fit the context."""
    body = await call.read(ResponsesBody)
    _, translation = await _translate(call, body, _open_store(call))
    try:
        request = TokenizeRequest(translation.prompt, count_only=True)
        counted = await call.ask(body.model, request, TokenCount)
    except InferryError as error:
        use_own_names(error)
        raise
    return json_response({"object": "response.input_tokens", "input_tokens": counted.count})


async def retrieve(call: Call) -> Response:
    """A stored response."""
    if call.query_params.get("stream") == "true":
        raise unsupported("stream", "streaming a stored response")
    stored = _open_store(call)
    return await call.compute(lambda: json_response(stored.response(call.path_params["id"])))


async def list_input_items(call: Call) -> Response:
    """A page of the conversation before a stored response, by `order`, `after` and `limit`."""
    stored = _open_store(call)

    def write() -> Response:
        items = stored.input_items(call.path_params["id"])
        return json_response(page_of(items, call.query_params))

    return await call.compute(write)


async def delete(call: Call) -> Response:
    """Deletes a stored response. One that went on from it keeps its own copy of the items."""
    response_id = call.path_params["id"]
    await call.compute(partial(_open_store(call).delete, response_id))
    return json_response({"id": response_id, "object": "response", "deleted": True})


def _open_store(call: Call) -> StoredResponses:
    if call.reply_store:
        call.uses_threads = True
    return StoredResponses(call)


async def _translate(
    call: Call, body: ResponsesBody, stored: StoredResponses
) -> tuple[list[PlacedItem], Translation]:
    refuse_unsupported(body)
    items = await call.compute(lambda: stored.conversation(body))
    translation = await call.compute(lambda: translate(body, items))
    call.ignore(translation.ignored)
    return items, translation


async def _stream(call: Call, job: JobState, stream: ResponseStream) -> Response:
    try:
        return await stream_response(call, job, stream)
    except ContextLengthError:
        # As at OpenAI. Codex knows that its context is full only by a stream that fails.
        return Response(stream.opening() + stream.ending(None), media_type=stream.media_type)


ROUTES = [
    Route(
        "POST", "/v1/responses", create, ResponsesBody, produces=WHOLE_OR_STREAM, in_batches=True
    ),
    Route("POST", "/v1/responses/input_tokens", count_tokens, ResponsesBody),
    # An id may have slashes, so the longer path must come first.
    Route("GET", "/v1/responses/{id:path}/input_items", list_input_items),
    Route("GET", "/v1/responses/{id:path}", retrieve),
    Route("DELETE", "/v1/responses/{id:path}", delete),
]
