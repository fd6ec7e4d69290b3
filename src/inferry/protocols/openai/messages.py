"""Messages, tools and constraints as callers write them, in HTTP bodies and in Python alike."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from inferry.core import checks
from inferry.core.chat import Detail, ImageInput, Message, Role, ToolCall, ToolChoice
from inferry.core.class_schemas import closed
from inferry.core.errors import InvalidRequestError
from inferry.core.requests import Constraint
from inferry.protocols.errors import unsupported, unsupported_type
from inferry.protocols.fields import ImageLink, Json
from inferry.protocols.translation import Function, as_json, read_data_uri


class ImageUrl(msgspec.Struct):
    url: str
    detail: Detail | None = None


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None
    image: Any = None  # Only our own code can put an `ImageInput` here.

    @property
    def link(self) -> ImageUrl | None:
        if self.type != "image_url":
            return None
        return ImageUrl(self.image_url) if isinstance(self.image_url, str) else self.image_url

    def fill(self, image: ImageInput) -> None:
        self.image = image


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class CallBody(msgspec.Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class MessageBody(msgspec.Struct):
    role: Role
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[CallBody] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    function_call: Any = None


class NamedTool(msgspec.Struct, tag="function"):
    function: Function


ToolChoiceBody = Literal["none", "auto", "required"] | NamedTool


def image_links(param: str, parts: Iterable[tuple[str, Part]]) -> list[ImageLink]:
    """The parts that give an image by an HTTP URL. Each part comes with its place in `param`."""
    links = []
    for place, part in parts:
        link = part.link
        if link and link.url[:4].lower() == "http":
            links.append(ImageLink(link.url, link.detail or "auto", param, place, part.fill))
    return links


def placed_parts(bodies: list[MessageBody]) -> Iterator[tuple[str, Part]]:
    """Every part of these messages, with its place in the body."""
    for message_index, body in enumerate(bodies):
        if isinstance(body.content, list):
            for part_index, part in enumerate(body.content):
                yield f"messages[{message_index}].content[{part_index}]", part


def read_messages(bodies: list[MessageBody]) -> list[Message]:
    return [_read_message(body, f"messages[{index}]") for index, body in enumerate(bodies)]


def _read_message(body: MessageBody, place: str) -> Message:
    for name in ("audio", "function_call"):
        if getattr(body, name) is not None:
            raise unsupported(f"{place}.{name}")
    content: str | list[str | ImageInput] | None = None
    if isinstance(body.content, list):
        content = [read_part(part, f"{place}.content[{n}]") for n, part in enumerate(body.content)]
    else:
        content = body.content
    if content is None and body.role != "assistant":
        checks.refuse(f"{place}.content", "text", None)
    calls = [
        ToolCall(call.id or f"call_{index}", call.function.name, _arguments(call.function, place))
        for index, call in enumerate(body.tool_calls or [])
    ]
    reasoning = body.reasoning_content or body.reasoning
    text = content or body.refusal or ""
    return Message(body.role, text, body.name, reasoning, calls, body.tool_call_id)


def read_part(part: Part, place: str) -> str | ImageInput:
    if isinstance(part.image, ImageInput):
        return part.image
    if part.type == "image_url":
        link = part.link or checks.refuse(f"{place}.image_url", "an object with a url", None)
        return ImageInput(
            read_data_uri(f"{place}.image_url", link.url), None, link.detail or "auto", place
        )
    if part.type not in ("text", "refusal"):
        raise unsupported_type(place, part.type)
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        checks.refuse(f"{place}.{part.type}", "text", None)
    return text


def _arguments(function: CalledFunction, place: str) -> str:
    given = function.arguments or ""
    return given if isinstance(given, str) else as_json(f"{place}.tool_calls", given)


def read_tool_choice(body: ToolChoiceBody | None, parallel: bool | None) -> ToolChoice:
    if isinstance(body, NamedTool):
        return ToolChoice("required", body.function.name, parallel=False)
    return ToolChoice(body or "auto", parallel=parallel is not False)


ConstraintKind = Literal["json_schema", "regex", "choice", "grammar"]
ConstraintFields = dict[str, tuple[ConstraintKind, object]]


def read_constraint(given: ConstraintFields) -> Constraint | None:
    """The one constraint among the fields that can give one, each with its kind and value."""
    present = {param: entry for param, entry in given.items() if entry[1] is not None}
    if len(present) > 1:
        names = " and ".join(present)
        raise InvalidRequestError(f"{names} cannot be used together", param=next(iter(present)))
    if not present:
        return None
    param, (kind, value) = present.popitem()
    if kind == "json_schema":
        return Constraint(kind, as_json(param, _schema(param, value)), param)
    if kind == "choice":
        choices = checks.record(param, value, list[str])
        if not choices:
            checks.refuse(param, "a list of at least one string", choices)
        return Constraint(kind, as_json(param, choices), param)
    return Constraint(kind, checks.record(param, value, str), param)


def _schema(param: str, value: object) -> Json:
    """A schema is a mapping, its JSON text, or in Python a pydantic model."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{param} is not JSON: {error}", param=param) from None
    elif hasattr(value, "model_json_schema"):
        value = closed(value.model_json_schema())
    return checks.record(param, value, Json)
