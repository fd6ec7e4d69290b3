"""Reduces a JSON schema to the keywords that constrain, in the forms that can be enforced."""

import math
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any] | bool
Path = tuple[str, ...]  # The keys that lead from a schema's root to one of its parts.

DEFINITIONS = "#/$defs/"
PLAIN_KEYWORDS = {
    "type", "const", "enum", "required", "minLength", "maxLength", "pattern", "minimum", "maximum",
    "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems", "minProperties",
    "maxProperties",
}  # fmt: skip
# These hold a schema, a list of schemas, or a map of them.
HOLDS_ONE = {"items", "additionalItems", "additionalProperties"}
HOLDS_LIST = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
HOLDS_MAP = {"properties", "patternProperties"}
# Each keyword that no grammar here enforces, with the values of it that forbid nothing.
UNSUPPORTED: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}],
    "unevaluatedProperties": [True, {}],
    "unevaluatedItems": [True, {}],
    "dependencies": [{}],
    "dependentRequired": [{}],
    "dependentSchemas": [{}],
    "not": [False],
    "if": [],
    "contains": [],
    "$dynamicRef": [],
    "$recursiveRef": [],
}
# Any other is only an annotation, as the standard has it.
FORMATS = [
    "date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
]  # fmt: skip
LONGEST_LOOK = 64  # How many references and unions are followed to learn what a branch is.
MOST_COPIED = 2**15  # Characters of a schema, where each of some keys needs its own copy.


class Gap(NamedTuple):
    """A keyword that cannot be enforced, and has been left out."""

    path: Path  # Of the schema that has it.
    keyword: str
    reason: str


class Simplified(NamedTuple):
    """A schema with no annotations, whose every `$ref` names one of `definitions`."""

    schema: dict[str, Any]
    definitions: dict[str, Schema]
    gaps: list[Gap]
    size: int  # How many subschemas it has. A required key counts as one, even with no schema.
    paths: dict[int, Path]  # Where each part was in the original, by the part's `id`.

    @property
    def parts(self) -> list[dict[str, Any]]:
        roots = [self.schema, *self.definitions.values()]
        return [part for root in roots for part in parts_of(root)]

    @property
    def whole(self) -> dict[str, Any]:
        return self.schema | {"$defs": self.definitions}


def simplify(original: dict[str, Any], largest: float = math.inf) -> Simplified:
    """Once its `size` is past `largest`, it stops, and the result is of no other use."""
    return _Simplifier(original, largest).run()


def children(schema: Schema) -> Iterator[tuple[Any, Any]]:
    """Where a simplified schema's subschemas are: each is `holder[key]`."""
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in HOLDS_MAP:
            yield from ((value, key) for key in value)
        elif keyword in HOLDS_LIST and isinstance(value, list):
            yield from ((value, index) for index in range(len(value)))
        elif keyword in HOLDS_ONE:
            yield schema, keyword


def parts_of(schema: Schema) -> Iterator[dict[str, Any]]:
    """The schema and all the subschemas in it, but for `true` and `false`."""
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict):
            yield part
            waiting += [holder[key] for holder, key in children(part)]


def name_in(reference: str) -> str:
    return reference.rpartition("/")[2]


def definitions_for(schema: Schema, definitions: dict[str, Schema]) -> list[str]:
    """The names of those that the schema uses, directly or not. Each follows one that uses it."""
    used: dict[str, None] = {}
    waiting = deque([schema])
    while waiting:
        for part in parts_of(waiting.popleft()):
            if "$ref" in part and (name := name_in(part["$ref"])) not in used:
                used[name] = None
                waiting.append(definitions[name])
    return list(used)


