"""A request's items in the full form in which they are stored and listed, each with an id."""

import base64
import re
import secrets
from collections.abc import Mapping

from inferry.core import checks
from inferry.core.chat import ImageInput
from inferry.protocols.fields import Json
from inferry.protocols.openai.responses.body import InputItem, InputPart
from inferry.protocols.openai.responses.tools import describe_tools
from inferry.protocols.reply_store import key_of

ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "additional_tools": "at",
}
USUAL_PAGE = 20
LARGEST_PAGE = 100


def new_item_id(kind: str, response_id: str) -> str:
    """An id that holds its response's key, so that a reference to it needs no index."""
    return f"{ID_PREFIXES[kind]}_{key_of(response_id)}{secrets.token_hex(6)}"


def describe_items(items: list[InputItem], response_id: str) -> list[Json]:
    """Items that have been read without an error. A hosted tool's are left out."""
    described: dict[str, Json] = {}
    for item in items:
        if item.kind not in ID_PREFIXES:
            continue
        item_id = item.id
        if not item_id or item_id in described:
            item_id = new_item_id(item.kind, response_id)
        fields = {"id": item_id, "type": item.kind} | _fields(item)
        described[item_id] = {name: value for name, value in fields.items() if value is not None}
    return list(described.values())


def page_of(items: list[Json], query: Mapping[str, str]) -> Json:
    """The page that the query's `order`, `after` and `limit` ask for."""
    if checks.one_of("order", query.get("order", "desc"), ("asc", "desc")) == "desc":
        items = items[::-1]
    if after := query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            checks.refuse("after", "the id of one of the items", after)
        items = items[ids.index(after) + 1 :]
    text = query.get("limit", str(USUAL_PAGE))
    is_number = re.fullmatch("[0-9]{1,9}", text)
    page = items[: checks.integer("limit", int(text) if is_number else text, 1, LARGEST_PAGE)]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else "",
        "last_id": page[-1]["id"] if page else "",
        "has_more": len(items) > len(page),
    }


def _fields(item: InputItem) -> Json:
    done = {"status": "completed"}
    call = done | {"call_id": item.call_id, "name": item.name, "namespace": item.namespace}
    match item.kind:
        case "message":
            text_type = "output_text" if item.role == "assistant" else "input_text"
            content = _parts(item.content, text_type)
            return done | {"role": item.role, "name": item.name, "content": content}
        case "reasoning":
            return {
                "summary": _parts(item.summary, "summary_text"),
                "content": _parts(item.content or [], "reasoning_text"),
                "encrypted_content": item.encrypted_content,
            }
        case "function_call":
            return call | {"arguments": item.arguments or ""}
        case "custom_tool_call":
            return call | {"input": item.input or ""}
        case "additional_tools":
            return {"role": "developer", "tools": describe_tools(item.tools)}
    is_text = isinstance(item.output, str)
    return call | {"output": item.output if is_text else _parts(item.output, "input_text")}


def _parts(content: str | list[InputPart] | None, text_type: str) -> list[Json]:
    if isinstance(content, str):
        content = [InputPart(text_type, content)]
    return [_part(part, text_type) for part in content or []]


def _part(part: InputPart, text_type: str) -> Json:
    if link := part.link:
        url = link.url
        if isinstance(part.image, ImageInput):  # It was fetched, and its link may not last.
            encoded = base64.b64encode(part.image.data).decode()
            url = f"data:application/octet-stream;base64,{encoded}"
        return {"type": "input_image", "image_url": url, "detail": link.detail or "auto"}
    if part.type == "refusal":
        return {"type": "refusal", "refusal": part.refusal}
    described: Json = {"type": text_type, "text": part.text or ""}
    return described | {"annotations": []} if text_type == "output_text" else described
