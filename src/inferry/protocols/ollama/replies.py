"""From a job's output to Ollama's replies, whole or as lines of JSON."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from inferry.core.events import Update
from inferry.core.generation import TokenLogprob
from inferry.protocols.base import StreamWriter
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json
from inferry.protocols.results import ParsedCall, describe_logprob, parsed_calls, timestamp
from inferry.service.job_state import JobState
from inferry.system.jsonl import encode_line

JSON_LINES = "application/x-ndjson"


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def error_body(error: ErrorDetails) -> Json:
    return {"error": error.message}


class ReplyShape(ABC):
    """Where one route puts a reply's text. The other fields are the same for both routes."""

    def __init__(self, model: str) -> None:
        self._model = model

    def line(self, text: str = "", thinking: str = "", calls: Sequence[ParsedCall] = ()) -> Json:
        head = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        return head | self._said(text, thinking, calls)

    @abstractmethod
    def _said(self, text: str, thinking: str, calls: Sequence[ParsedCall]) -> Json: ...


class ChatShape(ReplyShape):
    """/api/chat gives a message."""

    def _said(self, text: str, thinking: str, calls: Sequence[ParsedCall]) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if thinking:
            message["thinking"] = thinking
        if calls:
            message["tool_calls"] = [_describe_call(*entry) for entry in enumerate(calls)]
        return {"message": message}


class GenerateShape(ReplyShape):
    """/api/generate gives bare text."""

    def _said(self, text: str, thinking: str, calls: Sequence[ParsedCall]) -> Json:
        return {"response": text, "thinking": thinking} if thinking else {"response": text}


def whole_reply(shape: ReplyShape, job: JobState) -> Json:
    choice = job.generation.choices[0]
    said = shape.line(choice.text, choice.reasoning, parsed_calls(choice))
    return said | _logprobs(choice.logprobs) | _done(job)


class LineStream(StreamWriter):
    """A streamed reply. Clients take no part of a call, so the calls come whole, near the end."""

    media_type = JSON_LINES

    def __init__(self, shape: ReplyShape, job: JobState) -> None:
        self._shape = shape
        self._job = job

    def write(self, update: Update) -> bytes:
        logprobs = _logprobs(update.logprobs)
        if update.text or update.reasoning or logprobs:
            return as_line(self._shape.line(update.text, update.reasoning) | logprobs)
        return b""

    def keep_alive(self) -> bytes:
        """Clients parse every line, so it can be neither blank nor a comment."""
        return as_line(self._shape.line())

    def ending(self, error: ErrorDetails | None) -> bytes:
        if error:
            return as_line(error_body(error))
        last = as_line(self._shape.line() | _done(self._job))
        if calls := parsed_calls(self._job.generation.choices[0]):
            return as_line(self._shape.line(calls=calls)) + last
        return last


def as_line(value: Json) -> bytes:
    return encode_line(value) + b"\n"


def _describe_call(index: int, call: ParsedCall) -> Json:
    function = {"index": index, "name": call.name, "arguments": call.arguments}
    return {"id": call.id, "function": function}


def _logprobs(entries: list[TokenLogprob]) -> Json:
    described = [describe_logprob(entry) for entry in entries if entry.part == "text"]
    return {"logprobs": described} if described else {}


def _done(job: JobState) -> Json:
    generation = job.generation
    timings = generation.timings
    # All that came before the prefill: any load, and the wait in the queue.
    waited = max(0.0, timings.total - timings.prefill - timings.decode)
    return {
        "done": True,
        "done_reason": "length" if generation.finish_reason == "length" else "stop",
        "total_duration": nanoseconds(timings.total),
        "load_duration": nanoseconds(waited),
        "prompt_eval_count": generation.usage.prompt_tokens,
        "prompt_eval_duration": nanoseconds(timings.prefill),
        "eval_count": generation.usage.completion_tokens,
        "eval_duration": nanoseconds(timings.decode),
    }
