"""What the client needs of a model, wherever it runs."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from PIL import Image

from inferry.batch.records import ItemError, TokenScore


class Attempt(NamedTuple):
    image: Any  # What `prepare` gave.
    prompt: str
    max_tokens: int
    temperature: float
    top_p: float
    logprobs: bool
    json_schema: Mapping[str, Any] | None
    regex: str | None


class Piece(NamedTuple):
    """Some more of a reply."""

    text: str = ""
    scores: tuple[TokenScore, ...] = ()
    tokens: int = 0
    total_tokens: int | None = None  # Where the server has counted them.
    finish_reason: str | None = None


class AttemptError(Exception):
    def __init__(self, error: ItemError, *, retry: bool = True, after: float | None = None) -> None:
        super().__init__(error.message)
        self.error, self.retry, self.after = error, retry, after


class Transport(Protocol):
    identity: str  # Of the model: results that were made with another are not resumed.

    def connect(self) -> AbstractAsyncContextManager[object]:
        """Attempts run within it."""

    def prepare(self, picture: Image.Image) -> Any:
        """The picture as it is sent. This runs in a thread."""

    def stream(self, attempt: Attempt) -> AsyncGenerator[Piece, None]:
        """Raises `AttemptError`. Closing the generator stops the model's work."""


def cancelled() -> AttemptError:
    """Someone meant it to stop, so it is not tried again."""
    return AttemptError(ItemError("cancelled", "the job was cancelled"), retry=False)
