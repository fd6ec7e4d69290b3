"""The pieces of a request that several protocols spell alike."""

import base64
import json
from collections.abc import Mapping
from typing import Literal
from urllib.parse import unquote

import msgspec

from inferry.core import checks
from inferry.core.chat import Message, Tool
from inferry.core.errors import InvalidRequestError
from inferry.core.requests import ChatPrompt, Constraint
from inferry.core.sampling import Sampling
from inferry.protocols.fields import Json

ANY_OBJECT: Json = {"type": "object"}  # The schema of "JSON mode".


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class ToolBody(msgspec.Struct):
    function: Function
    type: Literal["function"] | None = None


def read_tools(bodies: list[ToolBody] | None) -> list[Tool]:
    functions = [body.function for body in bodies or []]
    if not all(function.name for function in functions):
        checks.refuse("tools", "functions that have names", "")
    return [
        Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions
    ]


def chat_prompt(messages: list[Message], tools: list[Tool], variables: Json) -> ChatPrompt:
    """The prompt of a protocol in which an assistant's last message is the start of its reply."""
    last = messages[-1] if messages else None
    if last is None or last.role != "assistant" or last.tool_calls:
        return ChatPrompt(messages, tools, variables)
    if not any(last.parts):
        return ChatPrompt(messages[:-1], tools, variables)
    return ChatPrompt(messages, tools, variables, continue_final_message=True)


def read_sampling(fields: object, names: Mapping[str, str], path: str = "") -> Sampling:
    """The sampling in a record. `names` maps its fields to our options, and `path` leads to it."""
    values = {}
    for field, option in names.items():
        value = getattr(fields, field)
        if value is not None:
            values[option] = Sampling.check(option, value, path + field)
    return Sampling(**values)


def schema_constraint(param: str, schema: Json) -> Constraint:
    return Constraint("json_schema", as_json(param, schema), param)


def thinking_variables(effort: str | None) -> Json:
    """The chat template's variables for a level of effort, of which "none" turns thinking off."""
    if effort is None:
        return {}
    if effort == "none":
        return {"enable_thinking": False}
    return {"enable_thinking": True, "reasoning_effort": effort}


def as_json(param: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{param} is not JSON: {error}", param=param) from None


def read_data_uri(param: str, uri: str) -> bytes:
    """The bytes of a data URI. Its stated type is ignored, since the bytes say what they are."""
    head, comma, payload = uri.strip().partition(",")
    if not (comma and head.lower().startswith("data:") and head.lower().strip().endswith("base64")):
        raise InvalidRequestError(
            f"{param} must be a base64 data URI. No path is read, and a URL is fetched only for "
            "a message's image, by a server that has its host in --allow-image-host",
            param=param,
        )
    return _decode_base64(param, payload)


def read_base64(param: str, text: str) -> bytes:
    """The bytes of bare base64. A data URI will do too, since clients mix the two up."""
    if text.lstrip()[:5].lower() == "data:":
        return read_data_uri(param, text)
    return _decode_base64(param, text)


def _decode_base64(param: str, payload: str) -> bytes:
    # Clients escape it, wrap its lines, leave its padding out, or use the alphabet for URLs.
    if "%" in payload:
        payload = unquote(payload)
    letters = "".join(payload.split()).rstrip("=")
    padding = "=" * (-len(letters) % 4)
    try:
        return base64.b64decode(letters + padding, "-_", validate=True)
    except ValueError as error:
        raise InvalidRequestError(f"{param} is not valid base64: {error}", param=param) from None
