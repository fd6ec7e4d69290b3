"""How a route is declared. The router and the OpenAPI document are both made from these."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.responses import Response

from inferry.openai_api.bodies import ModelBody
from inferry.server.call import Call


class Endpoint(NamedTuple):
    """The handler's docstring describes the route to its users."""

    method: str
    path: str
    handler: Callable[[Call], Awaitable[Response]]
    body: type[ModelBody] | None = None
    public: bool = False  # It needs no API key.
    produces: tuple[str, ...] = ("application/json",)
