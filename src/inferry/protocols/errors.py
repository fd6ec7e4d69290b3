"""Our errors in HTTP's terms. Each protocol puts these details into a body of its own shape."""

from collections.abc import Mapping
from typing import NamedTuple

from inferry.core import errors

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
    """A refusal that only HTTP has, with its own status and code (`reason`)."""

    def __init__(
        self, status: int, reason: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason
        self.headers = dict(headers or {})


class ErrorDetails(NamedTuple):
    """What a client is told of an error."""

    status: int
    code: str
    message: str
    param: str | None = None  # The field that was wrong.

    @classmethod
    def of(cls, error: errors.InferryError) -> "ErrorDetails":
        # A message may quote half of a surrogate pair, which JSON in UTF-8 cannot hold.
        message = str(error).encode(errors="backslashreplace").decode()
        if isinstance(error, HttpError):
            return cls(error.status, error.reason, message, error.param)
        return cls(_status_of(error), error.code, message, error.param)


def _status_of(error: errors.InferryError) -> int:
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return status
    return 500


def unsupported(param: str, what: str = "") -> errors.InvalidRequestError:
    return errors.InvalidRequestError(f"{what or param} is not supported", param=param)


def unsupported_type(place: str, kind: str) -> errors.InvalidRequestError:
    return unsupported(place, f"{place} has the type {kind[:40]!r}, which")
