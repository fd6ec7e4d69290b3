"""What we say to an OpenAI-compatible server, and how we read its answers.

Servers differ in their extensions and their error shapes, so reading is tolerant.
"""

import contextlib
import email.utils
import json
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import openai

from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json
from inferry.system.jsonl import encode_line
from inferry.targets import gbnf
from inferry.targets.records import (
    CANCELLED,
    RowReply,
    SendError,
    SendFailure,
    TokenScore,
    VisionRequest,
)
from inferry.targets.streaming import Chunk


class ServerInfo(NamedTuple):
    """What a server's list of models tells about it."""

    owner: str  # Such as "vllm" or "llamacpp". It is empty where the server does not say.
    model: str  # The name to ask for. If it is empty, the server chooses.


def chat_body(request: VisionRequest, server: ServerInfo) -> Json:
    """The arguments of the SDK's `chat.completions.create`."""
    image = {"url": request.image}
    if request.detail != "auto":
        image["detail"] = request.detail
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": request.prompt}]
    extra: Json = {}
    if server.owner == "inferry":  # Its default depends on the model.
        extra["skip_special_tokens"] = not request.special_tokens
    elif request.special_tokens and server.owner != "openai":
        extra["skip_special_tokens"] = False
    if request.json_schema is not None:
        schema = {"name": "reply", "schema": request.json_schema}
        extra["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.regex is not None:
        if server.owner != "llamacpp":
            extra["structured_outputs"] = {"regex": request.regex}
        elif grammar := gbnf.from_regex(request.regex):
            extra["grammar"] = grammar
    return {
        "model": server.model,
        "messages": [{"role": "user", "content": parts}],
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "logprobs": request.logprobs,
        "stream_options": {"include_usage": True},
        "extra_body": extra,
    }


def read_chunk(event: Json, field: str) -> Chunk:
    """`field` is "delta" for an event of a stream, and "message" for a whole chat completion."""
    total_tokens = (event.get("usage") or {}).get("completion_tokens")
    if not event.get("choices"):
        return Chunk(total_tokens=total_tokens)
    choice = event["choices"][0]
    if _was_cancelled(choice):
        raise SendError(CANCELLED)
    message = choice.get(field) or {}
    text = message.get("content") or ""
    entries = (choice.get("logprobs") or {}).get("content") or []
    scores = tuple(_read_score(entry) for entry in entries if entry.get("logprob") is not None)
    token_count = len(scores)
    if not scores and (text or message.get("reasoning_content") or message.get("reasoning")):
        token_count = 1  # Servers send an event for each token.
    return Chunk(text, scores, token_count, total_tokens, choice.get("finish_reason"))


def _read_score(entry: Json) -> TokenScore:
    token = bytes(entry.get("bytes") or entry["token"].encode())
    return TokenScore(token, min(0, float(entry["logprob"])))


def _was_cancelled(choice: object) -> bool:
    return isinstance(choice, dict) and choice.get("stop_reason") == "cancelled"


def read_row_reply(status: int, content: bytes) -> RowReply:
    try:
        body: Any = json.loads(content, parse_constant=lambda _: None)
        line = encode_line(body)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        message = f"HTTP {status}: {content[:200].decode(errors='replace')}"
        return _error_reply(502 if status == 200 else status, "broken_reply", message)
    if status == 200:
        choices = body.get("choices")
        if isinstance(choices, list) and any(map(_was_cancelled, choices)):
            return _error_reply(409, CANCELLED.code, CANCELLED.message)
        return RowReply(status, line, str(body.get("id") or ""))
    error = body["error"] if isinstance(body.get("error"), dict) else body
    said = error.get("message") or error.get("error") or error.get("detail") or f"HTTP {status}"
    return RowReply(status, line, "", str(error.get("code") or "http_error"), str(said))


def failed_row_reply(failure: SendFailure) -> RowReply:
    """The server's own error, where it sent one. Otherwise it has not answered in time."""
    if isinstance(failure.cause, openai.APIStatusError):
        return read_row_reply(failure.cause.status_code, failure.cause.response.content)
    return _error_reply(504, failure.code, failure.message)


def _error_reply(status: int, code: str, message: str) -> RowReply:
    return RowReply.of_details(ErrorDetails(status, code, message))


def read_retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds to wait. The header holds either a number of them, or a date."""
    value = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        seconds = float(value)
        return max(0.0, seconds) if math.isfinite(seconds) else None
    with contextlib.suppress(TypeError, ValueError):
        date = email.utils.parsedate_to_datetime(value)
        return max(0.0, date.timestamp() - time.time())
    return None
