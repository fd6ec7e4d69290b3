"""From a list of input items to the messages of a chat."""

from collections.abc import Iterator

from msgspec.structs import replace

from inferry.core import checks
from inferry.core.chat import ImageInput, Message, ToolCall
from inferry.core.errors import InvalidRequestError
from inferry.protocols.errors import unsupported, unsupported_type
from inferry.protocols.openai.messages import Part, read_part
from inferry.protocols.openai.responses.body import InputItem, InputPart, PlacedItem
from inferry.protocols.openai.responses.reasoning import decode_reasoning
from inferry.protocols.openai.responses.tools import CUSTOM_ARGUMENT, shown_name
from inferry.protocols.translation import as_json

CHAT_TYPES = {
    "input_text": "text",
    "output_text": "text",
    "text": "text",
    "refusal": "refusal",
    "input_image": "image_url",
}
# What a chat's message holds, and the type of the item that holds it here.
OWN_ITEMS = {"tool_calls": "function_call", "reasoning_content": "reasoning"}
SILENT_TYPES = ("additional_tools", "web_search_call")  # These make no message.


def read_items(items: list[PlacedItem]) -> list[Message]:
    turns: list[list[Message]] = []
    for place, item in items:
        if item.kind in SILENT_TYPES:
            continue
        message = _read_item(item, place)
        if turns and _continues(turns[-1], message):
            turns[-1].append(message)
        else:
            turns.append([message])
    return list(map(_joined, turns))


def ignored_places(items: list[PlacedItem]) -> Iterator[str]:
    """What another provider left in a conversation, and only that provider could use."""
    for place, item in items:
        if item.kind == "web_search_call":
            yield place
        elif item.encrypted_content and decode_reasoning(item.encrypted_content) is None:
            yield f"{place}.encrypted_content"


def _continues(turn: list[Message], message: Message) -> bool:
    """Whether an item joins the turn. An assistant's is its reasoning, then its text and calls."""
    last = turn[-1]
    if last.role != "assistant" or message.role != "assistant":
        return False
    if message.reasoning is not None:  # It begins a new turn.
        return False
    return bool(message.tool_calls or last.tool_calls) or last.reasoning is not None


def _joined(turn: list[Message]) -> Message:
    said = [each for each in turn if each.content]
    parts = [part for each in said for part in each.parts]
    return replace(
        turn[0],
        content=said[0].content if len(said) == 1 else parts or "",
        reasoning=turn[0].reasoning or None,
        tool_calls=[call for each in turn for call in each.tool_calls],
    )


def _read_item(item: InputItem, place: str) -> Message:
    def required(name: str) -> str:
        value: str | None = getattr(item, name)
        return value or checks.refuse(f"{place}.{name}", "text", value)

    for name, kind in OWN_ITEMS.items():
        if getattr(item, name):
            raise InvalidRequestError(
                f"{place}.{name} belongs to a chat's message; send {kind} items instead",
                param=f"{place}.{name}",
            )
    match item.kind:
        case "message":
            role = item.role or checks.refuse(f"{place}.role", "the speaker's role", None)
            return Message(role, _content(item.content, f"{place}.content"), item.name)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments or ""
            if item.kind == "custom_tool_call":
                arguments = as_json(place, {CUSTOM_ARGUMENT: item.input or ""})
            name = shown_name(item.namespace, required("name"))
            return Message("assistant", tool_calls=[ToolCall(required("call_id"), name, arguments)])
        case "function_call_output" | "custom_tool_call_output":
            output = _content(item.output, f"{place}.output")
            if item.name:  # That is enough to tell whose result it is.
                name = shown_name(item.namespace, item.name)
                return Message("tool", output, name, tool_call_id=item.call_id)
            return Message("tool", output, tool_call_id=required("call_id"))
        case "reasoning":
            return Message("assistant", reasoning=_reasoning(item, place))
        case other:
            raise unsupported_type(place, other)


def _content(given: str | list[InputPart] | None, place: str) -> str | list[str | ImageInput]:
    if given is None:
        checks.refuse(place, "text or a list of parts", None)
    if isinstance(given, str):
        return given
    return [_read_part(part, f"{place}[{n}]") for n, part in enumerate(given)]


def _read_part(part: InputPart, place: str) -> str | ImageInput:
    if part.type not in CHAT_TYPES:
        raise unsupported_type(place, part.type)
    if part.file_id is not None:
        raise unsupported(f"{place}.file_id")
    if part.type == "input_image" and not part.link:
        checks.refuse(f"{place}.image_url", "a URL", None)
    as_chat = Part(CHAT_TYPES[part.type], part.text, part.refusal, part.link, part.image)
    return read_part(as_chat, place)


def _reasoning(item: InputItem, place: str) -> str:
    """A reasoning item's own words, or failing those their summary."""
    if not item.content and (decoded := decode_reasoning(item.encrypted_content or "")):
        return decoded
    name = "content" if item.content else "summary"
    parts = item.content or item.summary
    if isinstance(parts, str):
        return parts
    for n, part in enumerate(parts):
        if part.type not in ("reasoning_text", "summary_text"):
            raise unsupported_type(f"{place}.{name}[{n}]", part.type)
    return "\n\n".join(part.text or "" for part in parts)
