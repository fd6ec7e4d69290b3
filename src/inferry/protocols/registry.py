"""The protocols that we speak, and the one table of their routes."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from starlette.routing import compile_path

from inferry.protocols.anthropic.protocol import Anthropic
from inferry.protocols.base import Protocol, Route
from inferry.protocols.ollama.protocol import Ollama
from inferry.protocols.openai.protocol import OpenAI

PROTOCOLS: list[Protocol] = [
    OpenAI(),
    Anthropic(),
    Ollama(),
]


class RouteMatch(NamedTuple):
    route: Route[Any]
    path_params: dict[str, str]


def protocol_at(path: str) -> Protocol:
    """The protocol with the longest prefix of this path, or else the first."""
    found = PROTOCOLS[0]
    longest = 0
    for protocol in PROTOCOLS:
        for prefix in protocol.path_prefixes:
            covers = path == prefix or path.startswith(f"{prefix}/")
            if covers and len(prefix) > longest:
                found = protocol
                longest = len(prefix)
    return found


def protocol_routes() -> list[Route[Any]]:
    return [route for protocol in PROTOCOLS for route in protocol.routes]


def check_prefixes() -> None:
    """Refuses a route whose keys and errors would be another protocol's."""
    for protocol in PROTOCOLS:
        for route in protocol.routes:
            if protocol_at(route.path) is not protocol:
                name = type(protocol).__name__
                raise ValueError(f"the path_prefixes of {name} do not cover its route {route.path}")


def routes_at(path: str, routes: Iterable[Route[Any]]) -> Iterator[RouteMatch]:
    """Those of the routes that have this path, whatever their method."""
    for route in routes:
        if match := _pattern(route.path).fullmatch(path):
            yield RouteMatch(route, match.groupdict())


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    return compile_path(template)[0]
