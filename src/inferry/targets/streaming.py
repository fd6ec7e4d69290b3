"""Reads a reply as it streams, so that a stall or a loop is noticed while it happens."""

import contextlib
from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager
from typing import NamedTuple

from inferry.chat.loop_guard import CONSTRAINED, LoopGuard
from inferry.system.spans import span
from inferry.targets.pacing import Pacer
from inferry.targets.records import Completion, SendError, TokenScore, VisionRequest


class Chunk(NamedTuple):
    """Some more of a reply."""

    text: str = ""
    scores: tuple[TokenScore, ...] = ()
    token_count: int = 0
    total_tokens: int | None = None  # Of the whole reply, where the server has counted them.
    finish_reason: str | None = None


async def read_stream(
    request: VisionRequest, chunks: AsyncGenerator[Chunk, None], pacer: Pacer
) -> Completion:
    """`chunks` sends the request when it is first read, and stops the model when it is closed."""
    completion = Completion()
    guard = LoopGuard(CONSTRAINED if request.regex or request.json_schema else None)
    try:
        async with pacer.request() as in_flight, contextlib.aclosing(chunks):
            with request_span(request) as attributes:
                async for chunk in chunks:
                    if chunk.token_count or chunk.finish_reason:
                        pacer.note_progress(in_flight)
                    _append(completion, chunk)
                    if guard.is_looping(chunk.text):
                        completion.finish_reason = "loop"
                        break
                attributes |= span_outcome(completion)
    except SendError as error:
        completion.failure = error.failure
    return completion


def request_span(request: VisionRequest) -> AbstractContextManager[dict[str, object]]:
    return span("request", attempt=request.attempt, temperature=request.temperature)


def span_outcome(completion: Completion) -> dict[str, object]:
    return {"tokens": completion.token_count, "finish_reason": completion.finish_reason}


def _append(completion: Completion, chunk: Chunk) -> None:
    completion.text += chunk.text
    completion.scores += chunk.scores
    if chunk.total_tokens:
        completion.token_count = chunk.total_tokens
    else:
        completion.token_count += chunk.token_count
    if chunk.finish_reason:
        completion.finish_reason = chunk.finish_reason