class _Simplifier:
    def __init__(self, original: dict[str, Any], largest: float) -> None:
        self._original = original
        self._largest = largest
        self._size = 0
        self._gaps: dict[Gap, None] = {}
        self._paths: dict[int, Path] = {}
        self._names: dict[tuple[Path, frozenset[str]], str] = {}
        self._undefined: deque[tuple[str, Any, Path, frozenset[str]]] = deque()

    @cached_property
    def _named_parts(self) -> dict[str, tuple[Any, Path]]:
        return dict(_named_parts(self._original))

    def run(self) -> Simplified:
        root, path = self._original, ()
        target = self._resolve(root.get("$ref"))
        if target and self._adds_nothing(root, "$ref"):  # Then a tool's parameters are in sight.
            root, path = target  # type: ignore[assignment]
        schema = self._schema(root, path)
        if not isinstance(schema, dict):
            self._gaps[Gap(path, "not", "no value fits it")] = None
            schema = {}
        definitions = {}
        while self._undefined:
            name, part, part_path, tags = self._undefined.popleft()
            definitions[name] = self._schema(part, part_path, tags)
        return Simplified(schema, definitions, list(self._gaps), self._size, self._paths)

    def _schema(self, given: Any, path: Path, tags: frozenset[str] = frozenset()) -> Schema:
        """`tags` are keys that the value must have, even where the schema calls them optional."""
        self._size += 1
        if self._size > self._largest:
            return {}
        if isinstance(given, bool):
            return {} if given else False
        if not isinstance(given, dict):
            self._gaps[Gap(path[:-1], path[-1], "it is not a schema")] = None
            return {}
        if given.get("not") in ({}, True):
            return False
        given = self._with_names_as_properties(given)
        schema: dict[str, Any] = {}
        for keyword, value in given.items():
            problem = self._add(schema, keyword, value, path, tags)
            if problem:
                self._gaps[Gap(path, keyword, problem)] = None
        if "type" in schema and any(self._adds_nothing(given, each) for each in schema):
            del schema["type"]
        if schema.keys() == {"allOf"} and len(schema["allOf"]) == 1:
            only: Schema = schema["allOf"][0]
            return only
        if missing := tags.intersection(schema.get("properties", ())):
            schema["required"] = [*schema.get("required", []), *sorted(missing)]
        self._size += len(set(schema.get("required", ())).difference(schema.get("properties", ())))
        self._paths[id(schema)] = path
        return schema

    def _add(
        self, schema: dict[str, Any], keyword: str, value: Any, path: Path, tags: frozenset[str]
    ) -> str | None:
        """Gives the schema one keyword of its original, or returns why it cannot."""
        path = (*path, keyword)
        if keyword == "$ref":
            target = self._resolve(value)
            if target is None:
                return f"nothing in the schema is at {value!s:.100}"
            schema[keyword] = DEFINITIONS + self._define(*target, tags)
        elif keyword in HOLDS_LIST and isinstance(value, list):
            if keyword == "oneOf" and "anyOf" not in schema:
                keyword, tags = self._union(value, tags)
            elif keyword not in ("anyOf", "allOf"):
                tags = frozenset()
            branches = [self._schema(each, (*path, str(at)), tags) for at, each in enumerate(value)]
            if keyword in schema:  # A `oneOf` has become an `anyOf`, beside the schema's own.
                schema.setdefault("allOf", []).append({keyword: branches})
            else:
                schema[keyword] = branches
        elif keyword in HOLDS_MAP and isinstance(value, dict):
            schema[keyword] = {key: self._schema(each, (*path, key)) for key, each in value.items()}
        elif keyword in HOLDS_ONE:
            schema[keyword] = False if value is False else self._schema(value, path)
        elif keyword in HOLDS_LIST | HOLDS_MAP:
            return None if value is None else "it is malformed"
        elif keyword in ("type", "required") and not _is_strings(value, alone=keyword == "type"):
            # Draft 3's `required: true`, and the nulls of some generators, never meant anything.
            return None if value is None or isinstance(value, bool) else "it is malformed"
        elif keyword in PLAIN_KEYWORDS or (keyword == "format" and value in FORMATS):
            schema[keyword] = value
        elif keyword in UNSUPPORTED and value not in UNSUPPORTED[keyword]:
            return "it is not supported"
        return None

    def _define(self, part: Any, path: Path, tags: frozenset[str]) -> str:
        if (path, tags) not in self._names:
            name = self._names[path, tags] = f"d{len(self._names)}"
            self._undefined.append((name, part, path, tags))
        return self._names[path, tags]

    def _resolve(self, reference: object) -> tuple[Any, Path] | None:
        """The part that a `$ref` means, and its path. Nothing is ever fetched."""
        if not isinstance(reference, str):
            return None
        name, _, pointer = unquote(reference).partition("#")
        if pointer and not pointer.startswith("/"):
            return self._named_parts.get("#" + pointer)
        found = self._named_parts.get(name.rpartition("/")[2]) if name else (self._original, ())
        if found is None:
            return None
        part: Any
        part, path = found
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                part = part[int(key) if isinstance(part, list) else key]
            except (LookupError, TypeError, ValueError):
                return None
            path = (*path, key)
        return part, path

    def _alternatives(self, given: Any) -> list[dict[str, Any]]:
        """Schemas of which a value must fit one: what lies behind references and unions."""
        found: list[dict[str, Any]] = []
        waiting = [given]
        for _ in range(LONGEST_LOOK):
            if not waiting:
                break
            part = waiting.pop()
            if not isinstance(part, dict):
                found.append({})
            elif "properties" in part:
                found.append(part)
            elif target := self._resolve(part.get("$ref")):
                waiting.append(target[0])
            elif isinstance(union := part.get("oneOf") or part.get("anyOf"), list):
                waiting += union
            elif isinstance(part.get("allOf"), list) and len(part["allOf"]) == 1:
                waiting += part["allOf"]
            else:
                found.append(part)
        return [{}] if waiting else found

    def _adds_nothing(self, given: dict[str, Any], keyword: str) -> bool:
        """Whether this reference or union says all that the schema says, its type included."""
        if keyword not in ("$ref", "anyOf", "allOf"):
            return False
        holders = HOLDS_ONE | HOLDS_LIST | HOLDS_MAP | {"$ref", "format"}
        constraining = given.keys() & (PLAIN_KEYWORDS | holders | UNSUPPORTED.keys())
        if len(constraining - {"type"}) > 1:
            return False
        types = [
            each.get("type") for each in self._alternatives({k: given[k] for k in constraining})
        ]
        return "type" not in given or all(each == given["type"] for each in types)

    def _union(self, branches: list[Any], tags: frozenset[str]) -> tuple[str, frozenset[str]]:
        """`oneOf` is `anyOf` where no value fits two branches. Returns which, and the tags.

        Objects are told apart by a tag: a key with other values in each. pydantic leaves a tag
        with a default out of `required`, and yet needs it to choose a class.
        """
        objects = []  # For each branch that has some, its alternatives that are objects.
        seen: set[str] = set()
        for branch in branches:
            alternatives = self._alternatives(branch)
            types = {_type_of(each) for each in alternatives}
            if "" in types or not seen.isdisjoint(types - {"object"}):
                return "oneOf", tags
            seen |= types
            if "object" in types:
                objects.append([each for each in alternatives if _type_of(each) == "object"])
        if len(objects) < 2:
            return "anyOf", tags
        properties = objects[0][0].get("properties")
        for key in properties if isinstance(properties, dict) else ():
            if self._is_tag(key, objects):
                return "anyOf", tags | {key}
        return "oneOf", tags

    def _is_tag(self, key: str, branches: list[list[dict[str, Any]]]) -> bool:
        seen: set[str | int | float] = set()
        for alternatives in branches:
            own: set[str | int | float] = set()
            for alternative in alternatives:
                properties = alternative.get("properties")
                values = self._values(properties.get(key)) if isinstance(properties, dict) else None
                if not values:
                    return False
                own.update(values)
            if not seen.isdisjoint(own):
                return False
            seen |= own
        return True

    def _values(self, given: Any) -> list[Any] | None:
        """All that a schema allows, if it lists them, and they are strings or numbers."""
        values = []
        for part in self._alternatives(given):
            listed = [part["const"]] if "const" in part else part.get("enum")
            if not isinstance(listed, list):
                return None
            values += listed
        return values if all(isinstance(each, str | int | float) for each in values) else None

    def _with_names_as_properties(self, given: dict[str, Any]) -> dict[str, Any]:
        """Says in other keywords what `propertyNames` does, where they can say it."""
        names = given.get("propertyNames")
        if not isinstance(names, dict):
            return given
        rest = {keyword: value for keyword, value in given.items() if keyword != "propertyNames"}
        limits = names.keys() & (PLAIN_KEYWORDS | HOLDS_LIST | UNSUPPORTED.keys() | {"$ref"})
        if names.get("type") == "string":
            limits.remove("type")
        if names.get("format") in FORMATS:
            limits.add("format")
        if not limits:
            return rest
        if len(limits) > 1 or given.keys() & HOLDS_MAP:
            return given
        value = given.get("additionalProperties", {})
        rest["additionalProperties"] = False
        if isinstance(names.get("pattern"), str):
            return rest | {"patternProperties": {names["pattern"]: value}}
        keys = self._values(names)
        if keys and _is_strings(keys) and len(keys) * len(str(value)) < MOST_COPIED:
            return rest | {"properties": dict.fromkeys(keys, value)}
        return given


def _named_parts(root: dict[str, Any]) -> Iterator[tuple[str, tuple[Any, Path]]]:
    """The parts that have an `$anchor`, or an `$id`, which is known by its last segment."""
    waiting: list[tuple[Any, Path]] = [(root, ())]
    while waiting:
        part, path = waiting.pop()
        if isinstance(part, dict):
            if isinstance(part.get("$anchor"), str):
                yield "#" + part["$anchor"], (part, path)
            if isinstance(name := part.get("$id", part.get("id")), str):
                yield name.removesuffix("#").rpartition("/")[2], (part, path)
        entries = part.items() if isinstance(part, dict) else enumerate(part)
        waiting += [
            (each, (*path, str(key))) for key, each in entries if isinstance(each, dict | list)
        ]


def _type_of(part: dict[str, Any]) -> str:
    """Its one type, where integers are numbers; empty if it has none, or several."""
    kind = part.get("type")
    if kind == "integer":
        return "number"
    return kind if isinstance(kind, str) else ""


def _is_strings(value: Any, *, alone: bool = False) -> bool:
    """Whether it is a list of strings; or, with `alone`, perhaps just one."""
    if isinstance(value, list):
        return all(isinstance(each, str) for each in value)
    return alone and isinstance(value, str)
