"""Takes one item through its tries."""

import asyncio
import contextlib
import dataclasses
from typing import Any, NamedTuple

from inferry.batch import constraints, pictures
from inferry.batch.pacing import BUSY_STATUSES, Flight, Pacer
from inferry.batch.profile import Profile
from inferry.batch.records import Item, ItemError, Result, TokenScore
from inferry.batch.transport import Attempt, AttemptError, Transport
from inferry.chat.loop_guard import CONSTRAINED, LoopGuard, ends_in_loop
from inferry.core import checks
from inferry.core.errors import InferryError
from inferry.core.spans import span

DECODED_AT_ONCE = 2


class Order(NamedTuple):
    """An item that has been checked."""

    item: Item
    prompt: str
    max_tokens: int
    check: constraints.Check

    @classmethod
    def of(cls, item: Item, profile: Profile) -> "Order":
        if not isinstance(item, Item):
            checks.refuse("an item", "an inferry.batch.Item", item)
        prompt = profile.prompt(item.prompt_type) if item.prompt is None else item.prompt
        limit = profile.settings.max_tokens if item.max_tokens is None else item.max_tokens
        prompt, limit = checks.record("prompt", prompt, str), checks.integer("max_tokens", limit, 1)
        return cls(item, prompt, limit, constraints.check_for(item))


@dataclasses.dataclass
class _Reply:
    text: str = ""
    scores: list[TokenScore] = dataclasses.field(default_factory=list)
    tokens: int = 0
    finish_reason: Any = None
    failure: AttemptError | None = None


class Runner:
    """Its items share one connection and one window of requests."""

    def __init__(self, transport: Transport, profile: Profile) -> None:
        self.profile = profile
        self._transport, self._settings = transport, profile.settings
        self._pacer = Pacer(profile.settings.concurrency, profile.settings.timeout)
        self._decoding = asyncio.Semaphore(DECODED_AT_ONCE)

    async def run(self, order: Order) -> Result:
        """Whatever goes wrong is in the result."""
        settings, item = self._settings, order.item
        try:
            async with self._decoding:
                image = await asyncio.to_thread(
                    lambda: self._transport.prepare(pictures.scale(item.image, settings))
                )
        except InferryError as error:
            unread = AttemptError(ItemError(error.code, str(error), cause=error))
            return _result(_Reply(failure=unread), 0, item)
        attempt = Attempt(
            image,
            order.prompt,
            order.max_tokens,
            settings.temperature,
            settings.top_p,
            settings.logprobs if item.logprobs is None else bool(item.logprobs),
            item.json_schema,
            item.regex,
        )
        for tries in range(1, settings.retries + 2):
            reply = await self._try(attempt, order, tries)
            again = reply.failure.retry if reply.failure else reply.finish_reason == "loop"
            if not again or tries > settings.retries:
                break
            warmer = round(settings.temperature + tries * settings.retry_temperature_step, 6)
            warmer = max(settings.temperature, min(warmer, settings.retry_temperature_limit))
            attempt = attempt._replace(temperature=warmer)
            if reply.failure is None:
                attempt = attempt._replace(top_p=settings.loop_top_p)
            elif reply.failure.after is None:
                await asyncio.sleep(settings.retry_wait * tries)
            else:
                await asyncio.sleep(min(reply.failure.after, max(settings.timeout, 600)))
        return _result(reply, tries, item)

    async def _try(self, attempt: Attempt, order: Order, number: int) -> _Reply:
        reply = _Reply()
        try:
            async with self._pacer.flight() as flight:
                with span("request", attempt=number, temperature=attempt.temperature) as attributes:
                    await self._read(attempt, flight, reply)
                    attributes |= {"tokens": reply.tokens, "finish_reason": reply.finish_reason}
        except TimeoutError as error:
            stalled = f"the server made no progress for {self._settings.timeout:g} s"
            reply.failure = AttemptError(ItemError("timeout", stalled, cause=error))
        except AttemptError as error:
            reply.failure = error
            if error.error.status in BUSY_STATUSES or error.after is not None:
                self._pacer.shrink(flight)
        else:
            with span("parse"):
                _judge(reply, order)
        return reply

    async def _read(self, attempt: Attempt, flight: Flight, reply: _Reply) -> None:
        guard = LoopGuard(CONSTRAINED if attempt.regex or attempt.json_schema else None)
        async with contextlib.aclosing(self._transport.stream(attempt)) as pieces:
            async for piece in pieces:
                if piece.tokens or piece.finish_reason:
                    flight.progressed()
                reply.text += piece.text
                reply.scores += piece.scores
                reply.tokens = piece.total_tokens or reply.tokens + piece.tokens
                reply.finish_reason = piece.finish_reason or reply.finish_reason
                if guard.is_looping(piece.text):
                    reply.finish_reason = "loop"
                    return


def _judge(reply: _Reply, order: Order) -> None:
    reason, constrained = reply.finish_reason, order.item.regex or order.item.json_schema
    if reason not in ("stop", "length", "loop"):
        ended = f"ended with {reason!r}" if reason else "broke off"
        reply.failure = AttemptError(ItemError("broken_reply", f"the reply {ended}"))
    elif reason == "loop":
        return
    elif not (constrained and reason == "stop") and ends_in_loop(
        reply.text, cut=reason == "length"
    ):
        reply.finish_reason = "loop"
    elif problem := order.check(reply.text):
        if reason == "length":
            problem = f"it was cut at {order.max_tokens} tokens, and {problem}"
        failure = ItemError("constraint_violated", f"the reply breaks its constraint: {problem}")
        reply.failure = AttemptError(failure)


def _result(reply: _Reply, tries: int, item: Item) -> Result:
    return Result(
        text=reply.text,
        token_count=reply.tokens,
        logprobs=reply.scores or None,
        finish_reason="error" if reply.failure else reply.finish_reason,
        tries=tries,
        error=reply.failure.error if reply.failure else None,
        metadata=item.metadata,
    )
