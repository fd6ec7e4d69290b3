"""Embeddings, reranking, and every other encoder task."""

from collections.abc import Mapping

from starlette.responses import Response

from inferry.core.requests import PipelineRequest
from inferry.core.results import PipelineResult
from inferry.protocols.base import Route
from inferry.protocols.call import Call
from inferry.protocols.fields import Json
from inferry.protocols.openai import pipelines
from inferry.protocols.openai.bodies import EmbeddingBody, PipelineBody, RerankBody
from inferry.protocols.results import pipeline_response


async def embeddings(call: Call) -> Response:
    """A vector for each input, pooled and normalized as the model declares."""
    body = await call.read(EmbeddingBody)
    request = await call.compute(lambda: pipelines.embedding_request(body))
    job = await call.submit(body.model, request)
    return await pipeline_response(
        call, job, lambda result: pipelines.embedding_reply(body, request, result, job.model)
    )


async def rerank(call: Call) -> Response:
    """The documents' indices, most relevant first, with scores from 0 to 1."""
    body = await call.read(RerankBody)
    request = await call.compute(lambda: pipelines.rerank_request(body))
    job = await call.submit(body.model, request)
    return await pipeline_response(
        call, job, lambda result: pipelines.rerank_reply(result, job.id, job.model)
    )


async def pipeline(call: Call) -> Response:
    """An output for each of `inputs`, with Hugging Face's task names, parameters and fields."""
    body = await call.read(PipelineBody)

    def translate() -> PipelineRequest:
        parameters = pipelines.read_parameters(_task_in(call.path_params), body.parameters)
        return pipelines.pipeline_request(body.inputs, parameters, pipelines.image_from_data_uri)

    request = await call.compute(translate)
    job = await call.submit(body.model, request)

    def write(result: PipelineResult) -> Json:
        return {"model": job.model, "outputs": pipelines.json_outputs(result, request.parameters)}

    return await pipeline_response(call, job, write)


def _task_in(path_params: Mapping[str, str]) -> str:
    return pipelines.read_task(path_params["task"])


ROUTES = [
    Route("POST", "/v1/embeddings", embeddings, EmbeddingBody, in_batches=True),
    Route("POST", "/v1/rerank", rerank, RerankBody, in_batches=True),
    Route("POST", "/rerank", rerank, RerankBody, in_batches=True),
    Route("POST", "/v2/rerank", rerank, RerankBody, in_batches=True),
    Route(
        "POST", "/v1/pipelines/{task}", pipeline, PipelineBody, in_batches=True, check_path=_task_in
    ),
]
