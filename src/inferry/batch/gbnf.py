"""A regular expression as a GBNF grammar, which is the only form that llama.cpp takes."""

import re
from typing import Any

_CLASSES = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r" \t\n\r"}


class _Inexpressible(Exception):
    pass


def from_regex(pattern: str) -> str | None:
    """None where GBNF lacks a feature. The client checks every reply against the pattern anyway."""
    parsed = re._parser.parse(pattern)  # type: ignore[attr-defined]
    try:
        return (
            None
            if parsed.state.flags & (re.IGNORECASE | re.DOTALL)
            else f"root ::= {_sequence(parsed)}"
        )
    except _Inexpressible:
        return None


def _sequence(items: Any) -> str:
    return " ".join(_item(kind.name, value) for kind, value in items) or '""'


def _item(kind: str, value: Any) -> str:
    match kind:
        case "LITERAL":
            return f"[{_letter(value)}]"
        case "NOT_LITERAL":
            return f"[^{_letter(value)}]"
        case "ANY":
            return r"[^\n]"
        case "AT" if "BOUNDARY" not in value.name:
            return '""'
        case "IN" if len(value) == 1 and "NOT_" in str(value[0][1]):
            return f"[^{_CLASSES[str(value[0][1]).rpartition('_')[2]]}]"
        case "IN":
            return f"[{''.join(_member(each.name, part) for each, part in value)}]"
        case "BRANCH":
            return f"({' | '.join(map(_sequence, value[1]))})"
        case "SUBPATTERN" if not value[1]:  # It sets no flags.
            return f"({_sequence(value[-1])})"
        case "MAX_REPEAT" | "MIN_REPEAT":
            least, most, items = value
            return f"({_sequence(items)}){{{least},{'' if str(most) == 'MAXREPEAT' else most}}}"
    raise _Inexpressible


def _member(kind: str, value: Any) -> str:
    match kind:
        case "NEGATE":
            return "^"
        case "LITERAL":
            return _letter(value)
        case "RANGE":
            return "-".join(map(_letter, value))
        case "CATEGORY" if "NOT_" not in value.name:
            return _CLASSES[value.name.rpartition("_")[2]]
    raise _Inexpressible


def _letter(code: int) -> str:
    return chr(code) if code >= 128 or chr(code).isalnum() else f"\\x{code:02x}"
