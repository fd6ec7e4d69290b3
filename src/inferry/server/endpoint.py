"""How a route is declared. The router and the OpenAPI document are both made from these."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec
from starlette.responses import Response

from inferry.server.call import Call


class Endpoint(NamedTuple):
    """The handler's docstring describes the route to its users."""

    method: str
    path: str
    handler: Callable[[Call], Awaitable[Response]]
    body: type[msgspec.Struct] | None = None
    public: bool = False  # It needs no API key.
    produces: tuple[str, ...] = ("application/json",)
