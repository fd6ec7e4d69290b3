"""Splits a reply into thinking, text and tool calls while it streams."""

from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions
from inferry.chat.reply_stream import Parsed, ReplyStream


class ReplyParser:
    """Runs a reply format over one reply's text, a piece at a time.

    Streamed and whole replies both go through it, and its result does not depend on where the text
    was cut. With no format, as for a plain completion, the whole reply is text.
    """

    def __init__(self, reply_format: ReplyFormat | None, options: ReplyOptions) -> None:
        if reply_format is None:
            self._stream = ReplyStream(str, parallel_calls=False)
            self._reading = self._stream.copy_rest(self._stream.add_text)
        else:
            parallel = options.tool_choice.parallel
            self._stream = ReplyStream(reply_format.call_id, parallel_calls=parallel)
            self._reading = reply_format.read(self._stream, options)

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> None:
        """With `last`, `cut` says that a limit or a stop string ended the reply."""
        self._stream.feed(text, last=last, cut=cut)
        next(self._reading, None)

    def take(self) -> Parsed:
        """What has been parsed since the last time."""
        return self._stream.take_parsed()

    @property
    def finished(self) -> bool:
        """Whether the reply must end, as it must once it has made the one call that it may make."""
        return self._stream.finished

    @property
    def has_whole_calls(self) -> bool:
        """Whether there are calls, none of which is cut short."""
        return self._stream.call_count > 0 and not self._stream.call_is_open

    @property
    def thinking_length(self) -> float:
        """How many of the first characters are thinking; infinite while the thinking goes on."""
        return self._stream.thinking_length
