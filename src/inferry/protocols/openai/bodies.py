"""The fields of each request body. A docstring here also appears in /openapi.json."""

from typing import Any, Literal

import msgspec

from inferry.protocols.fields import Body, ImageLink, Json
from inferry.protocols.openai.messages import (
    MessageBody,
    ToolChoiceBody,
    image_links,
    placed_parts,
)
from inferry.protocols.translation import ToolBody

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class ModelBody(Body, kw_only=True):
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
    store: bool | None = None  # Only a response is ever stored.
    loop_guard: bool = False
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    prompt_cache_key: str | None = None  # The cache finds a prefix by its tokens, with no key.
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None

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

    def ignored_hints(self) -> list[str]:
        return ["store"] if self.store else []


class ChatBody(GenerationBody, kw_only=True):
    messages: list[MessageBody]
    tools: list[ToolBody] | None = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tool_choice: ToolChoiceBody | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    web_search_options: Json | None = None

    def ignored_hints(self) -> list[str]:
        given = {
            "verbosity": self.verbosity != "medium",
            "web_search_options": self.web_search_options is not None,
        }
        return super().ignored_hints() + [name for name, is_given in given.items() if is_given]

    def image_links(self) -> list[ImageLink]:
        return image_links("messages", placed_parts(self.messages))


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str | None = None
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
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def image_links(self) -> list[ImageLink]:
        return image_links("messages", placed_parts(self.messages or []))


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
    add_special_tokens: bool | None = None
    truncate: bool | None = None


class RerankDocument(msgspec.Struct):
    text: str


class RerankBody(ModelBody, kw_only=True):
    query: str
    documents: list[str | RerankDocument]
    top_n: int | None = None
    threshold: float | None = None
    return_documents: bool = False
    max_tokens_per_doc: int | None = None
    truncate: bool | None = None
    instruction: str | None = None


class PipelineBody(ModelBody, kw_only=True):
    inputs: Any
    parameters: Json = msgspec.field(default_factory=dict)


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
    loras: list[str | LoraBody] = msgspec.field(default_factory=list)

    # OpenAI's, with the values that ask for nothing
    background: Literal["auto", "opaque"] = "auto"
    moderation: Literal["auto"] = "auto"
    output_format: Literal["png"] = "png"
    quality: Literal["auto", "standard"] = "auto"


class DetokenizeBody(ModelBody, kw_only=True):
    tokens: list[int]
