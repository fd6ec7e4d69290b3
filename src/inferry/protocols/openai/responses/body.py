"""The fields of a request for a response.

Items, parts and tools each have one record for all their types, so that a type which we lack is
refused by its name.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from inferry.core.chat import Detail
from inferry.protocols.fields import ImageLink, Json
from inferry.protocols.openai.bodies import Effort, GenerationBody, JsonSchemaFormat, Verbosity
from inferry.protocols.openai.messages import ImageUrl, Part, image_links

Include = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    # These add to items that no output of ours has.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]
RESULT_TYPES = ("function_call_output", "custom_tool_call_output")
SummaryLength = Literal["auto", "concise", "detailed"]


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


class CustomFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class SingleTool(msgspec.Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    format: CustomFormat | None = None
    defer_loading: bool = False
    allowed_callers: list[Literal["direct"]] | None = None
    output_schema: Json | None = None


class FlatTool(SingleTool):
    """A tool, or a namespace of `tools`."""

    tools: list[SingleTool] | None = None


class InputItem(msgspec.Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None

    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | list[InputPart] | None = None

    summary: list[InputPart] = []
    encrypted_content: str | None = None

    tools: list[FlatTool] = []

    # An earlier output has these, and a model is not shown them.
    id: str | None = None
    status: str | None = None
    phase: str | None = None

    # A chat's message has these, and they are refused.
    tool_calls: Any = None
    reasoning_content: Any = None

    @property
    def kind(self) -> str:
        """Its type, which a message and a reference may leave out."""
        is_reference = self.id and self.role is None and self.content is None
        return self.type or ("item_reference" if is_reference else "message")


class PlacedItem(NamedTuple):
    """An item of the conversation, with what errors call it."""

    place: str
    item: InputItem


def placed_parts(items: list[InputItem]) -> Iterator[tuple[str, Part]]:
    """Every part of these items, with its place in the body."""
    for item_index, item in enumerate(items):
        field = "output" if item.type in RESULT_TYPES else "content"
        parts = getattr(item, field)
        if isinstance(parts, list):
            for part_index, part in enumerate(parts):
                yield f"input[{item_index}].{field}[{part_index}]", part


class FlatToolChoice(msgspec.Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[FlatTool] = []


AnyToolChoice = Literal["none", "auto", "required"] | FlatToolChoice


class TextFormat(JsonSchemaFormat, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: Verbosity = "medium"


class ReasoningOptions(msgspec.Struct):
    effort: Effort | None = None
    summary: SummaryLength | None = None
    generate_summary: SummaryLength | None = None  # The older name of `summary`.
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard", "pro"] = "standard"

    @property
    def summary_length(self) -> SummaryLength | None:
        return self.summary or self.generate_summary


class ResponsesBody(GenerationBody, kw_only=True):
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    tools: list[FlatTool] | None = None
    tool_choice: AnyToolChoice = "auto"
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
    truncation: Literal["disabled", "auto"] = "disabled"  # An overflow is refused with either.
    previous_response_id: str | None = None

    # These are refused.
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    context_management: Any = None

    # A chat has these, and they are refused.
    messages: Any = None
    logprobs: Any = None
    reasoning_effort: Any = None

    def ignored_hints(self) -> list[str]:
        given = {
            "truncation": self.truncation == "auto",
            "text.verbosity": self.text.verbosity != "medium",
            "reasoning.summary": self.reasoning.summary_length == "concise",
            "reasoning.context": self.reasoning.context != "auto",
            "reasoning.mode": self.reasoning.mode != "standard",
        }
        return [name for name, is_given in given.items() if is_given]

    def image_links(self) -> list[ImageLink]:
        items = self.input if isinstance(self.input, list) else []
        return image_links("input", placed_parts(items))
