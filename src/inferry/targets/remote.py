"""The target that sends work to an OpenAI-compatible server: ours, vLLM, llama.cpp or another."""

import contextlib
import json
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from functools import partial
from urllib.parse import urlsplit

import openai

from inferry.core import checks
from inferry.core.errors import InferryError, JobCancelledError, WorkerError
from inferry.protocols.fields import BACKGROUND_HEADER, Json
from inferry.system.concurrency import Gate
from inferry.targets import remote_bodies, remote_models
from inferry.targets.base import VisionModel
from inferry.targets.identity import remote_identity
from inferry.targets.pacing import BUSY_STATUSES, Pacer, Pacing
from inferry.targets.records import Completion, Row, RowReply, SendError, SendFailure, VisionRequest
from inferry.targets.retries import (
    ERROR_PATIENCE_SECONDS,
    Retries,
    TargetHealth,
    is_gateway_error,
    outage_backoff,
)
from inferry.targets.streaming import Chunk, read_stream

CONNECT_SECONDS = 30
RETRYABLE_STATUSES = (408, 409, 425, 429)  # The only 4xx that another try can mend.
# The failures that a row may have while other rows are answered. A proxy's may well be one dead
# server's among several, and so has more.
ROW_TRIES = 3
GATEWAY_TRIES = 10
ROW_HEADERS = {BACKGROUND_HEADER: "true", "Content-Type": "application/json"}

log = logging.getLogger("inferry")


def remote_model(url: str, model: str | None, api_key: str | None) -> VisionModel:
    """The model that a server has under this name. Without a name, the server is asked for one."""
    renames: dict[str | None, str] = {None: model} if model else {}
    return VisionModel(
        remote_identity(model), partial(RemoteTarget, _base_url(url), api_key, renames)
    )


