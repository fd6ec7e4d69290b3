"""Our errors as OpenAI's error bodies."""

from collections.abc import Mapping

from inferry.core import errors
from inferry.protocols.openai.messages import Json

STATUSES: dict[type[errors.InferryError], int] = {
    errors.InvalidRequestError: 400,
    errors.MemoryBudgetError: 400,  # Asking again cannot help, and a 5xx would have clients do so.
    errors.UnsupportedModelError: 400,
    errors.ModelNotFoundError: 404,
    errors.JobNotFoundError: 404,
    errors.BusyError: 409,
    errors.JobCancelledError: 409,
    errors.OverloadedError: 429,
    errors.DownloadError: 502,
    errors.ShutdownError: 503,
}


class HttpError(errors.InferryError):
    """A refusal that only HTTP has."""

    def __init__(
        self, status: int, reason: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.reason, self.headers = status, reason, dict(headers or {})


def status_of(error: errors.InferryError) -> int:
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)


def error_body(status: int, code: str, message: str, param: str | None = None) -> Json:
    kind = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}.get(
        status, "invalid_request_error" if status < 500 else "server_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: errors.InferryError) -> tuple[int, Json]:
    status, code = status_of(error), error.code
    if isinstance(error, HttpError):
        status, code = error.status, error.reason
    message = str(error).encode(errors="backslashreplace").decode()
    return status, error_body(status, code, message, error.param)
