"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from inferry.core.chat import Tool

# With no free white space, a small model cannot pad an object for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
ANY_TEXT = "/(?s:.*)/"
MOST_UNORDERED = 64  # The bits in a rule's parameter.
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


def json_parameter(tool: Tool, name: str) -> str:
    """The value of one of the tool's parameters, as JSON."""
    root = tool.parameters or {}
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    schema = {"allOf": [root["properties"][name]]}
    return json_value(schema | definitions, lenient=not tool.strict)


class Member(NamedTuple):
    """One key of an object with its value, in whatever syntax."""

    expression: str
    required: bool


def members(name: str, listed: Sequence[Member], separator: str = "") -> list[str]:
    """Rules that define `name`: these members, with the expression `separator` between them.

    Each comes at most once. The required ones come in their order, and the others anywhere. Past
    MOST_UNORDERED members, those that remain come last, and in their order.
    """
    # A rule's parameter has a bit for each member that has been written.
    rules = [f"{name}: {name}_first::0x0"]
    first = []
    later = []
    last_required = None
    for bit, member in enumerate(listed[:MOST_UNORDERED]):
        rules.append(f"{name}_{bit}: {member.expression}")
        condition = f"bit_clear({bit})"
        if member.required:
            if last_required is not None:
                condition = f"and({condition}, bit_set({last_required}))"
            last_required = bit
        step = f"{name}_{bit} {name}_later::set_bit({bit}) %if {condition}"
        first.append(step)
        later.append(f"{separator} {step}")

    may_end = "true" if last_required is None else f"bit_set({last_required})"
    rest = []
    for member in listed[MOST_UNORDERED:]:
        step = f"{separator} {member.expression}"
        rest.append(step if member.required else f"({step})?")
    rules.append(f"{name}_rest: " + (" ".join(rest) or '""'))
    later.append(f"{name}_rest %if {may_end}")
    if not any(member.required for member in listed):
        first.append('""')
    if not listed:
        return [f'{name}: ""']
    rules.append(f"{name}_first::_: " + " | ".join(first))
    rules.append(f"{name}_later::_: " + " | ".join(later))
    return rules


def combine(rules: list[str], answer: str | None) -> str:
    """One grammar from these rules, which may refer to the grammar `answer` as `ANSWER`."""
    grammars = [{"lark_grammar": "\n".join(rules)}]
    if answer:
        grammars.append({"name": ANSWER.removeprefix("@"), "lark_grammar": answer})
    return json.dumps({"grammars": grammars})