class RemoteTarget:
    """A `Target` behind a URL.

    `renames` maps the model that a row asks for to the server's name for it. Its entry for None
    serves rows that name no model, and vision requests.
    """

    takes_pixels = False

    def __init__(
        self, url: str, api_key: str | None, renames: Mapping[str | None, str], pacing: Pacing
    ) -> None:
        self.window = Gate(pacing.concurrency)
        self._url = _base_url(url)
        self._api_key = api_key
        self._renames = renames
        self._timeout = pacing.timeout
        self._pacer = Pacer(pacing)
        self._backoff = outage_backoff(pacing.timeout)
        self._health = TargetHealth()
        self._has_responded = False
        self._progressed_at = 0.0
        self._server: remote_bodies.ServerInfo | None = None

    def identity(self, model: str | None) -> str:
        """That of the model which answers a row that asks for this one."""
        return remote_identity(self._renames.get(model, model))

    async def fingerprints(self, models: Sequence[str | None]) -> list[str | None]:
        async with self._new_client() as client:
            listed = await self._list_models(client, {})
            names = [self._renames.get(model, model) for model in models]
            if any(remote_models.has_yet_to_hash(listed, name) for name in names):
                listed = await self._list_models(client, {"fingerprints": "true"})
        return [remote_models.fingerprint_among(listed, name) for name in names]

    async def _list_models(self, client: openai.AsyncOpenAI, query: Json) -> list[Json]:
        """The server's list, which is empty if it will not give one."""
        retries = Retries(TargetHealth(), self._backoff)
        timeout = self._timeout if query else min(self._timeout, CONNECT_SECONDS)
        while True:
            try:
                content = await client.get(
                    "/models", cast_to=bytes, options={"params": query, "timeout": timeout}
                )
                return remote_models.read_list(content)
            except openai.APIError as error:
                failure = self._failure_of(error)
            if not failure.retryable:
                return []
            if failure.status is None or failure.status == 501:
                break
            if not retries.is_within(min(self._timeout, ERROR_PATIENCE_SECONDS)):
                break
            await retries.wait(failure.message, failure.retry_after)
        log.warning("the server lists no models, so they are known by name (%s)", failure.message)
        return []

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        self._progressed_at = time.monotonic()
        self._client = self._new_client()
        async with self._client:
            yield

    def _new_client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(
            base_url=self._url,
            api_key=self._api_key or "none",  # Or the SDK would send OPENAI_API_KEY to this server.
            max_retries=0,  # We keep the clock and try again ourselves.
            timeout=openai.Timeout(None, connect=CONNECT_SECONDS),
        )

    async def answer(self, row: Row) -> RowReply:
        """A server that is busy or has gone is waited for, until the timeout stops the run.

        So is one that fails every row. A failure counts against a row while others are answered.
        """
        retries = Retries(self._health, self._backoff)
        failures = 0  # The tries that count against the row.
        while True:
            retry_after = None
            try:
                reply = await self._post(row)
            except SendError as error:
                retry_after = error.failure.retry_after
                self._stop_if_hopeless(error.failure, retries.count + 1)
                if _is_unavailable(error.failure):
                    await retries.wait(error.failure.message, retry_after)
                    continue
                reply = remote_bodies.failed_row_reply(error.failure)
            # The run deals with a crash, by sending its rows again one at a time.
            is_final = reply.code in (WorkerError.code, JobCancelledError.code)
            if is_final or not _is_retryable(reply.status):
                self._health.note_answer()
                return reply
            if is_gateway_error(reply.status, reply.code) and reply.code != "timeout":
                patience, most_failures = math.inf, GATEWAY_TRIES
            else:
                patience, most_failures = min(self._timeout, ERROR_PATIENCE_SECONDS), ROW_TRIES
            if not retries.excuses(patience):
                failures += 1
                if failures >= most_failures:
                    return reply
            await retries.wait(f"HTTP {reply.status}: {reply.message!s:.500}", retry_after)

    async def complete(self, request: VisionRequest) -> Completion:
        return await read_stream(request, self._stream(request), self._pacer)

    async def _post(self, row: Row) -> RowReply:
        body = json.loads(row.body)
        asked = body.get("model") or None
        if isinstance(asked, str | None) and asked in self._renames:
            body["model"] = self._renames[asked]
        async with self._pacer.request() as in_flight:
            failure = None
            try:
                content = await self._client.post(
                    row.url.removeprefix("/v1"),
                    cast_to=bytes,
                    content=json.dumps(body).encode(),
                    options={"headers": ROW_HEADERS},
                )
            except openai.APIError as error:
                failure = self._failure_of(error)
            if failure is None or failure.status is not None:
                self._has_responded = True
            is_away = failure and (
                _is_unavailable(failure) or is_gateway_error(failure.status, failure.code)
            )
            if not is_away:  # An error of the server's own is progress too.
                self._pacer.note_progress(in_flight)
                self._progressed_at = time.monotonic()
            if failure:
                raise SendError(failure)
        return remote_bodies.read_row_reply(200, content)

    def _stop_if_hopeless(self, failure: SendFailure, tries: int) -> None:
        """Raises where no other row would fare better than the one that met this failure."""
        if failure.status in (401, 403):
            message = remote_bodies.failed_row_reply(failure).message
            raise InferryError(f"{self._url} refuses us: {message}")
        if isinstance(failure.cause, openai.APIConnectionError):
            problem = f"cannot reach {failure.message}"
            if tries > 1 and not self._has_responded:  # Most likely the address is wrong.
                raise InferryError(problem)
        elif failure.status in BUSY_STATUSES:
            problem = f"{self._url} stays busy: {remote_bodies.failed_row_reply(failure).message}"
        elif is_gateway_error(failure.status, failure.code):
            problem = f"{self._url} goes on answering {failure.message}"
        elif failure.status is None:
            problem = f"{self._url} does not answer"
        else:
            return
        if time.monotonic() - self._progressed_at >= self._timeout:
            raise InferryError(
                f"{problem}; after {self._timeout:g} s without progress, the run stops"
            )

    async def _stream(self, request: VisionRequest) -> AsyncGenerator[Chunk, None]:
        try:
            body = remote_bodies.chat_body(request, await self._server_info())
            stream = await self._client.chat.completions.create(**body, stream=True)
            async with stream:
                if "json" in stream.response.headers.get("content-type", ""):  # It cannot stream.
                    whole = json.loads(await stream.response.aread())
                    yield remote_bodies.read_chunk(whole, "message")
                    return
                async for event in stream:
                    yield remote_bodies.read_chunk(event.to_dict(warnings=False), "delta")
        except SendError:
            raise
        except Exception as error:  # In a stream, the SDK lets its HTTP library's errors through.
            raise SendError(self._failure_of(error)) from None

    async def _server_info(self) -> remote_bodies.ServerInfo:
        """Asks once whose server it is and, where no model was named, which one it serves."""
        if self._server:
            return self._server
        model = self._renames.get(None, "")
        try:
            first = (await self._client.models.list(timeout=CONNECT_SECONDS)).data[0]
            owner = str(first.owned_by)
            if not model and owner != "inferry":  # Ours picks a model that can see.
                model = first.id
        except (openai.APIStatusError, LookupError, TypeError, AttributeError) as error:
            owner = ""
            if getattr(error, "status_code", None) == 503:  # It still loads, so ask again later.
                return remote_bodies.ServerInfo(owner, model)
        self._server = remote_bodies.ServerInfo(owner, model)
        return self._server

    def _failure_of(self, error: Exception) -> SendFailure:
        if isinstance(error, openai.APIStatusError):
            said = error.body.get("message") if isinstance(error.body, dict) else error.body
            return SendFailure(
                str(error.code or "http_error"),
                f"HTTP {error.status_code}: {str(said or error.message)[:500]}",
                retryable=_is_retryable(error.status_code),
                retry_after=remote_bodies.read_retry_after(error.response.headers),
                status=error.status_code,
                cause=error,
            )
        is_connection_error = isinstance(error, openai.APIConnectionError)
        code = "connection_failed" if is_connection_error else "broken_reply"
        root = error.__cause__ or error
        return SendFailure(code, f"{self._url}: {str(root) or type(root).__name__}", cause=error)


def _is_retryable(status: int) -> bool:
    return status >= 500 or status in RETRYABLE_STATUSES


def _is_unavailable(failure: SendFailure) -> bool:
    """Whether the server is busy or gone, which says nothing about the request itself."""
    return isinstance(failure.cause, openai.APIConnectionError) or failure.status in BUSY_STATUSES


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        checks.refuse("url", "an address such as http://127.0.0.1:8642/v1", url)
    base = url.rstrip("/").removesuffix("/chat/completions")
    return base if parts.path.strip("/") else f"{base}/v1"
