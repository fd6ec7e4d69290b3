"""Checks replies against the `openai` package's types, which OpenAI makes from its specification.

The package itself builds its objects without checking them. Here they are validated strictly: a
missing field, a value of another type, and a field that neither OpenAI nor `EXTENSIONS` has all
fail. The types cannot tell a field that may be null from one that may be absent.
"""

import functools
import json
from typing import Generic, Literal, TypeVar

import pydantic
from openai import types
from openai.types import chat, completion_choice, completion_usage, responses
from openai.types.chat import chat_completion, chat_completion_chunk
from openai.types.responses import response_text_delta_event, response_text_done_event

T = TypeVar("T")
_FinishReason = types.CompletionChoice.model_fields["finish_reason"].annotation


# The package forbids two nulls that OpenAI itself sends: an echo's first log probability, and the
# finish reason of a completion's chunk.
class _EchoedLogprobs(completion_choice.Logprobs):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class _CompletionChoice(types.CompletionChoice):
    logprobs: _EchoedLogprobs | None


class _Completion(types.Completion):
    choices: list[_CompletionChoice]


class _ChunkChoice(_CompletionChoice):
    finish_reason: _FinishReason | None


class _CompletionChunk(types.Completion):
    choices: list[_ChunkChoice]


# It has types for what lists and errors hold, and none for the whole of their bodies.
class _List(pydantic.BaseModel, Generic[T], extra="forbid"):
    object: Literal["list"]
    data: list[T]


class _Page(_List[T], Generic[T]):
    has_more: bool
    first_id: str
    last_id: str


class _Error(pydantic.BaseModel, extra="forbid"):
    error: types.ErrorObject


# By their names in the specification, where it has one.
TYPES = {
    "Batch": types.Batch,
    "CreateChatCompletionResponse": chat.ChatCompletion,
    "CreateChatCompletionStreamResponse": chat.ChatCompletionChunk,
    "CreateCompletionResponse": _Completion,
    "CreateCompletionStreamResponse": _CompletionChunk,
    "CreateEmbeddingResponse": types.CreateEmbeddingResponse,
    "DeleteFileResponse": types.FileDeleted,
    "ErrorResponse": _Error,
    "ImagesResponse": types.ImagesResponse,
    "ListBatchesResponse": _Page[types.Batch],
    "ListFilesResponse": _Page[types.FileObject],
    "ListModelsResponse": _List[types.Model],
    "OpenAIFile": types.FileObject,
    "Response": responses.Response,
    "ResponseItemList": responses.ResponseItemList,
    "ResponseStreamEvent": responses.ResponseStreamEvent,
}
# The fields that we add on purpose.
EXTENSIONS = {
    _CompletionChoice: {"stop_reason"},
    _ChunkChoice: {"stop_reason"},
    chat_completion.Choice: {"stop_reason"},
    chat_completion_chunk.Choice: {"stop_reason"},
    chat.ChatCompletionMessage: {"reasoning_content"},
    chat_completion_chunk.ChoiceDelta: {"reasoning_content"},
    completion_usage.CompletionTokensDetails: {"drafted_tokens"},
    responses.Response: {"stop_reason", "store"},
    responses.ResponseCustomToolCall: {"status"},
    responses.ResponseErrorEvent: {"error"},
    responses.ResponseFunctionCallArgumentsDoneEvent: {"name"},
    # OpenAI gives a token's bytes in a response, and leaves them out of these events.
    response_text_delta_event.Logprob: {"bytes"},
    response_text_delta_event.LogprobTopLogprob: {"bytes"},
    response_text_done_event.Logprob: {"bytes"},
    response_text_done_event.LogprobTopLogprob: {"bytes"},
    types.Image: {"seed", "flagged"},
    types.ImagesResponse: {"id"},
    types.Model: {
        "state",
        "revision",
        "backend",
        "tasks",
        "purposes",
        "quantization",
        "max_model_len",
        "defaults",
        "fingerprint",
        "reply_format",
        "generic_reply_format",
        # Anthropic's.
        "type",
        "display_name",
        "created_at",
        "lifecycle",
        "max_input_tokens",
    },
}


def validate(value, name):
    parsed = _adapter(name).validate_json(json.dumps(value), strict=True)
    unknown = list(_unknown_fields(parsed, name))
    assert not unknown, f"OpenAI's types lack {unknown}"


@functools.cache
def _adapter(name):
    return pydantic.TypeAdapter(TYPES[name])


def _unknown_fields(value, place):
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _unknown_fields(each, f"{place}[{index}]")
    elif isinstance(value, pydantic.BaseModel):
        for field in value.model_extra or ():
            if field not in EXTENSIONS.get(type(value), ()):
                yield f"{place}.{field}"
        for field in type(value).model_fields:
            yield from _unknown_fields(getattr(value, field), f"{place}.{field}")
