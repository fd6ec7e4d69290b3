"""Constraints and tool choices, written as llguidance's Lark grammars."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from inferry.chat.tool_formats import ToolFormat
from inferry.core.chat import Tool, ToolChoice
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.core.requests import Constraint

# With no free white space, a small model cannot pad an object for ever.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: dict[str, Any], *, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": JSON_LAYOUT | {"lenient": lenient}})


def check_size(grammar: str, param: str, limits: Limits) -> None:
    """The compiler recurses over rules and subschemas, and its time can grow as their square."""
    rules = len(re.findall(r'(?m)^\s*[?!]?[\w.-]+(?:\[.*?\])?\s*:|{\s*\\?["}]', grammar))
    limits.enforce("grammar_rules", rules, param, "rules and subschemas")


def for_constraint(constraint: Constraint) -> str:
    match constraint.kind:
        case "json_schema":
            return "start: " + _json(json.loads(constraint.source))
        case "regex":
            return f"start: /{regex_to_lark(constraint.source, 'd')}/"
        case "choice":
            return "start: CHOICE\nCHOICE: " + " | ".join(
                map(_literal, json.loads(constraint.source))
            )
    try:
        return any_to_lark(re.sub(r"(?m)^(\s*)[?!](start\s*:)", r"\1\2", constraint.source))
    except Exception as error:  # The converter raises nothing more specific.
        raise InvalidRequestError(
            f"{constraint.param} is neither a Lark grammar with a `start:` rule nor GBNF: {error}",
            param=constraint.param,
        ) from None


def for_tools(
    tools: list[Tool],
    choice: ToolChoice,
    spelling: ToolFormat,
    special: Callable[[str], int | None],
    reply: str | None,
) -> str:
    """Calls; or, where the choice is `auto`, the `reply` grammar or else free text.

    `special` gives the id of a marker that only its own token can spell.
    """

    def marker(text: str) -> str:
        token = special(text) if text else None
        return _literal(text) if token is None else f"<[{token}]>"

    called = [tool for tool in tools if choice.name in (None, tool.name)]
    several = choice.parallel and choice.name is None
    opening = '""' if spelling.bare else marker(spelling.opening)
    calls = "call"
    if several and spelling.separator:
        calls += f" ({_literal(spelling.separator)} call)*"
    rest = f"{_literal(spelling.prefix)} {calls} {_literal(spelling.suffix)} "
    rest += marker(spelling.closing)
    more = f'("\\n" {opening} group)*' if several and spelling.separator is None else ""

    starts = [f"{opening} calls"]
    rules = [f"calls: group {more}", f"group: {rest}", "TEXT: /(?s:.*)/"]
    if choice.mode == "auto" and reply:
        starts.append("@reply")
    elif choice.mode == "auto" and spelling.bare:
        starts += [r"/\s*[^{\s](?s:.*)/", f"{marker(spelling.opening)} calls"]
    elif choice.mode == "auto" and special(spelling.opening) is not None:
        starts = [f"TEXT ({opening} calls)?"]
    elif choice.mode == "auto":
        starts = ["TEXT", "before calls"]
        rules.append(f"before[lazy]: TEXT {opening}")

    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(called))))
    for index, tool in enumerate(called):
        head = f'{{"name": {_literal(tool.name)}, "{spelling.arguments_key}": '
        schema = {"type": "object"} | (tool.parameters or NO_ARGUMENTS)
        rules.append(
            f'call_{index}: {_literal(head)} {_json(schema, lenient=not tool.strict)} "}}"'
        )
    grammars = [{"lark_grammar": "\n".join(["start: " + " | ".join(starts), *rules])}]
    if reply:
        grammars.append({"name": "reply", "lark_grammar": reply})
    return json.dumps({"grammars": grammars})
