"""OpenAI's streams, as server-sent events."""

from inferry.core.events import Update
from inferry.protocols.base import StreamWriter
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.fields import Json
from inferry.protocols.openai.errors import error_body
from inferry.protocols.openai.replies import ChoicesWriter
from inferry.protocols.openai.responses.writer import ResponseWriter
from inferry.service.job_state import JobState
from inferry.system.jsonl import encode_line

EVENT_STREAM = "text/event-stream"


def _event(value: Json) -> bytes:
    return b"data: " + encode_line(value) + b"\n\n"


def _named_events(events: list[Json]) -> bytes:
    return b"".join(f"event: {event['type']}\n".encode() + _event(event) for event in events)


class _EventStream(StreamWriter):
    media_type = EVENT_STREAM

    def keep_alive(self) -> bytes:
        return b": waiting\n\n"


class ChunkStream(_EventStream):
    """A streamed chat or completion: chunks, and then `[DONE]` or an error."""

    def __init__(self, job: JobState, writer: ChoicesWriter, with_usage: bool) -> None:
        self._job = job
        self._writer = writer
        self._with_usage = with_usage

    def write(self, update: Update) -> bytes:
        return b"".join(map(_event, self._writer.chunks(update)))

    def ending(self, error: ErrorDetails | None) -> bytes:
        if error:
            return _event(error_body(*error))
        done = b"data: [DONE]\n\n"
        if self._with_usage:
            return _event(self._writer.usage_chunk(self._job.output.usage())) + done
        return done


class ResponseStream(_EventStream):
    """A streamed response: named events, of which the last holds the whole reply."""

    def __init__(self, writer: ResponseWriter) -> None:
        self._writer = writer

    def opening(self) -> bytes:
        return _named_events(self._writer.opening())

    def write(self, update: Update) -> bytes:
        return _named_events(self._writer.events(update))

    def ending(self, error: ErrorDetails | None) -> bytes:
        return _named_events(self._writer.ending())  # It finds any error in the job.
