"""Writes a regular expression as a GBNF grammar, which is the only form that llama.cpp takes.

It walks the tree that Python's own parser makes of the pattern. Each node is a kind and a value.
"""

import re
from typing import Any

_CLASSES = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r" \t\n\r"}


class _Inexpressible(Exception):
    """The pattern uses a feature that GBNF lacks."""


def from_regex(pattern: str) -> str | None:
    """None where GBNF lacks a feature. The client checks every reply against the pattern anyway."""
    parsed = re._parser.parse(pattern)  # type: ignore[attr-defined]  # noqa: SLF001
    if parsed.state.flags & (re.IGNORECASE | re.DOTALL):
        return None
    try:
        return f"root ::= {_sequence(parsed)}"
    except _Inexpressible:
        return None


def _sequence(nodes: Any) -> str:
    return " ".join(_node(kind.name, value) for kind, value in nodes) or '""'


def _node(kind: str, value: Any) -> str:
    match kind:
        case "LITERAL":
            return f"[{_character(value)}]"
        case "NOT_LITERAL":
            return f"[^{_character(value)}]"
        case "ANY":
            return r"[^\n]"
        case "AT" if "BOUNDARY" not in value.name:  # ^ and $: a grammar is anchored already.
            return '""'
        case "IN":
            return _character_set(value)
        case "BRANCH":
            _, alternatives = value
            return f"({' | '.join(map(_sequence, alternatives))})"
        case "SUBPATTERN":
            _, added_flags, _, nodes = value
            if not added_flags:
                return f"({_sequence(nodes)})"
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, nodes = value
            upper_bound = "" if str(most) == "MAXREPEAT" else most
            return f"({_sequence(nodes)}){{{least},{upper_bound}}}"
    raise _Inexpressible


def _character_set(members: Any) -> str:
    _, first = members[0]
    if len(members) == 1 and "NOT_" in str(first):  # \D, \W or \S, on its own.
        return f"[^{_class_of(first)}]"
    return f"[{''.join(_member(kind.name, value) for kind, value in members)}]"


def _member(kind: str, value: Any) -> str:
    match kind:
        case "NEGATE":
            return "^"
        case "LITERAL":
            return _character(value)
        case "RANGE":
            return "-".join(map(_character, value))
        case "CATEGORY" if "NOT_" not in value.name:
            return _class_of(value)
    raise _Inexpressible


def _class_of(category: Any) -> str:
    """A category has a name such as CATEGORY_DIGIT or CATEGORY_NOT_DIGIT."""
    return _CLASSES[category.name.rpartition("_")[2]]


def _character(code: int) -> str:
    return chr(code) if code >= 128 or chr(code).isalnum() else f"\\x{code:02x}"
