"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable
from typing import Any

from inferry.chat import json_grammar, schemas
from inferry.chat.json_grammar import literal as literal
from inferry.chat.members import Member as Member
from inferry.chat.members import members as members
from inferry.core.chat import Tool

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
ANY_TEXT = "/(?s:.*)/"
ANSWER = "@answer"  # Stands for the `answer` of `combine`.

# Gives the id of a marker that only its own token can spell, and None for any other text.
SpecialTokens = Callable[[str], int | None]


def marker(text: str, special: SpecialTokens) -> str:
    """A marker, as its special token where the vocabulary has one, and otherwise as text."""
    token = special(text)
    return literal(text) if token is None else f"<[{token}]>"


def json_value(schema: dict[str, Any], space: str = json_grammar.ONE_SPACE) -> str:
    """JSON that fits the schema.

    This and the next two skip what cannot be enforced. `GuideFactory` has refused or named that
    before a reply format sees the tools.
    """
    simplified = schemas.simplify(schema)
    return json_grammar.expression(simplified.schema, simplified.definitions, space)


def json_arguments(tool: Tool) -> str:
    """The tool's arguments, as one JSON object. Some families space it, and some do not."""
    schema = {"type": "object"} | (tool.parameters or NO_ARGUMENTS)
    return json_value(schema, json_grammar.OPTIONAL_SPACE)


def json_parameter(tool: Tool, name: str) -> str:
    """The value of one of the tool's parameters, as JSON."""
    root = tool.parameters or {}
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    schema = {"allOf": [root["properties"][name]]} | definitions
    return json_value(schema, json_grammar.OPTIONAL_SPACE)


def combine(rules: list[str], answer: str | None) -> str:
    """One grammar from these rules, which may refer to the grammar `answer` as `ANSWER`."""
    grammars = [{"lark_grammar": "\n".join(rules)}]
    if answer:
        grammars.append({"name": ANSWER.removeprefix("@"), "lark_grammar": answer})
    return json.dumps({"grammars": grammars})
