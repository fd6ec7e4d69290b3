"""What is sent to a target, and what comes back. Each record can cross to a Ray actor."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from inferry.core.chat import Detail, ImageInput
from inferry.core.errors import InferryError, JobCancelledError, OverloadedError, WorkerError
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.openai.errors import error_body
from inferry.system.jsonl import encode_line


class Row(NamedTuple):
    """One request of a batch file: a route of OpenAI's API, and a body for it."""

    url: str
    body: bytes  # JSON.


class RowReply(NamedTuple):
    """The HTTP response that a row gets, or would get from a server."""

    status: int
    body: bytes  # JSON, on one line.
    request_id: str = ""
    code: str | None = None  # The code and the message are set only for an error.
    message: str | None = None

    @classmethod
    def of(cls, error: InferryError) -> "RowReply":
        return cls.of_details(ErrorDetails.of(error))

    @classmethod
    def of_details(cls, error: ErrorDetails) -> "RowReply":
        body = encode_line(error_body(*error))
        return cls(error.status, body, code=error.code, message=error.message)


class VisionRequest(msgspec.Struct, frozen=True, kw_only=True):
    """One try at a question about an image."""

    image: ImageInput | str  # Pixels or a data URI, as `Target.takes_pixels` asks.
    detail: Detail
    prompt: str
    max_tokens: int
    temperature: float
    top_p: float
    logprobs: bool
    json_schema: Mapping[str, Any] | None
    regex: str | None
    special_tokens: bool  # Whether the reply keeps them.
    cache_prompt: bool
    attempt: int = 1  # Which try this is, for the trace.


class TokenScore(NamedTuple):
    bytes: bytes
    logprob: float


class SendFailure(msgspec.Struct, frozen=True):
    """Why one try failed, and whether another is worth making."""

    code: str
    message: str
    retryable: bool = True
    retry_after: float | None = None  # The seconds that the target asks us to wait first.
    status: int | None = None  # The HTTP status, if there was one.
    cause: Any = None  # The exception behind it. It does not cross between processes.

    @classmethod
    def of(cls, error: InferryError) -> "SendFailure":
        retryable = isinstance(error, WorkerError | OverloadedError)
        return cls(error.code, str(error), retryable, error.retry_after, cause=error)


# Someone meant the job to stop, so it is not tried again.
CANCELLED = SendFailure(JobCancelledError.code, "the job was cancelled", retryable=False)


class SendError(Exception):
    """Carries a `SendFailure` within a target. It never leaves one."""

    def __init__(self, failure: SendFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Completion(msgspec.Struct):
    """The reply to a `VisionRequest`. One that failed keeps what had arrived."""

    text: str = ""
    scores: list[TokenScore] = []
    token_count: int = 0
    finish_reason: str | None = None  # The model's, or "loop". None if the reply broke off.
    failure: SendFailure | None = None
