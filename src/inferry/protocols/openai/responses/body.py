"""The fields of a request for a response.

Items, parts and tools each have one record for all their types, so that a type which we lack is
refused by its name.
"""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from inferry.core.chat import Detail
from inferry.protocols.fields import ImageLink, Json
from inferry.protocols.openai.bodies import GenerationBody, JsonSchemaFormat
from inferry.protocols.openai.messages import ImageUrl, Part, image_links

Include = Literal[
    "message.output_text.logprobs",
    # Reasoning always comes in the clear, and can be sent back as it is.
    "reasoning.encrypted_content",
    # These add to items that no output of ours has.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class InputPart(Part):
    detail: Detail | None = None
    file_id: str | None = None
    logprobs: Any = None

    @property
    def link(self) -> ImageUrl | None:
        if self.type != "input_image":
            return None
        given = self.image_url
        return ImageUrl(given, self.detail) if isinstance(given, str) else given


class InputItem(msgspec.Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None

    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    output: str | list[InputPart] | None = None

    summary: list[InputPart] = []
    encrypted_content: str | None = None

    # An earlier output has these, and a model is not shown them.
    id: str | None = None
    status: str | None = None
    phase: str | None = None

    # A chat's message has these, and they are refused.
    tool_calls: Any = None
    reasoning_content: Any = None


def placed_parts(items: list[InputItem]) -> Iterator[tuple[str, Part]]:
    """Every part of these items, with its place in the body."""
    for item_index, item in enumerate(items):
        field = "output" if item.type == "function_call_output" else "content"
        parts = getattr(item, field)
        if isinstance(parts, list):
            for part_index, part in enumerate(parts):
                yield f"input[{item_index}].{field}[{part_index}]", part


class FlatTool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: list[Literal["direct"]] | None = None
    output_schema: Json | None = None
    tools: Any = None  # A namespace has these, and is refused by its type.


class FlatToolChoice(msgspec.Struct):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[FlatTool] = []


class TextFormat(JsonSchemaFormat, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None


class ReasoningOptions(msgspec.Struct):
    effort: Literal["none", "medium"] | None = None
    # OpenAI's, with the values that ask for nothing
    summary: Literal["auto"] = "auto"
    generate_summary: Literal["auto"] = "auto"
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponsesBody(GenerationBody, kw_only=True):
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    tools: list[FlatTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | FlatToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    max_output_tokens: int | None = None
    include: list[Include] | None = None
    top_logprobs: int = 0
    metadata: dict[str, str] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    max_tool_calls: int | None = None  # It counts only the calls of hosted tools.
    truncation: Literal["disabled"] = "disabled"

    # These need a server that stores, and are refused.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    context_management: Any = None

    # A chat has these, and they are refused.
    messages: Any = None
    logprobs: Any = None
    reasoning_effort: Any = None

    def image_links(self) -> list[ImageLink]:
        items = self.input if isinstance(self.input, list) else []
        return image_links("input", placed_parts(items))
