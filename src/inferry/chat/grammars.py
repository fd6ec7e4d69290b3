"""A request's constraint as a Lark grammar, and its tools with schemas that can be enforced."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from llguidance import regex_to_lark

from inferry.chat import gbnf, lark, schemas
from inferry.chat.schema_repair import repair
from inferry.chat.schemas import Gap
from inferry.core.chat import Tool
from inferry.core.errors import InvalidRequestError, LimitError
from inferry.core.limits import Limits
from inferry.core.requests import Constraint

# No pattern here lets the white space at a line's start span lines: each blank one would be tried.
# The head of a rule in Lark or GBNF, or the start of an object in a JSON schema.
_RULE_OR_SUBSCHEMA = re.compile(r'(?m)^[ \t]*[?!]?[\w.-]+(?:\[.*?\])?\s*:|{\s*\\?["}]')
_LARK_SIGN = re.compile(r"(?m)^[ \t]*(%llguidance\b|start\s*:)")
# Lark's `?start:` and `!start:` only shape its parse tree, and llguidance does not know them.
_MODIFIED_START = re.compile(r"(?m)^([ \t]*)[?!](start\s*:)")
_HEAD_OR_STRING = re.compile(
    r"(?m)^[ \t]*(?P<name>[\w.-]++)(?:\[[^]\n]*+\])?[ \t]*:|(?P<schema>%json|%regex)"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
)
STRINGS_PER_RULE = 16  # A grammar's rules may have this many times `grammar_rules` strings in all.
MOST_NAMED = 16  # Of the parts that are left unenforced, since a header must carry their names.
LONGEST_NAME = 200
SCHEMAS_IN_TOOLS = 3  # All tools together may be this many times as large as one schema.
DEEPEST_SCHEMA = 128  # In objects and lists. llguidance reads no deeper JSON.
MOST_KEYS = 64  # That are kept of a tool whose schema is too large to enforce.


class EnforceableTools(NamedTuple):
    """Tools whose schemas compile, and the names of what had to be left out of them."""

    tools: list[Tool]
    unenforced: list[str]


def for_constraint(constraint: Constraint, limits: Limits) -> str:
    source, param = constraint.source, constraint.param
    match constraint.kind:
        case "json_schema":
            simplified = _simplify(json.loads(source), param, limits)
            _check_size(simplified.size, param, limits)
            repair(simplified)
            if simplified.gaps:
                raise _refusal(param, simplified.gaps[0], param)
            return "start: " + lark.json_value(simplified.whole)
        case "regex":
            return f"start: /{regex_to_lark(source, 'd')}/"
        case "choice":
            choices = [lark.literal(choice) for choice in json.loads(source)]
            return "start: CHOICE\nCHOICE: " + " | ".join(choices)
    grammar = _MODIFIED_START.sub(r"\1\2", source)
    _check_size(len(_RULE_OR_SUBSCHEMA.findall(grammar)), param, limits)
    if not _LARK_SIGN.search(grammar):
        grammar = _from_gbnf(grammar, param)
    _check_strings(grammar, param, limits)
    return grammar


def _check_strings(grammar: str, param: str, limits: Limits) -> None:
    strings = _strings_in_rules(grammar)
    if strings > STRINGS_PER_RULE * limits.grammar_rules:
        raise LimitError(
            f"{param} has {strings:,} strings in its rules, and may have {STRINGS_PER_RULE} times "
            f"as many as rules: {limits.describe('grammar_rules')}. Put a long list of strings "
            "into a terminal, whose name is in capitals",
            param=param,
        )


def _strings_in_rules(grammar: str) -> int:
    """The compiler's time grows as their square. Those of terminals and of schemas cost little."""
    strings = set()
    is_in_rule = False
    for found in _HEAD_OR_STRING.finditer(grammar):
        if found["name"]:
            is_in_rule = not found["name"].isupper()
        elif found["schema"]:
            is_in_rule = False
        elif is_in_rule:
            strings.add(found[0])
    return len(strings)


def _from_gbnf(grammar: str, param: str) -> str:
    try:
        return gbnf.to_lark(grammar)
    except Exception as error:  # The converter raises nothing more specific.
        raise InvalidRequestError(
            f"{param} is neither a Lark grammar with a `start:` rule nor GBNF: {error}",
            param=param,
        ) from None


def enforceable_tools(tools: Sequence[Tool], limits: Limits) -> EnforceableTools:
    """Refuses a strict tool from which anything would be left out."""
    repaired = {}
    names = []
    room = SCHEMAS_IN_TOOLS * limits.grammar_rules
    for tool in sorted(tools, key=lambda tool: not tool.strict):
        if not tool.parameters:
            continue
        simplified = _simplify({"type": "object"} | tool.parameters, "tools", limits)
        size = simplified.size
        if size <= min(room, limits.grammar_rules):
            room -= size
            repair(simplified)
            schema, gaps = simplified.whole, simplified.gaps
        elif tool.strict:
            raise LimitError(
                f"the strict tool {tool.name} has {size:,} or more subschemas, and "
                f"{limits.describe('grammar_rules')} for each tool, and {SCHEMAS_IN_TOOLS} times "
                "that for all",
                param="tools",
            )
        else:
            schema, gaps = _keys_only(tool.parameters), [Gap((), "properties", "it is too large")]
        if gaps and tool.strict:
            raise _refusal(f"the strict tool {tool.name}", gaps[0], "tools")
        repaired[tool.name] = msgspec.structs.replace(tool, parameters=schema)
        names += [".".join(["tools", tool.name, *gap.path, gap.keyword]) for gap in gaps]
    unenforced = [
        quote(name[:LONGEST_NAME], safe="$")[:LONGEST_NAME] for name in names[:MOST_NAMED]
    ]
    if len(names) > MOST_NAMED:
        unenforced.append(f"tools.{len(names) - MOST_NAMED}_more")
    return EnforceableTools([repaired.get(tool.name, tool) for tool in tools], unenforced)


def _simplify(schema: dict[str, Any], param: str, limits: Limits) -> schemas.Simplified:
    if _depth(schema) > DEEPEST_SCHEMA:
        raise LimitError(f"{param} has a schema more than {DEEPEST_SCHEMA} deep", param=param)
    return schemas.simplify(schema, limits.grammar_rules)


def _depth(value: object) -> int:
    depth = 0
    level = [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [
            item for each in level for item in (each.values() if isinstance(each, dict) else each)
        ]
    return depth


def _keys_only(parameters: dict[str, Any]) -> dict[str, Any]:
    properties = parameters.get("properties")
    keys = list(properties)[:MOST_KEYS] if isinstance(properties, dict) else []
    return {"type": "object", "properties": {key: {} for key in keys}}


def _check_size(count: int, param: str, limits: Limits) -> None:
    """The compiler recurses over rules and subschemas, and its time can grow as their square."""
    limits.enforce("grammar_rules", count, param, "or more rules and subschemas")


def _refusal(subject: str, gap: Gap, param: str) -> InvalidRequestError:
    place = "/".join(["#", *gap.path])[:LONGEST_NAME]
    return InvalidRequestError(
        f"{subject} cannot be enforced, because of `{gap.keyword[:LONGEST_NAME]}` at {place}: "
        f"{gap.reason}",
        param=param,
    )
