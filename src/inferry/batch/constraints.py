"""Checks replies against their constraints, because a server may ignore one without a word."""

import json
import re
from collections.abc import Callable

from inferry.batch.records import Item
from inferry.core.errors import InvalidRequestError

Check = Callable[[str], str | None]  # Gives what is wrong with a reply, or None.


def check_for(item: Item) -> Check:
    if item.regex is not None and item.json_schema is not None:
        raise InvalidRequestError("an item cannot have both regex and json_schema", param="regex")
    if item.json_schema is not None:
        return _schema_check(item)
    if item.regex is None:
        return lambda text: None
    try:
        pattern = re.compile(item.regex)
    except (re.error, TypeError) as error:
        raise InvalidRequestError(f"regex is not valid: {error}", param="regex") from None
    return lambda text: None if pattern.fullmatch(text) else f"it does not match {item.regex}"


def _schema_check(item: Item) -> Check:
    import jsonschema  # Slow to import.
    import referencing
    from referencing.exceptions import Unresolvable

    try:
        schema = json.loads(json.dumps(item.json_schema))
        validator_class = jsonschema.validators.validator_for(schema)
        validator_class.check_schema(schema)
    except (jsonschema.SchemaError, TypeError, ValueError) as error:
        cause = getattr(error, "message", error)
        raise InvalidRequestError(
            f"json_schema is not valid: {cause}", param="json_schema"
        ) from None
    # With an empty registry, a `$ref` to a URL fetches nothing.
    validator = validator_class(schema, registry=referencing.Registry())

    def check(text: str) -> str | None:
        try:
            validator.validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            return f"it is not JSON ({error})"
        except (jsonschema.ValidationError, Unresolvable) as error:
            return f"it does not fit the schema: {str(error).splitlines()[0][:300]}"
        return None

    return check
