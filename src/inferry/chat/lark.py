"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable
from typing import Any

from inferry.core.chat import Tool

# With no free white space, a small model cannot pad an object for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
ANY_TEXT = "/(?s:.*)/"
ANSWER = "@answer"  # Stands for the `answer` of `combine`.

# Gives the id of a marker that only its own token can spell, and None for any other text.
SpecialTokens = Callable[[str], int | None]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def marker(text: str, special: SpecialTokens) -> str:
    """A marker, as its special token where the vocabulary has one, and otherwise as text."""
    token = special(text)
    return literal(text) if token is None else f"<[{token}]>"


def json_value(schema: dict[str, Any], *, lenient: bool = False) -> str:
    """JSON that fits the schema. `lenient` skips the keywords that cannot be enforced."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_LAYOUT | {"lenient": lenient}})


def json_arguments(tool: Tool) -> str:
    """The tool's arguments, as one JSON object."""
    schema = {"type": "object"} | (tool.parameters or NO_ARGUMENTS)
    return json_value(schema, lenient=not tool.strict)


def combine(rules: list[str], answer: str | None) -> str:
    """One grammar from these rules, which may refer to the grammar `answer` as `ANSWER`."""
    grammars = [{"lark_grammar": "\n".join(rules)}]
    if answer:
        grammars.append({"name": ANSWER.removeprefix("@"), "lark_grammar": answer})
    return json.dumps({"grammars": grammars})
