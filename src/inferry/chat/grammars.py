"""A request's constraint, written as a Lark grammar."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from inferry.chat import lark
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.core.requests import Constraint

# The head of a Lark rule, or the start of an object in a JSON schema.
_RULE_OR_SUBSCHEMA = re.compile(r'(?m)^\s*[?!]?[\w.-]+(?:\[.*?\])?\s*:|{\s*\\?["}]')
# Lark's `?start:` and `!start:` only shape its parse tree, and the converter does not know them.
_MODIFIED_START = re.compile(r"(?m)^(\s*)[?!](start\s*:)")


def check_size(grammar: str, param: str, limits: Limits) -> None:
    """The compiler recurses over rules and subschemas, and its time can grow as their square."""
    count = len(_RULE_OR_SUBSCHEMA.findall(grammar))
    limits.enforce("grammar_rules", count, param, "rules and subschemas")


def for_constraint(constraint: Constraint) -> str:
    match constraint.kind:
        case "json_schema":
            return "start: " + lark.json_value(json.loads(constraint.source))
        case "regex":
            return f"start: /{regex_to_lark(constraint.source, 'd')}/"
        case "choice":
            choices = [lark.literal(choice) for choice in json.loads(constraint.source)]
            return "start: CHOICE\nCHOICE: " + " | ".join(choices)
    try:
        return any_to_lark(_MODIFIED_START.sub(r"\1\2", constraint.source))
    except Exception as error:  # The converter raises nothing more specific.
        raise InvalidRequestError(
            f"{constraint.param} is neither a Lark grammar with a `start:` rule nor GBNF: {error}",
            param=constraint.param,
        ) from None
