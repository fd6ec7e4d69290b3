"""OpenAI's streams, as server-sent events."""

from inferry.core.events import Update
from inferry.protocols.base import StreamWriter
from inferry.protocols.errors import ErrorDetails
from inferry.protocols.openai.errors import error_body
from inferry.protocols.openai.replies import ChoicesWriter
from inferry.protocols.openai.responses.writer import ResponseWriter
from inferry.protocols.server_events import EVENT_STREAM, data_event, named_events
from inferry.service.job_state import JobState


class EventStream(StreamWriter):
    """A stream that a comment line keeps open."""

    media_type = EVENT_STREAM

    def keep_alive(self) -> bytes:
        return b": waiting\n\n"


class ChunkStream(EventStream):
    """A streamed chat or completion: chunks, and then `[DONE]` or an error."""

    def __init__(self, job: JobState, writer: ChoicesWriter, with_usage: bool) -> None:
        self._job = job
        self._writer = writer
        self._with_usage = with_usage

    def write(self, update: Update) -> bytes:
        no_usage_yet = {"usage": None} if self._with_usage else {}
        return b"".join(data_event(chunk | no_usage_yet) for chunk in self._writer.chunks(update))

    def ending(self, error: ErrorDetails | None) -> bytes:
        if error:
            return data_event(error_body(*error))
        done = b"data: [DONE]\n\n"
        if self._with_usage:
            return data_event(self._writer.usage_chunk(self._job.output.usage())) + done
        return done


class ResponseStream(StreamWriter):
    """A streamed response: named events, of which the last holds the whole reply."""

    media_type = EVENT_STREAM

    def __init__(self, writer: ResponseWriter) -> None:
        self._writer = writer

    def opening(self) -> bytes:
        return named_events(self._writer.opening())

    def write(self, update: Update) -> bytes:
        return named_events(self._writer.events(update))

    def keep_alive(self) -> bytes:
        return named_events(self._writer.keep_alive())

    def ending(self, error: ErrorDetails | None) -> bytes:
        return named_events(self._writer.ending())  # It finds any error in the job.
