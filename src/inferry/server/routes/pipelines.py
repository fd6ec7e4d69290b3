"""Embeddings, reranking, and every other encoder task."""

import asyncio

from starlette.responses import Response

from inferry.core.results import PipelineResult
from inferry.protocols.openai.bodies import EmbeddingBody, PipelineBody, RerankBody
from inferry.protocols.openai.operations import route_at
from inferry.server.call import Call
from inferry.server.endpoint import Endpoint
from inferry.server.responses import json_response
from inferry.system.concurrency import THREAD_FROM_BYTES

JSON_BYTES_PER_BYTE = 14  # A float32 becomes a Python float, and then its digits.


async def embeddings(call: Call) -> Response:
    """A vector for each input, pooled and normalized as the model declares."""
    return await _answer(call)


async def rerank(call: Call) -> Response:
    """The documents' indices, most relevant first, with scores from 0 to 1."""
    return await _answer(call)


async def pipeline(call: Call) -> Response:
    """An output for each of `inputs`, with Hugging Face's task names, parameters and fields."""
    return await _answer(call)


async def _answer(call: Call) -> Response:
    route = route_at(call.request.scope["path"].rstrip("/"))
    body = await call.read(route.body)
    operation = await call.compute(lambda: route.translate(body))
    ticket = await call.submit(body.model, operation.request, operation.id_prefix)
    await call.wait(ticket)
    result = ticket.answer_as(PipelineResult)
    size = sum(map(len, result.outputs)) if result.dimensions else 0
    call.reservation.grow(JSON_BYTES_PER_BYTE * size, "the reply")
    if size + result.tokens < THREAD_FROM_BYTES:
        return json_response(operation.reply(ticket))
    return await asyncio.to_thread(lambda: json_response(operation.reply(ticket)))


ENDPOINTS = [
    Endpoint("POST", "/v1/embeddings", embeddings, EmbeddingBody),
    Endpoint("POST", "/v1/rerank", rerank, RerankBody),
    Endpoint("POST", "/v1/pipelines/{task}", pipeline, PipelineBody),
]
