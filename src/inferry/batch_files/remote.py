"""Rows for any OpenAI-compatible server."""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import openai

from inferry.batch.pacing import BUSY_STATUSES, Pacer
from inferry.batch.remote import PASSING_STATUSES, base_url, open_client, seconds_to_wait
from inferry.batch_files.records import Reply, Row
from inferry.core.errors import InferryError, WorkerError
from inferry.protocols.openai.errors import error_body
from inferry.protocols.openai.fields import BACKGROUND_HEADER
from inferry.system.jsonl import encode_line

TRIES = 3  # For a failure of the server's that may be the row's own.
LONGEST_WAIT = 10


class RemoteTarget:
    """`models` renames the models that rows ask for. Its None is for rows that name none."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        models: Mapping[str | None, str],
        window: int,
        timeout: float,
    ) -> None:
        self._url, self._api_key, self._models = base_url(url), api_key, models
        self.window, self._timeout = window, timeout
        self._reached = False
        self._progressed_at = time.monotonic()

    def identity(self, name: str | None) -> str:
        return f"served: {self._models.get(name, name) or ''}"

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        self._pacer, self._progressed_at = Pacer(self.window, self._timeout), time.monotonic()
        async with open_client(self._url, self._api_key) as self._client:
            yield

    async def answer(self, row: Row) -> Reply:
        """A server that is busy, or has gone, is waited for until the timeout."""
        failures = 0
        for tries in itertools.count():
            try:
                reply, after = await self._send(row)
            except TimeoutError:
                reply = _failure(504, "timeout", f"no reply came in {self._timeout:g} s")
                self._check_patience(f"{self._url} does not answer")
                after = None
            except openai.APIConnectionError as error:
                cause = f"cannot reach {self._url}: {error.__cause__ or error}"
                if not self._reached and tries:
                    raise InferryError(cause) from None
                self._check_patience(cause)
                await asyncio.sleep(min(2**tries / 2, LONGEST_WAIT))
                continue
            if reply.status in (401, 403):
                raise InferryError(f"{self._url} refuses us: {reply.message}")
            if reply.status in BUSY_STATUSES:
                self._check_patience(f"{self._url} stays busy: {reply.message}")
            else:
                failures += 1
                passing = reply.status >= 500 or reply.status in PASSING_STATUSES
                if (
                    not passing
                    or failures == TRIES
                    or reply.code in (WorkerError.code, "cancelled")
                ):
                    return reply
            await asyncio.sleep(min(after or min(2**tries / 2, LONGEST_WAIT), self._timeout))
        raise AssertionError

    def _check_patience(self, cause: str) -> None:
        if time.monotonic() - self._progressed_at >= self._timeout:
            raise InferryError(
                f"{cause}; after {self._timeout:g} s without progress, the run stops"
            )

    async def _send(self, row: Row) -> tuple[Reply, float | None]:
        """The reply, and how long it asks us to wait."""
        body = json.loads(row.body)
        asked = body.get("model") or None
        if isinstance(asked, str | None) and asked in self._models:
            body["model"] = self._models[asked]
        async with self._pacer.flight() as flight:
            try:
                content = await self._client.post(
                    row.url.removeprefix("/v1"),
                    cast_to=bytes,
                    content=json.dumps(body).encode(),
                    options={
                        "headers": {BACKGROUND_HEADER: "true", "Content-Type": "application/json"}
                    },
                )
                reply, after = _read(200, content), None
            except openai.APIStatusError as error:
                reply = _read(error.status_code, error.response.content)
                after = seconds_to_wait(error.response.headers.get("retry-after"))
            self._reached = True
            if reply.status in BUSY_STATUSES:
                self._pacer.shrink(flight)
            else:
                flight.progressed()
                self._progressed_at = time.monotonic()
        return reply, after


def _read(status: int, content: bytes) -> Reply:
    try:
        body: Any = json.loads(content, parse_constant=lambda _: None)
        line = encode_line(body)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        shown = content[:200].decode(errors="replace")
        return _failure(502 if status == 200 else status, "broken_reply", f"HTTP {status}: {shown}")
    if status == 200:
        choices = body.get("choices")
        for choice in choices if isinstance(choices, list) else ():
            if isinstance(choice, dict) and choice.get("stop_reason") == "cancelled":
                return _failure(409, "cancelled", "the job was cancelled")
        return Reply(status, line, str(body.get("id") or ""))
    said = body["error"] if isinstance(body.get("error"), dict) else body
    message = said.get("message") or said.get("error") or said.get("detail") or f"HTTP {status}"
    return Reply(status, line, "", str(said.get("code") or "http_error"), str(message))


def _failure(status: int, code: str, message: str) -> Reply:
    return Reply(status, encode_line(error_body(status, code, message)), "", code, message)
