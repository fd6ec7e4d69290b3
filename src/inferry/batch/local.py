"""A model in a local session. Its pictures are never encoded."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Protocol

from PIL import Image

from inferry.batch.profile import Settings
from inferry.batch.records import ItemError, TokenScore
from inferry.batch.transport import Attempt, AttemptError, Piece, cancelled
from inferry.core import errors
from inferry.core.chat import ImageInput
from inferry.core.events import Cancelled, Failed, Update
from inferry.media.images import image_input

WORTH_ANOTHER_TRY = (errors.WorkerError, errors.OverloadedError)


class LocalModel(Protocol):
    """A `TextModel`."""

    def submit(self, *prompt: Any, **options: Any) -> Any: ...

    def _identity(self) -> str: ...


class LocalTransport:
    def __init__(self, model: LocalModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self.identity = model._identity()

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        yield

    def prepare(self, picture: Image.Image) -> ImageInput:
        return image_input(picture, self._settings.detail)

    async def stream(self, attempt: Attempt) -> AsyncGenerator[Piece, None]:
        options = attempt._asdict() | {"skip_special_tokens": not self._settings.special_tokens}
        options["cache_prompt"] = self._settings.cache_prompt
        parts = [
            {"type": "image", "image": options.pop("image")},
            {"type": "text", "text": options.pop("prompt")},
        ]
        job = None
        try:
            job = self._model.submit([{"role": "user", "content": parts}], **options)
            async for event in job:
                if isinstance(event, Failed):
                    raise event.error.exception()
                if isinstance(event, Cancelled):
                    raise cancelled()
                if isinstance(event, Update):
                    text = (each for each in event.logprobs if each.part == "text")
                    scores = tuple(TokenScore(each.bytes, each.logprob or 0) for each in text)
                    yield Piece(event.text, scores, len(event.tokens), None, event.finish_reason)
        except errors.InferryError as error:
            retry = isinstance(error, WORTH_ANOTHER_TRY)
            failure = ItemError(error.code, str(error), cause=error)
            raise AttemptError(failure, retry=retry, after=error.retry_after) from None
        finally:
            if job:
                job.cancel()
