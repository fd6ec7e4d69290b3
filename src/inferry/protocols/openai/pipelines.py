"""From outside values to pipeline requests, for Python, the command line and HTTP alike."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from inferry.core import checks, tasks
from inferry.core.chat import ImageInput
from inferry.core.requests import PipelineRequest
from inferry.core.results import PipelineResult
from inferry.protocols.fields import Json
from inferry.protocols.openai.bodies import EmbeddingBody, RerankBody, RerankDocument
from inferry.protocols.translation import read_data_uri
from inferry.protocols.vectors import vectors_in

ReadImage = Callable[[object, str], ImageInput]  # From a value and its name.
# What other libraries call some parameters, and some tasks.
PARAMETER_ALIASES = {"truncation": "truncate", "normalize_embeddings": "normalize"}
TASK_ALIASES = {
    "ner": "token-classification",
    "sentiment-analysis": "text-classification",
    "embeddings": "feature-extraction",
    "rerank": "text-ranking",
}
EMBEDDING_PARAMETERS = (
    "add_special_tokens",
    "dimensions",
    "normalize",
    "pooling",
    "prompt",
    "prompt_name",
    "truncate",
)


class _Texts(msgspec.Struct, forbid_unknown_fields=True):
    text: str
    text_pair: str | None = None


class _Question(msgspec.Struct, forbid_unknown_fields=True):
    question: str
    context: str


class _Ranking(msgspec.Struct, forbid_unknown_fields=True):
    query: str
    documents: list[str]


def read_task(task: object) -> str:
    name = checks.record("task", task, str)
    return checks.word("task", TASK_ALIASES.get(name.lower(), name), tasks.TASKS)


def read_parameters(task: str, values: Mapping[str, Any]) -> tasks.TaskParameters:
    """A task's parameters. None means the default, but for a classifier's `top_k` it means all."""
    kind = tasks.TASKS[task]
    given = {PARAMETER_ALIASES.get(name, name): plain(value) for name, value in values.items()}
    for name in given:
        if name not in kind.__struct_fields__:
            known = ", ".join(kind.__struct_fields__) or "none"
            checks.refuse("parameters", f"those of {task} ({known})", name)
    nullable = ["top_k"] if task.endswith("classification") else []
    given = {name: value for name, value in given.items() if value is not None or name in nullable}
    parameters: tasks.TaskParameters = checks.record("", given, kind)
    return parameters


def plain(value: Any) -> Any:
    """NumPy's arrays and numbers, and pandas' series, as Python's own."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [each.tolist() if hasattr(each, "tolist") else each for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def image_from_data_uri(value: object, name: str) -> ImageInput:
    return ImageInput(read_data_uri(name, checks.record(name, value, str)), None, "auto", name)


def read_input(
    given: object, parameters: tasks.TaskParameters, name: str, read_image: ReadImage
) -> tasks.Input:
    if isinstance(parameters, tasks.ImageClassification | tasks.ObjectDetection):
        return tasks.Picture(read_image(given, name))
    given = plain(given)
    match parameters:
        case tasks.FeatureExtraction() if (
            isinstance(given, list) and given and isinstance(given[0], int)
        ):
            return tasks.TokenIds(checks.token_ids(name, given))
        case tasks.TextClassification() if isinstance(given, dict):
            texts = checks.record(name, given, _Texts)
            return (
                texts.text if texts.text_pair is None else tasks.Pair(texts.text, texts.text_pair)
            )
        case tasks.TextClassification() if isinstance(given, list):
            return tasks.Pair(*checks.record(name, given, tuple[str, str]))
        case tasks.TokenClassification(is_split_into_words=True):
            return tasks.Words(checks.record(name, given, list[str]))
        case tasks.QuestionAnswering():
            asked = checks.record(name, given, _Question)
            return tasks.Pair(asked.question, asked.context)
        case tasks.TextRanking():
            ranking = checks.record(name, given, _Ranking)
            return tasks.Ranking(ranking.query, ranking.documents)
        case tasks.TabularClassification() | tasks.TabularRegression():
            cells: Any = list[tasks.Cell] | dict[str, tasks.Cell]
            return tasks.Row(checks.record(name, given, cells))
    return checks.record(name, given, str)


def is_one_input(given: object, parameters: tasks.TaskParameters) -> bool:
    """Whether it is one input, and no list of them."""
    if isinstance(given, str | bytes | bytearray | Mapping) or not hasattr(given, "__len__"):
        return True
    first = plain(next(iter(given), []))  # type: ignore[call-overload]
    if isinstance(parameters, tasks.TabularClassification | tasks.TabularRegression):
        return not isinstance(first, list | dict)
    if isinstance(parameters, tasks.TokenClassification) and parameters.is_split_into_words:
        return isinstance(first, str)
    return isinstance(parameters, tasks.FeatureExtraction) and isinstance(first, int)


def pipeline_request(
    given: Any, parameters: tasks.TaskParameters, read_image: ReadImage
) -> PipelineRequest:
    values = [given] if is_one_input(given, parameters) else list(given)
    inputs = []
    for index, value in enumerate(values):
        name = f"inputs[{index}]" if len(values) > 1 else "input"
        inputs.append(read_input(value, parameters, name, read_image))
    return PipelineRequest(parameters, inputs)


def json_outputs(result: PipelineResult, parameters: tasks.TaskParameters) -> list[Any]:
    if not isinstance(parameters, tasks.FeatureExtraction):
        return result.outputs
    outputs: list[Any] = []
    for data in result.outputs:
        vectors = vectors_in(data, result.dimensions)
        outputs.append(vectors if parameters.pooling == "none" else vectors[0])
    return outputs


def embedding_request(body: EmbeddingBody) -> PipelineRequest:
    if body.input == []:
        checks.refuse("input", "at least one text", body.input)
    if body.pooling == "none":
        checks.refuse("pooling", "one that gives a vector; /v1/pipelines gives tokens'", "none")
    given = {name: getattr(body, name) for name in EMBEDDING_PARAMETERS}
    parameters = read_parameters("feature-extraction", given)
    return pipeline_request(body.input, parameters, image_from_data_uri)


def embedding_reply(
    body: EmbeddingBody, request: PipelineRequest, result: PipelineResult, model: str
) -> Json:
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(data).decode() for data in result.outputs]
    else:
        vectors = json_outputs(result, request.parameters)
    return {
        "object": "list",
        "model": model,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": result.tokens, "total_tokens": result.tokens},
    }


def rerank_request(body: RerankBody) -> PipelineRequest:
    given = {name: getattr(body, name) for name in tasks.TextRanking.__struct_fields__}
    parameters = read_parameters("text-ranking", given)
    texts = [each.text if isinstance(each, RerankDocument) else each for each in body.documents]
    return PipelineRequest(parameters, [tasks.Ranking(body.query, texts)])


def rerank_reply(result: PipelineResult, job_id: str, model: str) -> Json:
    results = []
    for ranked in result.outputs[0]:
        fields = {"index": ranked["index"], "relevance_score": ranked["score"]}
        if "text" in ranked:
            fields["document"] = {"text": ranked["text"]}
        if "truncated" in ranked:
            fields["truncated"] = True
        results.append(fields)
    return {
        "id": job_id,
        "model": model,
        "results": results,
        "usage": {"total_tokens": result.tokens},  # Jina's and vLLM's clients read this,
        "meta": {"tokens": {"input_tokens": result.tokens}},  # and Cohere's this.
    }
