"""OpenAI's API as a `Protocol`."""

from inferry.protocols.base import BEARER, X_API_KEY, Protocol
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json
from inferry.protocols.openai import errors
from inferry.protocols.openai.fields import FIELD_RULES
from inferry.protocols.openai.routes import generation, models, pipelines, responses, tokens


class OpenAI(Protocol):
    """The default protocol. It has every path that no other claims, the server's own included."""

    path_prefixes = ()
    routes = (
        *generation.ROUTES,
        *responses.ROUTES,
        *pipelines.ROUTES,
        *tokens.ROUTES,
        *models.ROUTES,
    )
    key_headers = (BEARER, X_API_KEY)  # Anthropic's clients also read /v1/models.
    field_rules = FIELD_RULES

    def error_body(self, error: ErrorDetails) -> Json:
        return errors.error_body(*error)

    def error_schema(self) -> Json:
        return errors.ERROR_SCHEMA
