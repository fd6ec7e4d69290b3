"""A JSON schema as a Lark grammar.

llguidance's own `%json` holds an object's keys to the schema's order, so a model that writes an
optional key late loses it. We therefore write the rules of objects, and of what holds them, and
leave the rest to `%json`.
"""

import json
from typing import Any

from inferry.chat import schemas
from inferry.chat.intersections import OBJECT_KEYWORDS, merged_object
from inferry.chat.members import Member, members
from inferry.chat.schemas import Schema

# What follows a comma or a colon, as a regular expression. With no other white space, a small
# model cannot pad an object for ever.
ONE_SPACE = " "
OPTIONAL_SPACE = " ?"
ANY_ESCAPE = {"json_allow_general_unicode_escapes": True}
# Under a pattern, llguidance knows `\u` only for control characters. A model that began `\u00e9`
# would be led on to `\u000e`, so there it must write the letter itself.
NO_UNICODE_ESCAPE = {"json_allowed_escapes": 'nrbtf\\"'}

MOST_COPIED_PARTS = 2048  # Past this, one `%json` is the whole grammar.
DEEPEST_MERGE = 4  # Of one `allOf` within another. A schema that holds itself has no end.
TYPES = ["object", "array", "string", "number", "boolean", "null"]
ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}
TUPLE_KEYWORDS = {"prefixItems", *ARRAY_KEYWORDS}

