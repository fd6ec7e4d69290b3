"""A model behind an OpenAI-compatible URL: ours, vLLM's, llama.cpp's or another."""

import contextlib
import email.utils
import json
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import openai
from PIL import Image

from inferry.batch import gbnf, pictures
from inferry.batch.profile import Settings
from inferry.batch.records import ItemError, TokenScore
from inferry.batch.transport import Attempt, AttemptError, Piece, cancelled
from inferry.core import checks

Json = dict[str, Any]

CONNECT_SECONDS = 30
PASSING_STATUSES = (408, 409, 425, 429)  # The only 4xx that another try can mend.


def base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        checks.refuse("url", "an address such as http://127.0.0.1:8642/v1", url)
    base = url.rstrip("/").removesuffix("/chat/completions")
    return base if parts.path.strip("/") else f"{base}/v1"


def open_client(url: str, api_key: str | None) -> openai.AsyncOpenAI:
    """The caller keeps the clock, and tries again."""
    return openai.AsyncOpenAI(
        base_url=url,
        api_key=api_key or "none",  # Or the SDK would send OPENAI_API_KEY to this server.
        max_retries=0,
        timeout=openai.Timeout(None, connect=CONNECT_SECONDS),
    )


class RemoteTransport:
    def __init__(
        self, url: str, model: str | None, api_key: str | None, settings: Settings
    ) -> None:
        self._url, self._model, self._settings = base_url(url), model, settings
        self._api_key = api_key
        self._maker: str | None = None
        self.identity = f"served: {model or ''}"

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        async with open_client(self._url, self._api_key) as self._client:
            yield

    def prepare(self, picture: Image.Image) -> str:
        return pictures.data_uri(picture, self._settings)

    async def stream(self, attempt: Attempt) -> AsyncGenerator[Piece, None]:
        try:
            await self._identify()
            stream = await self._client.chat.completions.create(**self._body(attempt), stream=True)
            async with stream:
                if "json" in stream.response.headers.get("content-type", ""):  # It cannot stream.
                    yield _piece(json.loads(await stream.response.aread()), "message")
                    return
                async for chunk in stream:
                    yield _piece(chunk.to_dict(warnings=False), "delta")
        except AttemptError:
            raise
        except openai.APIStatusError as error:
            raise _refusal(error) from None
        except Exception as error:  # The SDK lets its HTTP library's errors through.
            cause = error.__cause__ or error
            code = (
                "connection_failed"
                if isinstance(error, openai.APIConnectionError)
                else "broken_reply"
            )
            message = f"{self._url}: {str(cause) or type(cause).__name__}"
            raise AttemptError(ItemError(code, message, cause=error)) from None

    async def _identify(self) -> None:
        """Asks whose server it is and, where no model was named, which one it serves."""
        if self._maker is not None:
            return
        try:
            first = (await self._client.models.list(timeout=CONNECT_SECONDS)).data[0]
            self._maker = str(first.owned_by)
            # Ours picks a model that can see.
            self._model = self._model or (None if self._maker == "inferry" else first.id)
        except (openai.APIStatusError, LookupError, TypeError, AttributeError) as error:
            if (
                getattr(error, "status_code", None) != 503
            ):  # A server that still loads is asked again.
                self._maker = ""

    def _body(self, attempt: Attempt) -> Json:
        image = {"url": attempt.image}
        if self._settings.detail != "auto":
            image["detail"] = self._settings.detail
        parts = [
            {"type": "image_url", "image_url": image},
            {"type": "text", "text": attempt.prompt},
        ]
        extra: Json = {}
        if self._settings.special_tokens and self._maker != "openai":
            extra["skip_special_tokens"] = False
        if attempt.json_schema is not None:
            schema = {"name": "reply", "schema": attempt.json_schema}
            extra["response_format"] = {"type": "json_schema", "json_schema": schema}
        if attempt.regex is not None and self._maker == "llamacpp":
            extra |= {"grammar": grammar} if (grammar := gbnf.from_regex(attempt.regex)) else {}
        elif attempt.regex is not None:
            extra["structured_outputs"] = {"regex": attempt.regex}
        return {
            "model": self._model or "",
            "messages": [{"role": "user", "content": parts}],
            "max_tokens": attempt.max_tokens,
            "temperature": attempt.temperature,
            "top_p": attempt.top_p,
            "logprobs": attempt.logprobs,
            "stream_options": {"include_usage": True},
            "extra_body": extra,
        }


def _piece(reply: Json, field: str) -> Piece:
    total = (reply.get("usage") or {}).get("completion_tokens")
    if not reply.get("choices"):
        return Piece(total_tokens=total)
    choice = reply["choices"][0]
    if choice.get("stop_reason") == "cancelled":
        raise cancelled()
    said = choice.get(field) or {}
    entries = (choice.get("logprobs") or {}).get("content") or []
    scores = tuple(
        TokenScore(
            bytes(each.get("bytes") or each["token"].encode()), min(0, float(each["logprob"]))
        )
        for each in entries
        if each.get("logprob") is not None
    )
    text = said.get("content") or ""
    tokens = len(scores) or bool(text or said.get("reasoning_content") or said.get("reasoning"))
    return Piece(text, scores, tokens, total, choice.get("finish_reason"))


def _refusal(error: openai.APIStatusError) -> AttemptError:
    status, body = error.status_code, error.body
    said = body.get("message") if isinstance(body, dict) else body
    message = f"HTTP {status}: {str(said or error.message)[:500]}"
    failure = ItemError(str(error.code or "http_error"), message, status, error)
    retry = status >= 500 or status in PASSING_STATUSES
    return AttemptError(
        failure, retry=retry, after=seconds_to_wait(error.response.headers.get("retry-after"))
    )


def seconds_to_wait(retry_after: str | None) -> float | None:
    """The header is a number of seconds, or a date."""
    with contextlib.suppress(TypeError, ValueError):
        return max(0.0, seconds) if math.isfinite(seconds := float(retry_after or "")) else None
    with contextlib.suppress(TypeError, ValueError):
        return max(
            0.0, email.utils.parsedate_to_datetime(retry_after or "").timestamp() - time.time()
        )
    return None
