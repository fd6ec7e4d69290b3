"""Reads a body: each field is honoured, refused by name, harmless, or reported as unknown."""

import functools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, get_args

import msgspec

from inferry.core import checks
from inferry.core.chat import Detail, ImageInput
from inferry.core.errors import InvalidRequestError
from inferry.protocols.errors import unsupported

Json = dict[str, Any]

BACKGROUND_HEADER = "X-Inferry-Background"  # With "true", a job gives way to all others.
MOST_NAMED_FIELDS = 16
MOST_NAME_CHARACTERS = 128  # So that the whole header fits the 4 KB that proxies allow.
MOST_REMEMBERED_FIELDS = 1024
_UNSAFE_IN_HEADER = re.compile(r"[^\w.$/#\[\]-]", re.ASCII)

log = logging.getLogger("inferry")


class ImageLink(NamedTuple):
    """An image that a body gives by its URL."""

    url: str
    detail: Detail
    param: str  # The body's field that holds it, such as "messages".
    place: str  # Its path within the body, such as "messages[0].content[1]".
    fill: Callable[[ImageInput], None]  # Puts the fetched image into the body.


class Body(msgspec.Struct):
    """The base of every protocol's request bodies."""

    def image_links(self) -> list[ImageLink]:
        """The images that a server should fetch before the route sees this body."""
        return []

    def ignored_hints(self) -> list[str]:
        """The names of the hints that this body gives and no model can use."""
        return []


BodyT = TypeVar("BodyT", bound=Body)


class FieldRules(NamedTuple):
    """What a protocol knows of the fields that its bodies do not declare, at any depth.

    Any other undeclared field is unknown: it is left out, and named to the client.
    """

    # Those that cannot change a result here. They are dropped in silence.
    harmless: Collection[str] = ()
    # Those that would, each with the one value that asks for nothing. Any other is refused.
    fixed_values: Mapping[str, object] = {}


def header_names(names: Iterable[str]) -> list[str]:
    """The first few distinct names, each in a form that is safe in a header's list."""
    safe: dict[str, None] = {}  # A set that keeps its order.
    for name in names:
        if len(safe) == MOST_NAMED_FIELDS:
            break
        safe[_UNSAFE_IN_HEADER.sub("?", name[:MOST_NAME_CHARACTERS]) or "?"] = None
    return list(safe)


class UnknownFields:
    """A log of the fields that we have never heard of, which names each one once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def note(self, unknown: list[str]) -> None:
        for name in header_names(unknown):
            if name not in self._logged and len(self._logged) < MOST_REMEMBERED_FIELDS:
                self._logged.add(name)
                log.warning("ignoring the unknown field %s", name)


def read_body(data: Any, kind: type[BodyT], rules: FieldRules) -> tuple[BodyT, list[str]]:
    """The body, and the names of its unknown fields. A null is the same as no field."""
    if not isinstance(data, dict):
        raise InvalidRequestError("the body must be a JSON object")
    unknown: dict[str, None] = {}  # A set that keeps its order.
    declared = _keep_declared(data, kind, rules, "", unknown)
    return checks.record("", declared, kind), list(unknown)


def _keep_declared(
    value: Any, kind: type[msgspec.Struct], rules: FieldRules, path: str, unknown: dict[str, None]
) -> Any:
    """The value with only the fields that its record declares, at every depth."""
    if isinstance(value, list):
        return [
            _keep_declared(each, kind, rules, path, unknown) if isinstance(each, dict) else each
            for each in value
        ]
    if not isinstance(value, dict):
        return value
    declared = _declared_fields(kind)
    kept = {}
    for name, given in value.items():
        if name in declared:
            if given is None:
                continue
            given = checks.whole(given)
            if inner_kind := declared[name]:
                given = _keep_declared(given, inner_kind, rules, f"{path}{name}.", unknown)
            kept[name] = given
        elif name in rules.fixed_values:
            if given is not None and given != rules.fixed_values[name]:
                raise unsupported(path + name)
        elif name not in rules.harmless:
            unknown[path + name] = None
    return kept


@functools.cache
def _declared_fields(kind: type[msgspec.Struct]) -> dict[str, type[msgspec.Struct] | None]:
    """Each field's name, and the kind of record that it holds, if any."""
    declared = {field.name: _record_in(field.type) for field in msgspec.structs.fields(kind)}
    if kind.__struct_config__.tag:
        declared["type"] = None
    return declared


def _record_in(annotation: Any) -> type[msgspec.Struct] | None:
    """The first record in a type such as `str | list[Part]`. A field may hold only one kind."""
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return annotation
    for argument in get_args(annotation):
        if record := _record_in(argument):
            return record
    return None
