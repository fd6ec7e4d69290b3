"""The JSON schemas of pydantic classes."""

from typing import Any


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbids extra keys in each class of a pydantic schema, unless the class allows them.

    Pydantic would drop such keys, and a model that may write them can do so without end.
    """

    def close(part: dict[str, Any]) -> dict[str, Any]:
        if "properties" in part and "additionalProperties" not in part:
            return part | {"additionalProperties": False}
        return part

    # Pydantic puts every class either at the root or among the definitions.
    if "$defs" in schema:
        schema = schema | {"$defs": {name: close(part) for name, part in schema["$defs"].items()}}
    return close(schema)
