"""The fields of each request body. A docstring here also appears in /openapi.json."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from inferry.core.chat import ImageInput
from inferry.protocols.fields import Body, FieldRules, ImageLink, Json

FIELD_RULES = FieldRules(
    harmless={
        "cache_control",  # Every prefix is cached.
        "caller",
        "eager_input_streaming",  # A call's input always streams as it is written.
        "inference_geo",
        "media_type",  # An image's bytes say what it is.
        "metadata",
        "parsed_output",
        "service_tier",
        "toolset_name",
    },
    # These go on from what a server has stored.
    fixed_values={"resumption": None, "thread": None},
)


class BlockSource(msgspec.Struct):
    """Where an image or a document is."""

    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None
    image: Any = None  # Only our own code can put an `ImageInput` here.

    def fill(self, image: ImageInput) -> None:
        self.image = image


class ContentBlock(msgspec.Struct):
    """A block of any type, with the fields of them all."""

    type: str
    text: str | None = None
    citations: list[Any] | Json | None = None
    source: BlockSource | str | None = None  # A search result's is its address.
    title: str | None = None
    context: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[ContentBlock] | Json | None" = None  # An object is a hosted tool's result.
    is_error: bool = False


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ToolDefinition(msgspec.Struct):
    type: str = "custom"
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class ToolUseChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(msgspec.Struct):
    """Any type but `disabled` lets the model think."""

    type: str
    display: str | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body, kw_only=True):
    model: str | None = None
    messages: list[InputMessage]
    system: str | list[ContentBlock] = ""
    tools: list[ToolDefinition] = msgspec.field(default_factory=list)
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # The older place for `output_config.format`.
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)

    def image_links(self) -> list[ImageLink]:
        links: list[ImageLink] = []
        for index, message in enumerate(self.messages):
            links += _image_links(message.content, f"messages[{index}].content")
        return links


class MessagesBody(CountTokensBody, kw_only=True):
    stream: bool = False
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None


def _image_links(content: object, place: str) -> Iterator[ImageLink]:
    """The images that are given by a URL, in these blocks and in those within them."""
    if not isinstance(content, list):
        return
    for index, block in enumerate(content):
        here = f"{place}[{index}]"
        source = block.source
        if isinstance(source, BlockSource):
            if block.type == "image" and source.url and source.url[:4].lower() == "http":
                yield ImageLink(source.url, "auto", "messages", here, source.fill)
            yield from _image_links(source.content, f"{here}.source.content")
        yield from _image_links(block.content, f"{here}.content")
