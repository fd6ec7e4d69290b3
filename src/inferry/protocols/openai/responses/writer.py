"""From a job's updates to a response. A whole one is what its stream's last event would hold."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import msgspec

from inferry.core.errors import ContextLengthError
from inferry.core.events import ToolCallDelta, Update
from inferry.core.generation import TokenLogprob
from inferry.core.requests import GenerateRequest
from inferry.core.sampling import NO_LIMIT
from inferry.protocols.fields import Json
from inferry.protocols.openai.errors import describe_error
from inferry.protocols.openai.responses.body import AnyToolChoice, ResponsesBody, TextFormat
from inferry.protocols.openai.responses.output import (
    CallItem,
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from inferry.protocols.openai.responses.request import Translation, use_own_names
from inferry.protocols.openai.responses.tools import describe_tools
from inferry.protocols.results import describe_logprob
from inferry.service.job_state import JobState

ID_PREFIX = "resp"


class ResponseWriter:
    """The writer of one response.

    Use it once: call `whole`; or call `opening`, then `events` for each update, then `ending`.
    `save` stores the finished response before the client hears of it, and says whether it could.
    """

    def __init__(
        self,
        body: ResponsesBody,
        translation: Translation,
        job: JobState,
        save: Callable[[Json], bool] | None,
    ) -> None:
        self._job = job
        self._save = save
        self._toolbox = translation.toolbox
        self._settings = _settings(body, translation.request) | {"store": save is not None}
        self._caches_prompt = translation.request.cache_prompt
        self._summarizes = body.reasoning.summary_length is not None
        # With nothing stored, some clients send back only the reasoning that has this field.
        self._encodes_reasoning = not save or "reasoning.encrypted_content" in (body.include or [])
        self._items: list[OutputItem] = []  # Only the last is open.
        self._last_update = Update()
        self._numbers = itertools.count()
        self._reasoning_tokens = 0
        # The log probabilities of tokens that have given no text yet.
        self._unplaced: list[TokenLogprob] = []

    def whole(self) -> Json:
        for update in self._job.output.updates:
            self.events(update)
        response: Json = self.ending()[-1]["response"]
        return response

    def opening(self) -> list[Json]:
        response = self._response("in_progress")
        names = ("response.created", "response.in_progress")
        return self._numbered({"type": name, "response": response} for name in names)

    def keep_alive(self) -> list[Json]:
        """Only an event with data resets Codex's timer for a silent stream."""
        response = self._response("in_progress")
        return self._numbered([{"type": "response.in_progress", "response": response}])

    def events(self, update: Update) -> list[Json]:
        return self._numbered(self._add(update))

    def ending(self) -> list[Json]:
        """The last events. Ask for them only once the job has ended."""
        return self._numbered(self._end())

    def _numbered(self, events: Iterable[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    @property
    def _current(self) -> OutputItem | None:
        return self._items[-1] if self._items else None

    def _next_place(self) -> tuple[int, str]:
        """The next item's index, and the id of its response."""
        return len(self._items), self._job.id

    def _begin(self, item: OutputItem) -> Iterator[Json]:
        if self._current:
            yield from self._current.close("completed")
        self._items.append(item)
        yield from item.open()

    def _add(self, update: Update) -> Iterator[Json]:
        self._last_update = update
        self._reasoning_tokens += update.reasoning_tokens
        self._unplaced += [entry for entry in update.logprobs if entry.part == "text"]
        del self._unplaced[: update.reasoning_tokens]
        if update.reasoning:
            item = self._current
            if not isinstance(item, ReasoningItem):
                item = ReasoningItem(
                    *self._next_place(),
                    summarized=self._summarizes,
                    encoded=self._encodes_reasoning,
                )
                yield from self._begin(item)
            yield from item.add(update.reasoning)
        calls = update.tool_calls
        if calls and calls[0].id is None:  # Any text comes after the rest of the open call.
            yield from self._call(calls[0])
            calls = calls[1:]
        if update.text:
            # The tokens of a call before the text, or after it, are not the text's.
            if isinstance(self._current, CallItem):
                self._unplaced = _covering(update.text, self._unplaced[::-1])[::-1]
            elif calls:
                self._unplaced = _covering(update.text, self._unplaced)
            yield from self._say(update.text)
        for delta in calls:
            yield from self._call(delta)

    def _say(self, text: str) -> Iterator[Json]:
        item = self._current
        if not isinstance(item, MessageItem):
            item = MessageItem(*self._next_place())
            yield from self._begin(item)
        entries = self._unplaced
        self._unplaced = []
        if text or entries:
            yield item.add(text, list(map(describe_logprob, entries)))

    def _call(self, delta: ToolCallDelta) -> Iterator[Json]:
        if delta.id is not None:
            callee = self._toolbox.callee(delta.name or "")
            kind = CustomCallItem if callee.is_custom else FunctionCallItem
            yield from self._begin(kind(*self._next_place(), delta.id, callee))
        assert isinstance(self._current, CallItem)
        if delta.arguments:
            yield from self._current.add(delta.arguments)

    def _end(self) -> Iterator[Json]:
        failure = self._job.failure
        reason = self._last_update.finish_reason
        if failure:
            status = "failed"
        elif reason == "length":
            status = "incomplete"
        else:
            status = "completed"
        if isinstance(self._current, MessageItem) or not (self._items or failure):
            yield from self._say("")
        if item := self._current:
            cancelled = self._last_update.stop_reason == "cancelled"
            unfinished_call = isinstance(item, CallItem) and reason != "tool_calls"
            cut = status != "completed" or cancelled or unfinished_call
            yield from item.close("incomplete" if cut else "completed")
        response = self._response(status) | {
            "output": [item.describe() for item in self._items],
            "usage": self._usage(),
            "stop_reason": self._last_update.stop_reason,
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if failure:
            exception = failure.exception()
            use_own_names(exception)
            error = describe_error(exception)[1]["error"]
            # The specification has these fields flat, and the SDK raises only for the nested ones.
            yield error | {"type": "error", "error": error}
            code = failure.code if failure.code == ContextLengthError.code else "server_error"
            response["error"] = {"code": code, "message": error["message"]}
        if self._save:
            response["store"] = not failure and self._save(response)
        yield {"type": f"response.{status}", "response": response}

    def _response(self, status: str) -> Json:
        return {
            "id": self._job.id,
            "object": "response",
            "created_at": self._job.created,
            "model": self._job.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
        } | self._settings

    def _usage(self) -> Json:
        usage = self._job.output.usage()
        computed = usage.prompt_tokens - usage.cached_tokens if usage.completion_tokens else 0
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens,
                "cache_write_tokens": computed if self._caches_prompt else 0,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _covering(text: str, entries: list[TokenLogprob]) -> list[TokenLogprob]:
    """The first entries, as many as it takes to cover the text's length."""
    size = len(text.encode())
    starts = itertools.accumulate((len(entry.bytes) for entry in entries), initial=0)
    return [entry for entry, start in zip(entries, starts, strict=False) if start < size]


def _settings(body: ResponsesBody, request: GenerateRequest) -> Json:
    """What a response repeats of its request. What was left to the model's defaults is null."""
    form = body.text.format or TextFormat(type="text")
    if form.type == "json_schema" and form.name is None:
        form = msgspec.structs.replace(form, name="")
    max_tokens = request.sampling.max_tokens
    retention = body.prompt_cache_retention
    return {
        "instructions": body.instructions,
        "tools": describe_tools(body.tools or []),
        "tool_choice": _describe_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": msgspec.to_builtins(form)},
        "reasoning": {"effort": body.reasoning.effort, "summary": body.reasoning.summary_length},
        "max_output_tokens": None if max_tokens == NO_LIMIT else max_tokens,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "top_logprobs": request.logprobs,
        "metadata": body.metadata or {},
        "truncation": "disabled",
        "previous_response_id": body.previous_response_id,
        "prompt_cache_key": body.prompt_cache_key,
        "prompt_cache_retention": retention and retention.replace("-", "_"),
        "background": False,
    }


def _describe_choice(choice: AnyToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.type != "allowed_tools":
        return {"type": choice.type, "name": choice.name}
    tools = [{"type": tool.type, "name": tool.name} for tool in choice.tools]
    return {"type": choice.type, "mode": choice.mode, "tools": tools}
