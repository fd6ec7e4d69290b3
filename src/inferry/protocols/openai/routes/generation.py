"""Chat, completions and infill, whole or streamed."""

from collections.abc import Callable
from functools import partial

from starlette.responses import Response

from inferry.core.errors import InferryError
from inferry.core.requests import GenerateRequest
from inferry.protocols.base import Route
from inferry.protocols.call import Call
from inferry.protocols.fields import Json
from inferry.protocols.openai.bodies import ChatBody, CompletionBody, GenerationBody
from inferry.protocols.openai.errors import describe_error
from inferry.protocols.openai.infill import InfillBody, InfillWriter, infill_request
from inferry.protocols.openai.replies import ChatWriter, ChoicesWriter, CompletionWriter
from inferry.protocols.openai.streams import ChunkStream
from inferry.protocols.openai.translation import chat_request, completion_request
from inferry.protocols.responses import json_response, stream_response
from inferry.protocols.server_events import EVENT_STREAM
from inferry.service.job_state import JobState


async def chat(call: Call) -> Response:
    """Answers a conversation."""
    body = await call.read(ChatBody)
    request = await call.compute(lambda: chat_request(body))
    return await _generate(call, body, request, ChatWriter)


async def completions(call: Call) -> Response:
    """Continues one prompt or many, given as text or as token ids."""
    body = await call.read(CompletionBody)
    request = await call.compute(lambda: completion_request(body))
    return await _generate(call, body, request, CompletionWriter)


async def infill(call: Call) -> Response:
    """Writes the code between `input_prefix` and `input_suffix`, in llama.cpp's shapes."""
    body = await call.read(InfillBody)
    request = await call.compute(lambda: infill_request(body))
    job = await call.submit(body.model or None, request, "infill")
    writer = InfillWriter(body, job, partial(call.supervisor.cancel, job))
    if body.stream:
        return await stream_response(call, job, writer)
    seen = 0
    while updates := await job.updates_after_async(seen):
        seen += len(updates)
        for update in updates:
            writer.add(update)
    return await whole_response(call, job, writer.whole)


async def _generate(
    call: Call, body: GenerationBody, request: GenerateRequest, writer_class: type[ChoicesWriter]
) -> Response:
    job = await call.submit(body.model, request, writer_class.id_prefix)
    if isinstance(body, ChatBody) and body.reasoning_effort not in (None, "none"):
        await call.ignore_unless_model_thinks(job, "reasoning_effort")
    writer = writer_class(request, job.id, job.model, job.created)
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return await stream_response(call, job, ChunkStream(job, writer, with_usage))
    return await whole_response(call, job, lambda: writer.whole(job.generation))


async def whole_response(call: Call, job: JobState, write: Callable[[], Json]) -> Response:
    try:
        await call.wait(job)
    except InferryError as error:
        if not (call.allows_partial_reply and job.output.completion_tokens):
            raise
        return await call.compute(partial(_partial_response, error, write), call.reservation.size)
    return await call.compute(lambda: json_response(write()), call.reservation.size)


def _partial_response(error: InferryError, write: Callable[[], Json]) -> Response:
    """The error of a job that failed midway, with the reply so far."""
    status, body = describe_error(error)
    body["error"]["partial"] = write()
    return json_response(body, status)


WHOLE_OR_STREAM = ("application/json", EVENT_STREAM)
ROUTES = [
    Route(
        "POST", "/v1/chat/completions", chat, ChatBody, produces=WHOLE_OR_STREAM, in_batches=True
    ),
    Route(
        "POST",
        "/v1/completions",
        completions,
        CompletionBody,
        produces=WHOLE_OR_STREAM,
        in_batches=True,
    ),
    Route("POST", "/infill", infill, InfillBody, produces=WHOLE_OR_STREAM),
]
