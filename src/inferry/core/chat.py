"""Messages and tools."""

from typing import Any, Literal

import msgspec

Role = Literal["system", "developer", "user", "assistant", "tool"]
# How many tiles an image gets: the model's usual, one, or no more than its own size needs.
Detail = Literal["auto", "high", "low", "original"]


class ImageInput(msgspec.Struct, frozen=True):
    """An image in a request, as it travels to a worker."""

    data: bytes  # An image file; or, where there is a size, 8-bit RGB pixels.
    size: tuple[int, int] | None
    detail: Detail
    name: str  # For errors.


class ToolCall(msgspec.Struct, frozen=True):
    """A model's request to run a tool."""

    id: str
    name: str
    arguments: str  # JSON text.


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    """One turn of a conversation."""

    role: Role
    content: str | list[str | ImageInput] = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    @property
    def parts(self) -> list[str | ImageInput]:
        return [self.content] if isinstance(self.content, str) else self.content


class Tool(msgspec.Struct, frozen=True, omit_defaults=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # A JSON schema.
    strict: bool = False


class ToolChoice(msgspec.Struct, frozen=True):
    """Whether the model may or must call a tool, and whether it may call several."""

    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # With `required`: this tool, once.
    parallel: bool = True
