"""From Anthropic's turns and content blocks to the messages of a chat."""

import itertools
from typing import NamedTuple, TypeVar

from inferry.core import checks
from inferry.core.chat import ImageInput, Message, ToolCall
from inferry.core.errors import InvalidRequestError
from inferry.protocols.anthropic.bodies import BlockSource, ContentBlock, CountTokensBody
from inferry.protocols.anthropic.signatures import thinking_in
from inferry.protocols.errors import unsupported_type
from inferry.protocols.translation import as_json, read_base64, read_data_uri

T = TypeVar("T")
Part = str | ImageInput

# Claude Code begins its system prompt with this line. It has a stamp that changes from one request
# to the next, so no prefix would ever be found in the cache.
BILLING_HEADER = "x-anthropic-billing-header:"
FAILED_RESULT = "Error: "  # No chat template has a place for `is_error`.
UNREAD_DOCUMENT = "[A document is left out, since you cannot read it. Use a tool to get its text.]"


class _Placed(NamedTuple):
    """A block, with its path in the body."""

    block: ContentBlock
    place: str

    def require(self, field: str, value: T | None, expected: str) -> T:
        if value is None:
            checks.refuse(f"{self.place}.{field}", expected, None)
        return value


def read_conversation(body: CountTokensBody, ignored: list[str]) -> list[Message]:
    """The messages, in the order given. The types of blocks that are left out go into `ignored`."""
    messages = _system_turn(_placed(body.system, "system"))
    # As at Anthropic, neighbours of one role are one turn.
    for role, group in itertools.groupby(enumerate(body.messages), lambda entry: entry[1].role):
        blocks: list[_Placed] = []
        for index, message in group:
            blocks += _placed(message.content, f"messages[{index}].content")
        if any(isinstance(each.block.citations, dict) for each in blocks):
            ignored.append("messages.content.citations")
        if role == "system":
            messages += _system_turn(blocks)
        elif role == "user":
            messages += _user_turn(blocks, ignored)
        else:
            messages.append(_assistant_turn(blocks, ignored))
    return messages


def _placed(content: object, place: str) -> list[_Placed]:
    if isinstance(content, list):
        return [_Placed(block, f"{place}[{index}]") for index, block in enumerate(content)]
    if not isinstance(content, str):
        checks.refuse(place, "text or a list of blocks", content)
    return [_Placed(ContentBlock("text", content), place)]


def _system_turn(blocks: list[_Placed]) -> list[Message]:
    parts = []
    for part in _parts_of_all(blocks):
        if isinstance(part, str) and part.startswith(BILLING_HEADER):
            part = part.partition("\n")[2].lstrip()  # A gateway may have joined the blocks.
        if part:
            parts.append(part)
    return [Message("system", _content(parts))] if parts else []


def _user_turn(blocks: list[_Placed], ignored: list[str]) -> list[Message]:
    """A message for each tool's result, and then one for whatever else the user says."""
    messages = [_tool_result(each, ignored) for each in blocks if each.block.type == "tool_result"]
    parts = _parts_of_all([each for each in blocks if each.block.type != "tool_result"])
    if parts or not messages:
        messages.append(Message("user", _content(parts)))
    return messages


def _tool_result(placed: _Placed, ignored: list[str]) -> Message:
    block = placed.block
    call_id = placed.require("tool_use_id", block.tool_use_id, "the id of a tool_use block")
    parts: list[Part] = []
    for inner in _placed(block.content or "", f"{placed.place}.content"):
        if inner.block.type == "document" and _source(inner).type in ("base64", "url", "file"):
            # An agent sends this result again at every turn, so a refusal would end its session.
            parts.append(UNREAD_DOCUMENT)
            ignored.append("messages.content.document")
        else:
            parts += _parts(inner)
    if block.is_error:
        first_text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"{FAILED_RESULT}{first_text}")
    return Message("tool", _content(parts), tool_call_id=call_id)


def _assistant_turn(blocks: list[_Placed], ignored: list[str]) -> Message:
    parts: list[Part] = []
    thoughts = []
    calls = []
    for placed in blocks:
        block = placed.block
        if block.type == "thinking":
            thoughts.append(block.thinking or thinking_in(block.signature or ""))
        elif block.type == "tool_use":
            calls.append(_tool_call(placed))
        elif _is_anthropics_own(block.type):
            ignored.append(f"messages.content.{block.type}")
        else:
            parts += _parts(placed)
    reasoning = "\n\n".join(filter(None, thoughts)) or None
    return Message("assistant", _content(parts), reasoning=reasoning, tool_calls=calls)


def _is_anthropics_own(kind: str) -> bool:
    """Whether only Anthropic could read it: encrypted thinking, or a hosted tool's work.

    A conversation that began there has these, and can still go on here.
    """
    return kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))


def _tool_call(placed: _Placed) -> ToolCall:
    block = placed.block
    return ToolCall(
        placed.require("id", block.id, "the call's id"),
        placed.require("name", block.name, "a tool's name"),
        as_json(f"{placed.place}.input", block.input or {}),
    )


def _content(parts: list[Part]) -> str | list[Part]:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return parts or ""


def _parts_of_all(blocks: list[_Placed]) -> list[Part]:
    return [part for placed in blocks for part in _parts(placed)]


def _parts(placed: _Placed) -> list[Part]:
    """What the model sees of a block that holds only text and images."""
    block = placed.block
    match block.type:
        case "text":
            text = placed.require("text", block.text, "text")
            return [text] if text else []
        case "image":
            return [_image(_source(placed), placed.place)]
        case "document":
            heading = filter(None, (block.title, block.context))
            return [*heading, *_document(_source(placed), f"{placed.place}.source")]
        case "search_result":
            address = block.source if isinstance(block.source, str) else None
            found = _parts_of_all(_placed(block.content, f"{placed.place}.content"))
            return [*filter(None, (block.title, address)), *found]
        case "tool_reference":  # What a search for tools found. The model sees them all anyway.
            return [placed.require("tool_name", block.tool_name, "a tool's name")]
        case other:
            raise unsupported_type(placed.place, other)


def _source(placed: _Placed) -> BlockSource:
    source = placed.block.source
    if not isinstance(source, BlockSource):
        checks.refuse(f"{placed.place}.source", "an object with a type", source)
    return source


def _image(source: BlockSource, place: str) -> ImageInput:
    if isinstance(source.image, ImageInput):
        return source.image
    if source.type == "base64":
        data = read_base64(f"{place}.source.data", source.data or "")
    elif source.type == "url":
        data = read_data_uri(f"{place}.source.url", source.url or "")
    else:
        raise unsupported_type(f"{place}.source", source.type)
    return ImageInput(data, None, "auto", place)


def _document(source: BlockSource, place: str) -> list[Part]:
    if source.type == "text":
        return _parts_of_all(_placed(source.data, f"{place}.data"))
    if source.type == "content":
        return _parts_of_all(_placed(source.content, f"{place}.content"))
    raise InvalidRequestError(
        f"{place} is a PDF or a stored file, which is not supported; send its text, which "
        "/v1/ocr can read from a PDF",
        param=place,
    )
