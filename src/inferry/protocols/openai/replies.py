"""From results and updates to OpenAI's replies and stream chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from inferry.core.events import ToolCallDelta, Update
from inferry.core.generation import Choice, Generation, TokenLogprob, Usage
from inferry.core.requests import GenerateRequest
from inferry.protocols.fields import Json
from inferry.protocols.results import describe_logprob, encoded, spell_token


def _usage(usage: Usage) -> Json:
    counts: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.drafted_tokens:
        # OpenAI's `rejected_prediction_tokens` are a part of `completion_tokens`, and a client may
        # subtract them. Ours are not, so they go by another name.
        counts["completion_tokens_details"] = {
            "accepted_prediction_tokens": usage.accepted_tokens,
            "rejected_prediction_tokens": 0,
            "drafted_tokens": usage.drafted_tokens,
        }
    return counts


class ChoicesWriter(ABC):
    """The writer of one chat's or completion's reply, whole or in chunks."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerateRequest, job_id: str, model: str, created: int) -> None:
        self._with_logprobs = request.logprobs is not None
        self._echo = request.echo
        self._head = {"id": job_id, "created": created, "model": model}

    def whole(self, generation: Generation) -> Json:
        choices = [
            {"index": index} | self._choice(index, choice) | _ending(choice)
            for index, choice in enumerate(generation.choices)
        ]
        body = {"object": self.whole_object, "choices": choices, "usage": _usage(generation.usage)}
        return self._head | body

    def chunks(self, update: Update) -> Iterator[Json]:
        if update.finish_reason == "error":  # An error event follows.
            return
        for part in self._parts(update):
            choice = {"index": update.choice, "logprobs": None, "finish_reason": None} | part
            yield self._head | {"object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self, usage: Usage) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": _usage(usage)}

    @abstractmethod
    def _choice(self, index: int, choice: Choice) -> Json:
        """One choice's own fields in a whole reply."""

    @abstractmethod
    def _parts(self, update: Update) -> Iterator[Json]:
        """One choice's own fields in each of the chunks that an update makes."""


def _ending(output: Choice | Update) -> Json:
    return {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, request: GenerateRequest, job_id: str, model: str, created: int) -> None:
        super().__init__(request, job_id, model, created)
        self._opened: set[int] = set()  # The choices whose role has been sent.

    def _choice(self, index: int, choice: Choice) -> Json:
        message = choice.message | {"refusal": None}
        if choice.tool_calls and not choice.text:
            message["content"] = None
        return {"message": message, "logprobs": self._logprobs(choice.logprobs)}

    def _parts(self, update: Update) -> Iterator[Json]:
        if update.choice not in self._opened:
            self._opened.add(update.choice)
            yield {"delta": {"role": "assistant", "content": ""}}
        fields = {
            "reasoning_content": update.reasoning,
            "content": update.text,
            "tool_calls": [_call_delta(delta) for delta in update.tool_calls],
        }
        delta = {name: value for name, value in fields.items() if value}
        logprobs = self._logprobs(update.logprobs)
        if delta or (logprobs and logprobs["content"]):
            yield {"delta": delta, "logprobs": logprobs}
        if update.finish_reason:
            yield {"delta": {}} | _ending(update)

    def _logprobs(self, entries: list[TokenLogprob]) -> Json | None:
        content = [describe_logprob(entry) for entry in entries if entry.part == "text"]
        return {"content": content, "refusal": None} if self._with_logprobs else None


def _call_delta(delta: ToolCallDelta) -> Json:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: GenerateRequest, job_id: str, model: str, created: int) -> None:
        super().__init__(request, job_id, model, created)
        self._echoed: dict[int, int] = {}  # The length of each choice's echoed prompt.

    def _parts(self, update: Update) -> Iterator[Json]:
        part = self._choice(update.choice, update)
        if update.finish_reason:
            part |= _ending(update)
        yield part

    def _choice(self, index: int, choice: Choice | Update) -> Json:
        text = choice.prompt_text + choice.text
        if not self._with_logprobs:
            return {"text": text, "logprobs": None}
        shift = self._echoed.setdefault(index, len(choice.prompt_text))
        # Evaluations echo, and count back from the end: for them every sampled token has an entry.
        sampled = [entry for entry in choice.logprobs if self._echo or entry.part != "stop"]
        entries = choice.prompt_logprobs + sampled
        offsets = [entry.offset for entry in choice.prompt_logprobs]
        logprobs = {
            "tokens": [spell_token(entry.bytes) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [encoded(_top_by_spelling(entry)) for entry in entries],
            "text_offset": offsets + [shift + entry.offset for entry in sampled],
        }
        return {"text": text, "logprobs": logprobs}


def _top_by_spelling(entry: TokenLogprob) -> dict[str, float] | None:
    """The alternatives and the token itself. Of two that print alike, the likelier stays."""
    if entry.logprob is None:
        return None
    top: dict[str, float] = {}
    for alternative in entry.top:
        top.setdefault(spell_token(alternative.bytes), alternative.logprob)
    top.setdefault(spell_token(entry.bytes), entry.logprob)
    return top