KEY_LETTER = r'[^"\\\x00-\x1F\x7F]|\\["\\bfnrt]'
# Of a character beyond ASCII: one unit that is no surrogate, or a pair of surrogates.
KEY_ESCAPE = (
    r"\\u(?i:00[89a-f][0-9a-f]|0[1-9a-f][0-9a-f]{2}|[1-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2})"
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def expression(schema: Schema, definitions: dict[str, Schema], space: str = ONE_SPACE) -> str:
    """One Lark expression for a schema from `schemas.simplify`, which may use these `$defs`."""
    writer = _RuleWriter(definitions, space)
    rules = [f"start: {writer.value(schema)}"]
    for name in schemas.definitions_for(schema, definitions):
        if name in writer.referred_to:
            rules.append(f"{writer.referred_to[name]}: {writer.value(definitions[name])}")
    if writer.copied_parts > MOST_COPIED_PARTS:
        return _json_directive(schema, _used(schema, definitions), space)
    return "%lark {\n" + "\n".join(rules + writer.rules) + "\n}"


class _RuleWriter:
    def __init__(self, definitions: dict[str, Schema], space: str) -> None:
        self._space = space
        self._comma = f"/,{space}/"
        self._colon = f"/:{space}/"
        self.rules: list[str] = []
        self.referred_to: dict[str, str] = {}  # The rule's name for each of these definitions.
        self.copied_parts = 0  # Of definitions, since each `%json` needs its own.
        self._definitions = definitions
        self._names: dict[str, str] = {}  # Of the rules, by their bodies.
        self._merge_depth = 0

    def value(self, schema: Schema) -> str:
        """The name of a rule for the schema."""
        if not isinstance(schema, dict):
            return self._whole(schema)
        keywords = set(schema)
        if keywords == {"$ref"}:
            name = schemas.name_in(schema["$ref"])
            return self.referred_to.setdefault(name, f"definition_{len(self.referred_to)}")
        if keywords == {"anyOf"} and any(each is not False for each in schema["anyOf"]):
            branches = [self.value(each) for each in schema["anyOf"] if each is not False]
            return self._rule(" | ".join(branches))
        if "allOf" in keywords:
            return self._intersection(schema)
        kind = schema.get("type", TYPES)
        types = [kind] if isinstance(kind, str) else kind
        keywords.discard("type")
        if keywords and keywords <= OBJECT_KEYWORDS and "object" in types:
            structured = "object"
            body = self._object(schema)
        elif keywords <= ARRAY_KEYWORDS and "array" in types and _has_plain_items(schema):
            structured = "array"
            body = self._array(schema)
        elif keywords <= TUPLE_KEYWORDS and "array" in types and _is_whole_tuple(schema):
            structured = "array"
            items = f" {self._comma} ".join(map(self.value, schema["prefixItems"]))
            body = f'"[" {items} "]"'
        else:
            return self._whole(schema)
        if other_types := [each for each in types if each != structured]:
            body += " | " + self._whole({"type": other_types})
        return self._rule(body)

    def _intersection(self, schema: dict[str, Any]) -> str:
        may_merge = self._merge_depth < DEEPEST_MERGE and self.copied_parts <= MOST_COPIED_PARTS
        merged = merged_object(schema, self._definitions) if may_merge else None
        if merged is None:
            return self._whole(schema)
        self.copied_parts += sum(1 for _ in schemas.parts_of(merged))
        self._merge_depth += 1
        name = self.value(merged)
        self._merge_depth -= 1
        return name

    def _object(self, schema: dict[str, Any]) -> str:
        required = dict.fromkeys(schema.get("required", []))
        additional = schema.get("additionalProperties", {})
        properties = schema.get("properties", {})
        properties = properties | {key: additional for key in required if key not in properties}
        listed = [
            Member(f"{_key(key)} {self._colon} {self.value(value)}", key in required)
            for key, value in properties.items()
            if value is not False or key in required
        ]
        other = ""
        if additional is not False:
            other = f"{self._other_key(list(properties))} {self._colon} {self.value(additional)}"
        name = f"members_{len(self.rules)}"
        self.rules += members(name, listed, self._comma, other)
        return f'"{{" {name} "}}"'

    def _other_key(self, listed: list[str]) -> str:
        """A terminal for any key but these, of which no escape may be another spelling."""
        letter = KEY_LETTER
        if all(key.isascii() for key in listed):
            letter += "|" + KEY_ESCAPE
        body = f'/"({letter})*"/'
        if listed:
            body += f" & ~({' | '.join(map(_key, listed))})"
        return self._rule(body, "KEY")

    def _array(self, schema: dict[str, Any]) -> str:
        item = self.value(schema["items"])
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        repeats = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f"{item} ({self._comma} {item}){repeats}"
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _whole(self, schema: Schema) -> str:
        """Leaves the schema, with all that it holds, to llguidance."""
        if self.copied_parts > MOST_COPIED_PARTS:
            return ""  # These rules will not be used.
        used = _used(schema, self._definitions)
        self.copied_parts += sum(1 for each in used.values() for _ in schemas.parts_of(each))
        return self._rule(_json_directive(schema, used, self._space))

    def _rule(self, body: str, stem: str = "value") -> str:
        if body not in self._names:
            self._names[body] = f"{stem}_{len(self._names)}"
            self.rules.append(f"{self._names[body]}: {body}")
        return self._names[body]


def _used(schema: Schema, definitions: dict[str, Schema]) -> dict[str, Schema]:
    return {name: definitions[name] for name in schemas.definitions_for(schema, definitions)}


def _json_directive(schema: Schema, definitions: dict[str, Schema], space: str) -> str:
    fields = schema if isinstance(schema, dict) else {"allOf": [schema]}
    if definitions:
        fields = fields | {"$defs": definitions}
    parts = (part for root in (schema, *definitions.values()) for part in schemas.parts_of(root))
    has_pattern = any("pattern" in part or "patternProperties" in part for part in parts)
    escapes = NO_UNICODE_ESCAPE if has_pattern else ANY_ESCAPE
    layout = {
        "whitespace_flexible": False,
        "item_separator": f",{space}",
        "key_separator": f":{space}",
    }
    return "%json " + json.dumps(fields | {"x-guidance": layout | escapes})


def _key(key: str) -> str:
    return literal(json.dumps(key, ensure_ascii=False))


def _has_plain_items(schema: dict[str, Any]) -> bool:
    """Whether one schema holds for all the array's items, and it may have some."""
    least = schema.get("minItems", 0)
    most = schema.get("maxItems", max(least, 1) if type(least) is int else None)
    sound = type(least) is int and type(most) is int and 0 <= least <= most and most > 0
    return sound and isinstance(schema.get("items"), dict)


def _is_whole_tuple(schema: dict[str, Any]) -> bool:
    """Whether the array has each of its `prefixItems`, and no more."""
    count = len(schema.get("prefixItems", []))
    is_closed = schema.get("maxItems", count if schema.get("items") is False else None) == count
    return count > 0 and schema.get("minItems") == count and is_closed
