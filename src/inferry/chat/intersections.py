"""An `allOf` of objects as one object. It is how generators write inheritance."""

from typing import Any

from inferry.chat.schemas import Schema, name_in

OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
MOST_BRANCHES = 32  # With those behind references, which may go round in a circle.


def merged_object(schema: dict[str, Any], definitions: dict[str, Schema]) -> dict[str, Any] | None:
    """The same simplified schema without `allOf`; None unless its branches are plain objects."""
    branches = _branches(schema, definitions)
    if branches is None:
        return None
    keys = dict.fromkeys(key for each in branches for key in each.get("properties", {}))
    required = dict.fromkeys(key for each in branches for key in each.get("required", []))
    merged = {
        "properties": {key: _all_of([_member(each, key) for each in branches]) for key in keys},
        "required": list(required),
        "additionalProperties": _all_of([_member(each, None) for each in branches]),
    }
    if any("type" in each for each in branches):
        return merged | {"type": "object"}
    return merged


def _branches(schema: Schema, definitions: dict[str, Schema]) -> list[dict[str, Any]] | None:
    """All the schemas that a value must fit, in the order of their keys."""
    found: list[dict[str, Any]] = []
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict) or len(found) == MOST_BRANCHES:
            return None
        is_plain = part.keys() <= OBJECT_KEYWORDS | {"type", "allOf", "$ref"}
        if not is_plain or part.get("type", "object") != "object":
            return None
        found.append(part)
        waiting += reversed(part.get("allOf", []))
        if "$ref" in part:
            waiting.append(definitions[name_in(part["$ref"])])
    return found


def _member(branch: dict[str, Any], key: str | None) -> Schema:
    """With no key, the schema of any member that the branch does not list."""
    member: Schema = branch.get("properties", {}).get(key, branch.get("additionalProperties", {}))
    return member


def _all_of(schemas: list[Schema]) -> Schema:
    if False in schemas:
        return False
    constraining = [each for each in schemas if each]
    if len(constraining) > 1:
        return {"allOf": constraining}
    return constraining[0] if constraining else {}
