"""Takes one item through its tries."""

import asyncio
from typing import Any, NamedTuple

import msgspec

from inferry.batch import constraints, pictures
from inferry.batch.profile import Profile
from inferry.batch.records import Item, ItemError, Result
from inferry.chat.loop_guard import ends_in_loop
from inferry.core import checks
from inferry.core.chat import ImageInput
from inferry.core.errors import InferryError, JobCancelledError, OverloadedError, WorkerError
from inferry.media.images import image_input
from inferry.system.concurrency import Gate
from inferry.system.spans import span
from inferry.targets.base import Target
from inferry.targets.pacing import BUSY_STATUSES, Backoff
from inferry.targets.records import Completion, SendFailure, VisionRequest
from inferry.targets.retries import (
    ERROR_PATIENCE_SECONDS,
    Retries,
    TargetHealth,
    is_gateway_error,
    outage_backoff,
)

DECODED_AT_ONCE = 2
LONGEST_RETRY_AFTER = 600  # Seconds, unless the timeout is longer.
# A job that a crash or a forced unload has ended is sent again so many times. No more, since the
# item may be what crashes the worker, and someone may mean to cancel it.
RESENDS = 2


class CheckedItem(NamedTuple):
    """An item that has been validated, with the profile's defaults filled in."""

    item: Item
    prompt: str
    max_tokens: int
    check_reply: constraints.Check

    @classmethod
    def of(cls, item: Item, profile: Profile) -> "CheckedItem":
        if not isinstance(item, Item):
            checks.refuse("an item", "an inferry.batch.Item", item)
        prompt = profile.prompt(item.prompt_type) if item.prompt is None else item.prompt
        max_tokens = profile.settings.max_tokens if item.max_tokens is None else item.max_tokens
        return cls(
            item,
            checks.record("prompt", prompt, str),
            checks.integer("max_tokens", max_tokens, 1),
            constraints.check_for(item),
        )


