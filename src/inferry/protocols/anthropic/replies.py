"""From a job's output to Anthropic's message, whole or as a stream of events."""

from collections.abc import Iterator
from itertools import takewhile

from inferry.core.events import ToolCallDelta, Update
from inferry.protocols.anthropic.bodies import MessagesBody
from inferry.protocols.anthropic.errors import error_body
from inferry.protocols.anthropic.signatures import signature_of
from inferry.protocols.base import StreamWriter
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json
from inferry.protocols.results import parsed_calls
from inferry.protocols.server_events import EVENT_STREAM, named_events
from inferry.service.job_state import JobState


def whole_message(body: MessagesBody, job: JobState) -> Json:
    choice = job.generation.choices[0]
    content = []
    if choice.reasoning:
        if _hides_thinking(body):
            content.append(_thinking_block("", signature_of(choice.reasoning)))
        else:
            content.append(_thinking_block(choice.reasoning, signature_of()))
    if choice.text:
        content.append(_text_block(choice.text))
    content += [_tool_use_block(*call) for call in parsed_calls(choice)]
    return _empty_message(job) | {"content": content} | _stop(body, job)


class MessageStream(StreamWriter):
    """A streamed message. Its blocks come one at a time, each closed before the next opens."""

    media_type = EVENT_STREAM

    def __init__(self, body: MessagesBody, job: JobState) -> None:
        self._body = body
        self._job = job
        self._index = -1  # Of the latest block.
        self._open_type: str | None = None
        self._hidden_thinking: list[str] = []  # Of the open block.

    def opening(self) -> bytes:
        return named_events([{"type": "message_start", "message": _empty_message(self._job)}])

    def write(self, update: Update) -> bytes:
        return named_events(self._events(update))

    def keep_alive(self) -> bytes:
        return named_events([{"type": "ping"}])

    def ending(self, error: ErrorDetails | None) -> bytes:
        if error:
            return named_events([error_body(error)])
        stop = _stop(self._body, self._job)
        totals = {"type": "message_delta", "delta": stop, "usage": _usage(self._job)}
        return named_events([*self._close(), totals, {"type": "message_stop"}])

    def _events(self, update: Update) -> Iterator[Json]:
        # The rest of the open call comes first, since any other block would close it.
        rest = list(takewhile(lambda call: call.id is None, update.tool_calls))
        yield from self._call_events(rest)
        if update.reasoning:
            if self._open_type != "thinking":
                yield from self._open(_thinking_block("", ""))
            if _hides_thinking(self._body):
                self._hidden_thinking.append(update.reasoning)
            else:
                yield self._delta("thinking_delta", thinking=update.reasoning)
        if update.text:
            if self._open_type != "text":
                yield from self._open(_text_block(""))
            yield self._delta("text_delta", text=update.text)
        yield from self._call_events(update.tool_calls[len(rest) :])

    def _call_events(self, calls: list[ToolCallDelta]) -> Iterator[Json]:
        for call in calls:
            if call.id is not None:
                yield from self._open(_tool_use_block(call.id, call.name or "", {}))
            if call.arguments:
                yield self._delta("input_json_delta", partial_json=call.arguments)

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open_type = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            signature = signature_of("".join(self._hidden_thinking))
            self._hidden_thinking = []
            yield self._delta("signature_delta", signature=signature)
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}
        self._open_type = None


def _hides_thinking(body: MessagesBody) -> bool:
    return body.thinking is not None and body.thinking.display == "omitted"


def _thinking_block(thinking: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": thinking, "signature": signature}


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_use_block(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _empty_message(job: JobState) -> Json:
    return {
        "id": job.id,
        "type": "message",
        "role": "assistant",
        "model": job.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(job),
    }


def _usage(job: JobState) -> Json:
    """The prompt's size is the sum of the three counts of input."""
    usage = job.output.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _stop(body: MessagesBody, job: JobState) -> Json:
    """Why the message ended."""
    generation = job.generation
    choice = generation.choices[0]
    sequence = None
    if job.ending == "cancelled":  # A call may be unfinished, so the client must run none.
        reason = "end_turn"
    elif choice.finish_reason == "length":
        reached_limit = generation.usage.completion_tokens == body.max_tokens
        reason = "max_tokens" if reached_limit else "model_context_window_exceeded"
    elif parsed_calls(choice):
        reason = "tool_use"
    elif choice.stop_reason in (body.stop_sequences or []):
        reason = "stop_sequence"
        sequence = choice.stop_reason
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": sequence}
