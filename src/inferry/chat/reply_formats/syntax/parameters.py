"""A tool's schema, taken apart for the syntaxes whose values are not JSON."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import msgspec

from inferry.chat import lark
from inferry.chat.messages import Json
from inferry.core.chat import Tool
from inferry.core.errors import InvalidRequestError

TYPES = ("string", "number", "boolean", "null", "array", "object")
ANYTHING: Json = {}
MOST_BRANCHES = 1000  # References can make a short schema branch exponentially.
# Keywords that only llguidance's JSON could enforce, if anything could.
_UNENFORCED = (
    *("allOf", "not", "if", "minProperties", "maxProperties", "patternProperties"),
    *("dependentRequired", "dependentSchemas", "prefixItems", "contains", "uniqueItems", "$ref"),
)
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
}
_UNENFORCED_FORMATS = ("duration", "ipv6", "uri")


def type_of(value: Any) -> str:
    """A JSON value's type, with `number` for integers too."""
    if isinstance(value, bool):
        return "boolean"
    kinds = {str: "string", int: "number", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


@dataclass(frozen=True)
class Parameter:
    """A place in a tool's arguments, with its schema. A malformed schema allows anything."""

    tool: Tool
    schema: Json
    path: str = "#"

    @classmethod
    def root(cls, tool: Tool) -> "Parameter":
        return cls(tool, tool.parameters or lark.NO_ARGUMENTS)

    @property
    def type(self) -> str:
        """One of TYPES. Only a branch has one."""
        return "number" if self.schema["type"] == "integer" else str(self.schema["type"])

    def branches(self, kind: str | None = None) -> list["Parameter"]:
        """The alternatives that the schema allows, each of one type; or only those of one type."""
        found = []
        waiting = [self.schema]
        for _ in range(MOST_BRANCHES):
            if not waiting:
                break
            schema = waiting.pop()
            expanded = self._expanded(schema)
            if expanded is None:
                found += [replace(self, schema=each) for each in _by_type(schema)]
            else:
                waiting += reversed(expanded)
        found = found or [replace(self, schema=each) for each in _by_type(ANYTHING)]
        return [branch for branch in found if kind in (None, branch.type)]

    def _expanded(self, schema: Json) -> list[Json] | None:
        """The schema without its reference or its alternatives. None if it has neither."""
        for keyword in ("$ref", "anyOf", "oneOf", "allOf"):
            listed = schema.get(keyword)
            if keyword == "$ref" and isinstance(listed, str):
                target = self._resolve(listed)
                listed = None if target is None else [target]
            if not (isinstance(listed, list) and listed):
                continue
            rest = {key: value for key, value in schema.items() if key != keyword}
            if keyword != "allOf" or len(listed) == 1:
                return [_merged(rest, _as_schema(each)) for each in listed]
            if not self.tool.strict:  # Merging may lose a keyword that two branches have.
                return [_merged(rest | {"allOf": listed[1:]}, _as_schema(listed[0]))]
        return None

    def _resolve(self, reference: str) -> Any:
        start, *steps = reference.split("/")
        target: Any = self.tool.parameters if start == "#" else None
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target

    def types(self) -> set[str]:
        return {branch.type for branch in self.branches()}

    def types_of_member(self, key: str) -> set[str]:
        return {kind for each in self.members_named(key) for kind in each.types()} or set(TYPES)

    def members_named(self, key: str) -> list["Parameter"]:
        """The member's schema in each branch that lists it, or else in those that list none."""
        objects = self.branches("object")
        listed = [
            each.member(key) for each in objects if key in _mapping(each.schema, "properties")
        ]
        return listed or [each.member(key) for each in objects]

    def member(self, key: str | None) -> "Parameter":
        """With no key, any member that the schema does not list."""
        properties = _mapping(self.schema, "properties")
        if key in properties:
            return Parameter(
                self.tool, _as_schema(properties[key]), f"{self.path}/properties/{key}"
            )
        return self._within("additionalProperties")

    def keys(self) -> dict[str, bool]:
        """The keys that an object's schema names, each with whether it is required."""
        self.check_keywords("enum")
        required = self.schema.get("required")
        required = [str(key) for key in required] if isinstance(required, list) else []
        listed = dict.fromkeys(_mapping(self.schema, "properties"), False)
        return listed | dict.fromkeys(required, True)

    @property
    def takes_any_key(self) -> bool:
        return not self.keys() and self.schema.get("additionalProperties") is not False

    def item(self) -> "Parameter":
        self.check_keywords("enum")
        return self._within("items")

    def items(self) -> list["Parameter"]:
        """The items' schema in each branch that is an array."""
        return [each._within("items") for each in self.branches("array")]  # noqa: SLF001 (our own class)

    def _within(self, keyword: str) -> "Parameter":
        return Parameter(self.tool, _as_schema(self.schema.get(keyword)), f"{self.path}/{keyword}")

    def bounds(self, noun: str) -> tuple[int, int | None]:
        """The least and the most `Items`, or the least and the most `Length`."""
        least = self.schema.get(f"min{noun}")
        most = self.schema.get(f"max{noun}")
        least = max(least, 0) if isinstance(least, int) else 0
        return least, most if isinstance(most, int) and most >= least else None

    def json_rule(self) -> str:
        """The expression of its value as JSON."""
        key = self.path.rpartition("/")[2]
        parameters = (self.tool.parameters or {}) | {"properties": {key: self.schema}}
        return lark.json_parameter(msgspec.structs.replace(self.tool, parameters=parameters), key)

    def raw_string(self, any_text: str) -> str:
        """The expression, for a terminal, of a string's own characters.

        Patterns and formats are enforced only for a strict tool.
        """
        self.check_keywords()
        if "enum" in self.schema:
            return "(" + " | ".join(map(lark.literal, self.schema["enum"])) + ")"
        conditions = [any_text]
        least, most = self.bounds("Length")
        if least or most is not None:
            conditions.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        if self.tool.strict:
            conditions += self._patterns()
        return "(" + " & ".join(conditions) + ")"

    @property
    def is_any_string(self) -> bool:
        limits = ("enum", "minLength", "maxLength", "pattern", "format")
        return self.type == "string" and not any(key in self.schema for key in limits)

    def _patterns(self) -> list[str]:
        from llguidance import regex_to_lark  # Most requests need no grammar.

        patterns = []
        named = str(self.schema.get("format"))
        if named in _UNENFORCED_FORMATS:
            self._refuse("format")
        if named in _FORMATS:
            patterns.append(f"/{_FORMATS[named]}/")
        pattern = self.schema.get("pattern")
        if isinstance(pattern, str):
            if any(look in pattern for look in ("(?=", "(?!", "(?<=", "(?<!")):
                self._refuse("pattern")
            # A schema's pattern may match anywhere, unless it is anchored.
            before = "" if pattern.startswith("^") else "(?s:.*)"
            is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
            after = "" if is_anchored else "(?s:.*)"
            inner = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
            patterns.append(
                f"/{before}(?:{regex_to_lark(inner.replace('$|^', '|'), 'dw')}){after}/"
            )
        return patterns

    def check_keywords(self, *others: str) -> None:
        """Refuses a strict tool that promises what these grammars cannot keep."""
        for keyword in (*_UNENFORCED, *others):
            if self.tool.strict and self.schema.get(keyword):
                self._refuse(keyword)

    def _refuse(self, keyword: str) -> NoReturn:
        raise InvalidRequestError(
            f"the strict tool {self.tool.name} cannot be enforced in this model's syntax: "
            f"`{keyword}` at {self.path}; remove the keyword, or set strict to false",
            param="tools",
        )


def _as_schema(value: Any) -> Json:
    return value if isinstance(value, dict) else ANYTHING


def _mapping(schema: Json, keyword: str) -> Json:
    return _as_schema(schema.get(keyword))


def _merged(outer: Json, inner: Json) -> Json:
    merged = outer | inner
    if "properties" in outer and "properties" in inner:
        merged["properties"] = _mapping(outer, "properties") | _mapping(inner, "properties")
    for keyword in ("required", "allOf"):
        if isinstance(outer.get(keyword), list) and isinstance(inner.get(keyword), list):
            merged[keyword] = outer[keyword] + inner[keyword]
    return merged


def _by_type(schema: Json) -> list[Json]:
    """The schema once for each type that it allows, with `const` written as an `enum`."""
    declared = schema.get("type")
    listed = declared if isinstance(declared, list) else [declared]
    kinds = [kind for kind in (*TYPES, "integer") if kind in listed]
    rest = {key: value for key, value in schema.items() if key not in ("const", "enum")}
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list) or not values:
        return [rest | {"type": kind} for kind in kinds or TYPES]
    branches = []
    for kind in kinds or TYPES:
        fitting = [each for each in values if type_of(each) == kind.replace("integer", "number")]
        if fitting:
            branches.append(rest | {"type": kind, "enum": fitting})
    return branches
