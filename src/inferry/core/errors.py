"""Every error that Inferry raises on purpose, and its form on the wire."""

from typing import ClassVar

import msgspec

from inferry.core.generation import Generation


class InferryError(Exception):
    """The base of our errors. The message says what was wrong, and what to do about it."""

    code: ClassVar[str] = "internal_error"
    partial: Generation | None = None  # What a failed generation had produced.
    finished: list[Generation] | None = None  # In a batch, the results of the prompts before it.

    def __init__(
        self, message: str, *, param: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.retry_after = retry_after


class InvalidRequestError(InferryError, ValueError):
    """A value is wrong. `param` names it."""

    code = "invalid_request"


class ContextLengthError(InvalidRequestError):
    """A prompt is longer than the model's context.

    It has `prompt_tokens` tokens (an estimate, if it is huge), and `max_prompt_tokens` would fit.
    Each is None where it is not known.
    """

    code = "context_length_exceeded"

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        retry_after: float | None = None,
        prompt_tokens: int | None = None,
        max_prompt_tokens: int | None = None,
    ) -> None:
        super().__init__(message, param=param, retry_after=retry_after)
        self.prompt_tokens = prompt_tokens
        self.max_prompt_tokens = max_prompt_tokens


class LimitError(InvalidRequestError):
    """An input is past one of the `Limits`."""

    code = "limit_exceeded"


class ModelNotFoundError(InferryError):
    """No folder, hub repository or served model has this name."""

    code = "model_not_found"


class DownloadError(InferryError):
    """The hub could not be reached, or refused."""

    code = "download_failed"


class CheckpointError(InferryError):
    """A file of the checkpoint is missing or damaged."""

    code = "damaged_checkpoint"


class UnsupportedModelError(InferryError):
    """The checkpoint is sound, and no backend runs it."""

    code = "unsupported_model"


class MemoryBudgetError(InferryError):
    """A model or a result cannot fit the memory budget."""

    code = "insufficient_memory"


class OverloadedError(InferryError):
    """There is no room now. Try again after `retry_after` seconds."""

    code = "overloaded"


class BusyError(InferryError):
    """Unfinished jobs stand in the way."""

    code = "busy"


class JobCancelledError(InferryError):
    """A job that has no partial result, such as a request for logits, was cancelled."""

    code = "cancelled"


class JobNotFoundError(InferryError):
    """No unfinished job has this id."""

    code = "job_not_found"


class ShutdownError(InferryError):
    """The session takes no more work."""

    code = "shutting_down"


class StorageError(InferryError):
    """A disk is full, or cannot be written."""

    code = "storage_failed"


class WorkerError(InferryError):
    """A worker process crashed or stalled."""

    code = "worker_crashed"


def _error_classes(base: type[InferryError] = InferryError) -> dict[str, type[InferryError]]:
    """Each class by its code. A subclass that inherits its code does not replace its base."""
    classes: dict[str, type[InferryError]] = {}
    for subclass in base.__subclasses__():
        classes |= _error_classes(subclass)
    return classes | {base.code: base}


class Failure(msgspec.Struct, frozen=True):
    """An error as a record, which can cross from one process to another."""

    code: str
    message: str
    param: str | None = None
    retry_after: float | None = None
    prompt_tokens: int | None = None  # These two are those of a `ContextLengthError`.
    max_prompt_tokens: int | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, ContextLengthError):
            sizes = (error.prompt_tokens, error.max_prompt_tokens)
            return cls(error.code, str(error), error.param, error.retry_after, *sizes)
        if isinstance(error, InferryError):
            return cls(error.code, str(error), error.param, error.retry_after)
        if isinstance(error, MemoryError):
            names_a_device = "device" in str(error)
            message = str(error) if names_a_device else "the system ran out of memory"
            return cls(MemoryBudgetError.code, message)
        return cls(InferryError.code, f"{type(error).__name__}: {error}")

    def exception(self) -> InferryError:
        kind = _error_classes().get(self.code, InferryError)
        error = kind(self.message, param=self.param, retry_after=self.retry_after)
        if isinstance(error, ContextLengthError):
            error.prompt_tokens = self.prompt_tokens
            error.max_prompt_tokens = self.max_prompt_tokens
        return error
