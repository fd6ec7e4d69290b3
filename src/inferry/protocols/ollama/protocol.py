"""Ollama's API as a `Protocol`."""

from starlette.responses import Response

from inferry.core.errors import InvalidRequestError
from inferry.protocols.base import BEARER, Protocol, Route
from inferry.protocols.call import Call
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json
from inferry.protocols.ollama import inference, models, replies
from inferry.protocols.ollama.bodies import FIELD_RULES

TO_ADD_A_MODEL = "serve a model with `inferry serve -m NAME=SOURCE`"


def _refused(method: str, path: str, advice: str) -> Route[Call]:
    """One of the routes that manage Ollama's store, which we do not have."""
    message = f"{path} is not supported, since this server is Inferry; {advice}"

    async def refuse(call: Call) -> Response:
        raise InvalidRequestError(message)

    refuse.__doc__ = f"Is always refused: {advice}."
    return Route(method, path, refuse)


class Ollama(Protocol):
    """Ollama's API. docs/ollama.md describes it."""

    path_prefixes = ("/api",)
    routes = (
        *inference.ROUTES,
        *models.ROUTES,
        _refused("POST", "/api/pull", "download a model with `inferry pull`"),
        _refused("POST", "/api/push", "publish a model with the hub's own tools"),
        _refused("POST", "/api/create", TO_ADD_A_MODEL),
        _refused("POST", "/api/copy", TO_ADD_A_MODEL),
        _refused("POST", "/api/blobs/{digest}", TO_ADD_A_MODEL),
        _refused("DELETE", "/api/delete", "remove a model with `inferry rm`"),
    )
    key_headers = (BEARER,)
    field_rules = FIELD_RULES

    def error_body(self, error: ErrorDetails) -> Json:
        return replies.error_body(error)

    def error_schema(self) -> Json:
        return {"type": "object", "properties": {"error": {"type": "string"}}}
