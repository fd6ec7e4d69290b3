"""Our errors as OpenAI's error bodies."""

from inferry.core.errors import InferryError
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TEXT = {"type": "string"}
_FIELDS = {"message": _TEXT, "type": _TEXT, "code": _TEXT, "param": {"type": ["string", "null"]}}
ERROR_SCHEMA = {
    "type": "object",
    "properties": {"error": {"type": "object", "properties": _FIELDS}},
}


def error_body(status: int, code: str, message: str, param: str | None = None) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: InferryError) -> tuple[int, Json]:
    """Its status and its body."""
    details = ErrorDetails.of(error)
    return details.status, error_body(*details)
