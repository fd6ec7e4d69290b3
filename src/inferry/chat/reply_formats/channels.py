"""The shape of formats whose reply is a series of messages, each under a header."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

from inferry.chat import lark
from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions, Thinking
from inferry.chat.reply_formats.syntax import markup
from inferry.chat.reply_formats.syntax.calls import Call, PastCall
from inferry.chat.reply_formats.syntax.json_calls import JsonArguments
from inferry.chat.reply_formats.syntax.rules import Rules, either, text_without
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading, Sink
from inferry.core.chat import Tool

LONGEST_HEADER = 200


class Channel(NamedTuple):
    """What a message is for."""

    use: Literal["thinking", "text", "call"]
    tool: str = ""


class ChannelFormat(ReplyFormat):
    """A reply is messages: `start`, a header, a body and `end`. The prompt writes the first start.

    A reply that cannot think is one that continues a begun message, so it starts in a body.
    """

    start: str
    end: str
    header_ends: tuple[str, ...]
    thinking_header: str | None
    text_header: str
    preamble_header: str  # Of text that comes before calls.
    call_headers: tuple[str, ...]  # With `$name`. The first is the one that templates write.
    call: Call | None = None  # The body of a call, if it is not just the arguments as JSON.

    @abstractmethod
    def channel(self, header: str) -> Channel | None:
        """What a header, with its end, announces. None if it is no header."""

    @property
    def thinks(self) -> bool:
        return self.thinking_header is not None

    def resembles(self, reply: str) -> bool:
        wanted = markup.FIELD.sub(" ", self.call_headers[0]).split()
        return all(word in reply for word in wanted)

    def thinking_after(self, prompt: str) -> Thinking:
        return "optional"

    def spell_calls(self, calls: Sequence[PastCall]) -> str:
        messages = [
            markup.spell(self.call_headers[0], name=call.name)
            + (self.call.spell(call, index) if self.call else JsonArguments().spell(call))
            for index, call in enumerate(calls)
        ]
        return (self.end + self.start).join(messages)

    def markers(self, options: ReplyOptions) -> list[str]:
        headers = (self.thinking_header or "", self.text_header, *self.call_headers)
        markers = markup.tokens(self.start, self.end, *headers)
        return markers + self.call.tokens if self.call and options.tools else markers

    def read(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        if options.thinking == "never":
            yield from self._read_body(stream, options, stream.add_text)
        while not stream.finished and (yield from stream.peek()):
            only_thinking_so_far = stream.thinking_length == stream.position
            channel = yield from self._read_header(stream)
            if channel and channel.use == "call" and not options.tools:
                channel = Channel("thinking")  # Nobody can run it, and it is not for the user.
            if channel is None or channel.use == "call":
                if channel and (yield from self._read_call(stream, options, channel.tool)):
                    continue
                if stream.was_cut_here:
                    stream.drop_rest()
                stream.give_back(without=self.markers(options))
                yield from self._read_body(stream, options, stream.add_text)
            elif channel.use == "text":
                yield from self._read_body(stream, options, stream.add_text)
            else:
                if only_thinking_so_far:
                    stream.begin_thinking()
                closed = yield from self._read_body(stream, options, stream.add_reasoning)
                if only_thinking_so_far and closed:
                    stream.end_thinking()

    def _read_header(self, stream: ReplyStream) -> Reading[Channel | None]:
        """Reads up to a message's body. If there is no header, it reads only the start."""
        yield from stream.accept_words([self.start])
        for length in range(LONGEST_HEADER):
            if not (yield from stream.peek(length)):
                break
            header = stream.unread[: length + 1]
            if header.endswith(self.header_ends):
                channel = self.channel(header)
                if channel:
                    stream.advance(len(header))
                return channel
        return None

    def _read_body(self, stream: ReplyStream, options: ReplyOptions, sink: Sink) -> Reading[bool]:
        """Streams a message's text, without stray markers. Returns whether the message ended."""
        markers = {self.start, *markup.tokens(self.start, self.end, *self.header_ends)}
        markers |= set(markup.tokens(self.text_header))
        trim = not options.constrained and bool(self.end)
        while found := (yield from stream.copy_until(markers, sink, trim=trim)):
            if found == self.start:
                return True
            stream.advance(len(found))
            stream.commit()
            if found == self.end:
                return True
        stream.copy_last_words(sink)
        return False

    def _read_call(self, stream: ReplyStream, options: ReplyOptions, name: str) -> Reading[bool]:
        if self.call:
            if not (yield from self.call.read(stream, options.tools_by_name)):
                return False
        else:
            if not (yield from stream.sees(["{"])):
                return False
            stream.begin_call(name)
            if (yield from JsonArguments().read(stream, Tool(name))):
                stream.end_call()
        if not stream.finished:
            yield from self._read_body(stream, options, lambda surplus: None)
        return True

    def start_rule(self, options: ReplyOptions, has_answer: bool, rules: Rules) -> str:
        next_message = self.end + self.start
        free = text_without(markup.trigger(self.end or self.start))
        body_and_next = rules.markup(next_message, after=free)
        begun = options.thinking == "never"

        alternatives = []
        required = options.tool_choice.mode == "required" and options.tools
        if not required:
            header = "" if begun else rules.markup(self.text_header)
            text = lark.ANSWER if has_answer else rules.terminal(free)
            end = f"({rules.markup(self.end)})?" if rules.begins_with_token(self.end) else ""
            alternatives.append(f"{header} {text} {end}")
        if options.tools:
            text = rules.markup(next_message) if required or has_answer else body_and_next
            preamble = text if begun else f"({rules.markup(self.preamble_header)} {text})?"
            calls = [self._call_rule(tool, rules) for tool in options.callable_tools]
            call = rules.rule(either(calls))
            more = f"({rules.markup(next_message)} {call})*" if options.several_calls else ""
            alternatives.append(f"{preamble} {call} {more} ({rules.markup(self.end)})?")
        if begun:
            return either(alternatives)
        start = f"({rules.markup(self.start)})?" if rules.begins_with_token(self.start) else ""
        if self.thinking_header:
            start += f" ({rules.markup(self.thinking_header)} {body_and_next})?"
        return f"{start} {either(alternatives)}"

    def _call_rule(self, tool: Tool, rules: Rules) -> str:
        header = either([rules.markup(each, name=tool.name) for each in self.call_headers])
        return f"{header} {self.call.rule(tool, rules) if self.call else lark.json_arguments(tool)}"
