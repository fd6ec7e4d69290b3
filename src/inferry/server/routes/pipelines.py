"""Embeddings, reranking, and every other encoder task."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response

from inferry.core.requests import PipelineRequest
from inferry.core.results import PipelineResult
from inferry.openai_api import pipelines
from inferry.openai_api.bodies import EmbeddingBody, PipelineBody, RerankBody
from inferry.openai_api.messages import Json
from inferry.server.call import THREAD_FROM_BYTES, Call
from inferry.server.endpoint import Endpoint
from inferry.server.responses import json_response
from inferry.service.ticket import Ticket

JSON_BYTES_PER_BYTE = 14  # A float32 becomes a Python float, and then its digits.


async def embeddings(call: Call) -> Response:
    """A vector for each input, pooled and normalized as the model declares."""
    body = await call.read(EmbeddingBody)
    request = await call.compute(lambda: pipelines.embedding_request(body))
    return await _answer(
        call,
        body.model,
        request,
        lambda result, ticket: pipelines.embedding_reply(body, request, result, ticket.model),
    )


async def rerank(call: Call) -> Response:
    """The documents' indices, most relevant first, with scores from 0 to 1."""
    body = await call.read(RerankBody)
    return await _answer(
        call,
        body.model,
        pipelines.rerank_request(body),
        lambda result, ticket: pipelines.rerank_reply(result, ticket.id, ticket.model),
    )


async def pipeline(call: Call) -> Response:
    """An output for each of `inputs`, with Hugging Face's task names, parameters and fields."""
    task = pipelines.read_task(call.request.path_params["task"])
    body = await call.read(PipelineBody)
    parameters = pipelines.read_parameters(task, body.parameters)
    request = await call.compute(
        lambda: pipelines.pipeline_request(body.inputs, parameters, pipelines.image_from_data_uri)
    )
    return await _answer(
        call,
        body.model,
        request,
        lambda result, ticket: {
            "model": ticket.model,
            "outputs": pipelines.json_outputs(result, parameters),
        },
    )


async def _answer(
    call: Call,
    model: str | None,
    request: PipelineRequest,
    reply: Callable[[PipelineResult, Ticket], Json],
) -> Response:
    ticket = await call.submit(model, request, "job")
    await call.wait(ticket)
    result = ticket.answer_as(PipelineResult)
    size = sum(map(len, result.outputs)) if result.dimensions else 0
    call.reservation.grow(JSON_BYTES_PER_BYTE * size, "the reply")
    if size + result.tokens < THREAD_FROM_BYTES:
        return json_response(reply(result, ticket))
    return await asyncio.to_thread(lambda: json_response(reply(result, ticket)))


ENDPOINTS = [
    Endpoint("POST", "/v1/embeddings", embeddings, EmbeddingBody),
    Endpoint("POST", "/v1/rerank", rerank, RerankBody),
    Endpoint("POST", "/v1/pipelines/{task}", pipeline, PipelineBody),
]
