"""The earlier table of the routes that a batch may name. `protocols/rows.py` replaces it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from inferry.core import checks
from inferry.core.errors import InferryError
from inferry.core.requests import GenerateRequest, Request
from inferry.core.results import PipelineResult
from inferry.protocols.fields import Json
from inferry.protocols.openai import bodies, pipelines
from inferry.protocols.openai.replies import ChatWriter, ChoicesWriter, CompletionWriter
from inferry.protocols.openai.responses.body import ResponsesBody
from inferry.protocols.openai.responses.request import responses_request, use_own_names
from inferry.protocols.openai.responses.writer import ID_PREFIX, ResponseWriter
from inferry.protocols.openai.translation import chat_request, completion_request
from inferry.service.job_state import JobState

PIPELINES = "/v1/pipelines/"


class Operation(NamedTuple):
    request: Request
    reply: Callable[[JobState], Json]  # Of a job that has ended well.
    id_prefix: str = "job"


class Route(NamedTuple):
    body: type[bodies.ModelBody]
    translate: Callable[[Any], Operation]
    reword: Callable[[InferryError], object] = id  # Gives an error this route's names for fields.


def route_at(path: str, param: str = "url") -> Route:
    if path.startswith(PIPELINES):
        task = pipelines.read_task(path.removeprefix(PIPELINES))
        return Route(bodies.PipelineBody, partial(_pipeline, task))
    if path not in _ROUTES:
        checks.refuse(param, f"one of {', '.join(_ROUTES)} or {PIPELINES}TASK", path)
    return _ROUTES[path]


def _generation(request: GenerateRequest, kind: type[ChoicesWriter]) -> Operation:
    def reply(job: JobState) -> Json:
        return kind(request, job.id, job.model, job.created).whole(job.generation)

    return Operation(request, reply, kind.id_prefix)


def _response(body: ResponsesBody) -> Operation:
    request = responses_request(body)
    return Operation(request, lambda job: ResponseWriter(body, request, job).whole(), ID_PREFIX)


def _embeddings(body: bodies.EmbeddingBody) -> Operation:
    request = pipelines.embedding_request(body)
    return Operation(
        request, lambda job: pipelines.embedding_reply(body, request, _result(job), job.model)
    )


def _rerank(body: bodies.RerankBody) -> Operation:
    return Operation(
        pipelines.rerank_request(body),
        lambda job: pipelines.rerank_reply(_result(job), job.id, job.model),
    )


def _pipeline(task: str, body: bodies.PipelineBody) -> Operation:
    parameters = pipelines.read_parameters(task, body.parameters)
    return Operation(
        pipelines.pipeline_request(body.inputs, parameters, pipelines.image_from_data_uri),
        lambda job: {
            "model": job.model,
            "outputs": pipelines.json_outputs(_result(job), parameters),
        },
    )


def _result(job: JobState) -> PipelineResult:
    return job.answer_as(PipelineResult)


_ROUTES = {
    "/v1/chat/completions": Route(
        bodies.ChatBody, lambda body: _generation(chat_request(body), ChatWriter)
    ),
    "/v1/completions": Route(
        bodies.CompletionBody, lambda body: _generation(completion_request(body), CompletionWriter)
    ),
    "/v1/responses": Route(ResponsesBody, _response, use_own_names),
    "/v1/embeddings": Route(bodies.EmbeddingBody, _embeddings),
    "/v1/rerank": Route(bodies.RerankBody, _rerank),
}
