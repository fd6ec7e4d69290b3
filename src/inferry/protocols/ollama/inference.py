"""The routes that run a model: chat, generate and the two for embeddings."""

from collections.abc import Callable

from starlette.responses import Response

from inferry.core.requests import DescribeRequest, GenerateRequest
from inferry.core.results import ModelInfo, PipelineResult
from inferry.protocols.base import Route
from inferry.protocols.call import Call
from inferry.protocols.fields import Json
from inferry.protocols.ollama import bodies, replies, translation
from inferry.protocols.ollama.durations import read_keep_alive
from inferry.protocols.responses import json_response, stream_response
from inferry.protocols.results import pipeline_response
from inferry.protocols.vectors import vectors_in

EMBEDDING = "feature-extraction"


async def chat(call: Call) -> Response:
    """Answers a conversation, as Ollama does. With no messages, it loads or unloads the model."""
    body = await call.read(bodies.OllamaChatBody)
    return await _reply(call, body, replies.ChatShape, lambda: translation.chat_request(body))


async def generate(call: Call) -> Response:
    """Answers a prompt, continues a `raw` one, or fills in the text before a `suffix`."""
    body = await call.read(bodies.OllamaGenerateBody)
    return await _reply(
        call, body, replies.GenerateShape, lambda: translation.generate_request(body)
    )


async def embed(call: Call) -> Response:
    """A vector of length 1 for each input. A long input is cut, unless `truncate` is false."""
    body = await call.read(bodies.OllamaEmbedBody)
    if not body.input:
        name, _ = await _load_or_unload(call, body, EMBEDDING)
        return json_response({"model": body.model or name, "embeddings": []})
    texts = [body.input] if isinstance(body.input, str) else body.input
    parameters = {
        "normalize": True,
        "truncate": body.truncate,
        "dimensions": body.dimensions or None,
    }
    job = await call.submit(body.model, translation.embedding_request(body, texts, parameters))

    def write(result: PipelineResult) -> Json:
        working_seconds = result.tokenizer_seconds + result.model_seconds
        return {
            "model": body.model or job.model,
            "embeddings": _vectors(result),
            "total_duration": replies.nanoseconds(job.seconds),
            "load_duration": replies.nanoseconds(max(0.0, job.seconds - working_seconds)),
            "prompt_eval_count": result.tokens,
        }

    return await pipeline_response(call, job, write)


async def embeddings(call: Call) -> Response:
    """Ollama's older route: the vector of one prompt, which is not normalized."""
    body = await call.read(bodies.OllamaEmbeddingsBody)
    if not body.prompt:
        await _load_or_unload(call, body, EMBEDDING)
        return json_response({"embedding": []})
    parameters = {"normalize": False, "truncate": True}
    request = translation.embedding_request(body, [body.prompt], parameters)
    job = await call.submit(body.model, request)
    return await pipeline_response(call, job, lambda result: {"embedding": _vectors(result)[0]})


async def _reply(
    call: Call,
    body: bodies.OllamaChatBody | bodies.OllamaGenerateBody,
    shape_class: type[replies.ReplyShape],
    translate: Callable[[], GenerateRequest],
) -> Response:
    """The reply names the model as the request did, since clients match the two."""
    if body.is_empty:
        name, action = await _load_or_unload(call, body, "text")
        done = shape_class(body.model or name).line() | {"done": True, "done_reason": action}
        return Response(replies.as_line(done), media_type="application/json")
    job = await call.submit(body.model, await call.compute(translate), "ollama")
    if body.think and body.think != "none":
        await call.ignore_unless_model_thinks(job, "think")
    shape = shape_class(body.model or job.model)
    if body.stream:
        return await stream_response(call, job, replies.LineStream(shape, job))
    await call.wait(job)
    return await call.compute(
        lambda: json_response(replies.whole_reply(shape, job)), call.reservation.size
    )


async def _load_or_unload(call: Call, body: bodies.OllamaRunBody, purpose: str) -> tuple[str, str]:
    """Does what a request with no input asks for. Gives the model's name, and what was done."""
    keep_alive = read_keep_alive(body.keep_alive)
    name = await call.choose(body.model, purpose)
    if keep_alive == 0:
        call.supervisor.unload_when_idle(name)
        return name, "unload"
    await call.ask(name, DescribeRequest(keep_alive), ModelInfo)
    return name, "load"


def _vectors(result: PipelineResult) -> list[tuple[float, ...]]:
    return [vectors_in(data, result.dimensions)[0] for data in result.outputs]


_PRODUCES = ("application/json", replies.JSON_LINES)
ROUTES = [
    Route("POST", "/api/chat", chat, bodies.OllamaChatBody, produces=_PRODUCES),
    Route("POST", "/api/generate", generate, bodies.OllamaGenerateBody, produces=_PRODUCES),
    Route("POST", "/api/embed", embed, bodies.OllamaEmbedBody),
    Route("POST", "/api/embeddings", embeddings, bodies.OllamaEmbeddingsBody),
]
