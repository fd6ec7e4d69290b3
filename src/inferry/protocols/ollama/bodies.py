"""The fields of each request body. A docstring here also appears in /openapi.json."""

from typing import Literal

import msgspec

from inferry.protocols.fields import Body, FieldRules, Json
from inferry.protocols.translation import ToolBody

FIELD_RULES = FieldRules(
    harmless={"index", "type", "verbose"},
    fixed_values={"_debug_render_only": False, "height": 0, "steps": 0, "width": 0},
)


class OllamaOptions(msgspec.Struct):
    """The options of sampling. Those of loading, such as `num_ctx`, are accepted and ignored."""

    num_predict: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None


class OllamaFunction(msgspec.Struct):
    name: str
    arguments: Json | str = msgspec.field(default_factory=dict)


class OllamaToolCall(msgspec.Struct):
    function: OllamaFunction
    id: str | None = None


class OllamaMessage(msgspec.Struct):
    role: str
    content: str = ""
    thinking: str | None = None
    images: list[str] = msgspec.field(default_factory=list)
    tool_calls: list[OllamaToolCall] = msgspec.field(default_factory=list)
    tool_name: str | None = None
    name: str | None = None  # What older programs call `tool_name`.
    tool_call_id: str | None = None


class OllamaRunBody(Body, kw_only=True):
    """What every request that runs a model has."""

    model: str | None = None
    options: OllamaOptions = msgspec.field(default_factory=OllamaOptions)
    keep_alive: float | str | None = None


class OllamaReplyBody(OllamaRunBody, kw_only=True):
    """What both kinds of generation have."""

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0


class OllamaChatBody(OllamaReplyBody, kw_only=True):
    messages: list[OllamaMessage] = msgspec.field(default_factory=list)
    tools: list[ToolBody] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages


class OllamaGenerateBody(OllamaReplyBody, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = msgspec.field(default_factory=list)
    raw: bool = False
    template: str = ""
    context: list[int] = msgspec.field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)


class OllamaEmbedBody(OllamaRunBody, kw_only=True):
    input: str | list[str] = ""
    truncate: bool = True
    dimensions: int | None = None


class OllamaEmbeddingsBody(OllamaRunBody, kw_only=True):
    prompt: str = ""


class OllamaShowBody(Body, kw_only=True):
    model: str | None = None
    name: str | None = None  # What older programs call `model`.
