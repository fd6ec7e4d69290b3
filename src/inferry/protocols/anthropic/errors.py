"""Our errors as Anthropic's error bodies."""

from inferry.core.errors import ContextLengthError
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_TEXT = {"type": "string"}
ERROR_SCHEMA = {
    "type": "object",
    "properties": {
        "type": {"const": "error"},
        "error": {"type": "object", "properties": {"type": _TEXT, "message": _TEXT}},
    },
}


def error_body(error: ErrorDetails) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    kind = ERROR_TYPES.get(error.status, usual)
    described: Json = {"type": kind, "message": error.message}
    if error.param == "thread":
        # The SDK's tool runner asks for a thread by default. On this code it goes on without one.
        described["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": described}


def in_anthropics_words(error: ContextLengthError) -> ContextLengthError:
    """Claude Code compacts a conversation when it reads these words."""
    sizes = f"{error.prompt_tokens} tokens > {error.max_prompt_tokens} maximum"
    details = str(error) if error.prompt_tokens is None else sizes
    return ContextLengthError(f"prompt is too long: {details}", param=error.param)
