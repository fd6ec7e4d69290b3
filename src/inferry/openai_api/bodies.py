"""The fields of each request body, and those that we know and cannot honour."""

import functools
import logging
import re
from typing import Any, Literal, TypeVar, get_args

import msgspec

from inferry.core import checks
from inferry.core.errors import InvalidRequestError
from inferry.openai_api.messages import Json, MessageBody, ToolBody, ToolChoiceBody, unsupported


class ModelBody(msgspec.Struct, kw_only=True):
    model: str | None = None


class UnloadBody(ModelBody, kw_only=True):
    force: bool = False


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class JsonSchemaFormat(msgspec.Struct):
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    schema: Json | None = None  # llama.cpp's place for it.


class StructuredOutputs(msgspec.Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GenerationBody(ModelBody, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = 1
    loop_guard: bool = False
    skip_special_tokens: bool = True

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repetition_context_size: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    end_token_ids: list[int] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    drafts: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    # llama.cpp's names
    json_schema: Json | None = None
    grammar: str | None = None
    cache_prompt: bool = True
    n_predict: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: list[MessageBody]
    tools: list[ToolBody] | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tool_choice: ToolChoiceBody | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    reasoning_effort: Literal["none", "medium"] | None = None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None


class PromptBody(ModelBody, kw_only=True):
    """One of `prompt` and `messages`."""

    prompt: str | list[int] | None = None
    add_special_tokens: bool | None = None
    messages: list[MessageBody] | None = None
    tools: list[ToolBody] | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class LogitsBody(PromptBody, kw_only=True):
    positions: list[int] | None = None


class TokenizeBody(PromptBody, kw_only=True):
    return_token_strs: bool = False
    details: bool = False
    text_pair: str | None = None


class EmbeddingBody(ModelBody, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    pooling: str | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    truncate: bool | None = None


class RerankDocument(msgspec.Struct):
    text: str


class RerankBody(ModelBody, kw_only=True):
    query: str
    documents: list[str | RerankDocument]
    top_n: int | None = None
    threshold: float | None = None
    return_documents: bool = False
    truncate: bool | None = None


class PipelineBody(ModelBody, kw_only=True):
    inputs: Any
    parameters: Json = {}


class OcrBody(ModelBody, kw_only=True):
    document: str
    pages: str | list[int] | int | None = None
    profile: Literal["doctags", "plain", "two-pass"] | None = None
    max_tokens: int | None = None


class LoraBody(msgspec.Struct):
    name: str
    scale: float = 1.0


class ImageBody(ModelBody, kw_only=True):
    prompt: str
    n: int = 1
    size: str | None = None
    response_format: Literal["url", "b64_json"] = "url"
    seed: int | None = None
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    loras: list[str | LoraBody] = []

    # OpenAI's, with the values that ask for nothing
    background: Literal["auto", "opaque"] = "auto"
    moderation: Literal["auto"] = "auto"
    output_format: Literal["png"] = "png"
    quality: Literal["auto", "standard"] = "auto"


class DetokenizeBody(ModelBody, kw_only=True):
    tokens: list[int]


# Fields of OpenAI, vLLM and llama.cpp that cannot change a result here.
HARMLESS = {
    "annotations",
    "cache_control",
    "disable_any_whitespace",
    "disable_fallback",
    "include_obfuscation",
    "index",
    "parsed",
    "parsed_arguments",
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}
# Those that would, each with the one value that asks for nothing.
NEUTRAL: dict[str, object] = {
    "add_special_tokens": False,
    "allowed_token_ids": None,
    "audio": None,
    "bad_words": [],
    "best_of": 1,
    "cache_salt": None,
    "chat_template": None,
    "disable_additional_properties": False,
    "documents": [],
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "echo": False,
    "function_call": "none",
    "functions": [],
    "guidance_scale": None,
    "guided_whitespace_pattern": None,
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logits_processors": [],
    "lora": [],
    "max_chunks_per_doc": None,
    "max_completion_tokens": None,
    "max_tokens_per_doc": None,
    "min_keep": 0,
    "min_tokens": 0,
    "mirostat": 0,
    "modalities": ["text"],
    "moderation": None,
    "n_probs": 0,
    "num_inference_steps": None,
    "output_compression": 100,
    "partial_images": 0,
    "prefix": False,
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "rank_fields": None,
    "raw_scores": False,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "samplers": None,
    "store": False,
    "stream": False,
    "structural_tag": None,
    "style": None,
    "suffix": "",
    "tfs_z": 1,
    "tools": [],
    "top_a": 0,
    "top_n_sigma": -1,
    "truncate_prompt_tokens": None,
    "truncation_direction": "right",
    "typical_p": 1,
    "use_beam_search": False,
    "verbosity": "medium",
    "web_search_options": None,
    "whitespace_pattern": None,
    "xtc_probability": 0,
}

Body = TypeVar("Body", bound=msgspec.Struct)

BACKGROUND_HEADER = "X-Inferry-Background"
MOST_NAMED_FIELDS = 16
MOST_REMEMBERED_FIELDS = 1024

log = logging.getLogger("inferry")


class UnknownFields:
    """Logs each field that we have never heard of, once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def note(self, unknown: list[str]) -> list[str]:
        """Returns the names in a form that is safe in a header."""
        names = [
            re.sub(r"[^\w.-]", "?", name[:64], flags=re.ASCII) or "?"
            for name in unknown[:MOST_NAMED_FIELDS]
        ]
        for name in names:
            if name not in self._logged and len(self._logged) < MOST_REMEMBERED_FIELDS:
                self._logged.add(name)
                log.warning("ignoring the unknown field %s", name)
        return names


def read_body(data: Any, kind: type[Body]) -> tuple[Body, list[str]]:
    """The body, and the names of the fields that we have never heard of. A null is no field."""
    if not isinstance(data, dict):
        raise InvalidRequestError("the body must be a JSON object")
    unknown: dict[str, None] = {}
    return checks.record("", _known(data, kind, "", unknown), kind), list(unknown)


def _known(value: Any, kind: type[msgspec.Struct], path: str, unknown: dict[str, None]) -> Any:
    """The value with only the fields that its record has, at every depth."""
    if isinstance(value, list):
        return [
            _known(each, kind, path, unknown) if isinstance(each, dict) else each for each in value
        ]
    if not isinstance(value, dict):
        return value
    fields, records = {}, _records_within(kind)
    for name, each in value.items():
        if each is None and (name in records or name in NEUTRAL):
            continue
        if name in records:
            fields[name] = (
                _known(each, inner, f"{path}{name}.", unknown) if (inner := records[name]) else each
            )
        elif name in NEUTRAL:
            if each != NEUTRAL[name]:
                raise unsupported(path + name)
        elif name not in HARMLESS:
            unknown[path + name] = None
    return fields


@functools.cache
def _records_within(kind: type[msgspec.Struct]) -> dict[str, type[msgspec.Struct] | None]:
    """Each field's name, and the kind of record that it holds, if any."""

    def find(hint: Any) -> type[msgspec.Struct] | None:
        if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
            return hint
        return next(filter(None, map(find, get_args(hint))), None)

    tag = {"type": None} if kind.__struct_config__.tag else {}
    return tag | {field.name: find(field.type) for field in msgspec.structs.fields(kind)}