class Runner:
    """Runs items on one connected target, and tries again those that fail or loop."""

    def __init__(self, target: Target, profile: Profile, outage_wait: float) -> None:
        self.target = target
        self.profile = profile
        self._settings = profile.settings
        self._outage_wait = outage_wait
        self._health = TargetHealth()
        self._decoding = Gate(DECODED_AT_ONCE)
        self._backoff = Backoff(
            profile.settings.retry_wait,
            longest_asked=max(profile.settings.timeout, LONGEST_RETRY_AFTER),
        )

    def with_profile(self, profile: Profile) -> "Runner":
        """A runner on the same target that prompts it by another profile."""
        return Runner(self.target, profile, self._outage_wait)

    async def run(self, checked: CheckedItem) -> Result:
        """Whatever goes wrong with the item is in its result."""
        try:
            async with self._decoding.hold():
                image = await asyncio.to_thread(self._prepare_image, checked.item)
        except InferryError as error:
            return _result(Completion(failure=SendFailure.of(error)), 0, checked.item)
        request = self._first_request(checked, image)
        while True:
            completion = await self._try(request)
            if completion.failure is None:
                with span("parse"):
                    _judge(completion, checked)
            if request.attempt > self._settings.retries or not _deserves_retry(completion):
                return _result(completion, request.attempt, checked.item)
            if failure := completion.failure:
                seconds = self._backoff.seconds(request.attempt, failure.retry_after)
                if failure.cause:  # A reply that only breaks its constraint is no news.
                    self._health.announce_wait(failure.message, seconds)
                await asyncio.sleep(seconds)
            request = self._next_request(request, has_looped=completion.failure is None)

    async def _try(self, request: VisionRequest) -> Completion:
        """Sends the request again, unchanged, for as long as the fault is the target's.

        A retry would be warmer, and so give another text than a run without the fault.
        """
        retries = Retries(self._health, outage_backoff(self._settings.timeout))
        resends = 0
        while True:
            completion = await self.target.complete(request)
            failure = completion.failure
            if failure is None:
                self._health.note_answer()
            if failure is None or not self._outage_wait:
                return completion
            if failure.code in (WorkerError.code, JobCancelledError.code):
                resends += 1
                if resends > RESENDS:
                    return completion
            elif not self._is_outage(failure, retries):
                return completion
            await retries.wait(failure.message, failure.retry_after)

    def _is_outage(self, failure: SendFailure, retries: Retries) -> bool:
        if not failure.retryable or failure.code == "timeout":  # That one has had its wait.
            return False
        if failure.status in BUSY_STATUSES or failure.code == OverloadedError.code:
            return retries.is_within(self._outage_wait)
        if failure.code == "connection_failed":  # Before any answer, the address may be wrong.
            return self._health.answers > 0 and retries.is_within(self._outage_wait)
        if is_gateway_error(failure.status, failure.code):
            return retries.excuses(self._outage_wait)
        return retries.excuses(min(self._outage_wait, ERROR_PATIENCE_SECONDS))

    def _prepare_image(self, item: Item) -> ImageInput | str:
        picture = pictures.scale(item.image, self._settings)
        if self.target.takes_pixels:
            return image_input(picture, self._settings.detail)
        return pictures.data_uri(picture, self._settings)

    def _first_request(self, checked: CheckedItem, image: ImageInput | str) -> VisionRequest:
        settings = self._settings
        item = checked.item
        return VisionRequest(
            image=image,
            detail=settings.detail,
            prompt=checked.prompt,
            max_tokens=checked.max_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            logprobs=settings.logprobs if item.logprobs is None else bool(item.logprobs),
            json_schema=item.json_schema,
            regex=item.regex,
            special_tokens=settings.special_tokens,
            cache_prompt=settings.cache_prompt,
        )

    def _next_request(self, failed: VisionRequest, *, has_looped: bool) -> VisionRequest:
        """Each retry is a step warmer, up to a limit. After a loop, top-p is wider too."""
        settings = self._settings
        warmer = round(settings.temperature + failed.attempt * settings.retry_temperature_step, 6)
        return msgspec.structs.replace(
            failed,
            attempt=failed.attempt + 1,
            temperature=max(settings.temperature, min(warmer, settings.retry_temperature_limit)),
            top_p=settings.loop_top_p if has_looped else failed.top_p,
        )


def _judge(completion: Completion, checked: CheckedItem) -> None:
    """Marks a reply that broke off, ends in a loop, or breaks its constraint."""
    reason = completion.finish_reason
    if reason == "loop":
        return
    if reason not in ("stop", "length"):
        ending = f"ended with {reason!r}" if reason else "broke off"
        completion.failure = SendFailure("broken_reply", f"the reply {ending}")
        return
    was_cut = reason == "length"
    is_constrained = bool(checked.item.regex or checked.item.json_schema)
    may_repeat = is_constrained and not was_cut  # A list of equal answers may be the right reply.
    if not may_repeat and ends_in_loop(completion.text, cut=was_cut):
        completion.finish_reason = "loop"
        return
    problem = checked.check_reply(completion.text)
    if problem:
        if was_cut:
            problem = f"it was cut at {checked.max_tokens} tokens, and {problem}"
        message = f"the reply breaks its constraint: {problem}"
        completion.failure = SendFailure("constraint_violated", message)


def _deserves_retry(completion: Completion) -> bool:
    if completion.failure:
        return completion.failure.retryable
    return completion.finish_reason == "loop"


def _result(completion: Completion, tries: int, item: Item) -> Result:
    finish_reason: Any = completion.finish_reason  # `_judge` has failed any that `Result` lacks.
    error = None
    if failure := completion.failure:
        finish_reason = "error"
        error = ItemError(failure.code, failure.message, failure.status, failure.cause)
    return Result(
        text=completion.text,
        token_count=completion.token_count,
        logprobs=completion.scores or None,
        finish_reason=finish_reason,
        tries=tries,
        error=error,
        metadata=item.metadata,
    )
