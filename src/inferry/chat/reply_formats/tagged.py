"""The shape that most formats share: thinking between two tags, then text, then marked calls."""

from abc import abstractmethod
from collections.abc import Callable

from inferry.chat import lark
from inferry.chat.messages import Json
from inferry.chat.reply_formats import spelling
from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions, Thinking
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading
from inferry.chat.template import ChatTemplate


class TaggedFormat(ReplyFormat):
    """A format whose replies may begin with a thinking block, and whose calls follow a marker.

    A subclass names the markers, and says how the calls are read, enforced and spelled.
    """

    thinking_tokens: tuple[str, str] = ("<think>", "</think>")
    call_opening: str
    inner_markers: tuple[str, ...] = ()  # Those that come within or after the calls.

    @abstractmethod
    def read_calls(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        """Reads what follows `call_opening`. Whatever it does not commit becomes plain text."""

    @abstractmethod
    def call_rules(self, options: ReplyOptions, special: lark.SpecialTokens) -> list[str]:
        """Lark rules that define `calls`, which is all that follows the first `call_opening`."""

    @abstractmethod
    def spell_calls(self, calls: list[spelling.PastCall]) -> str:
        """The calls of one message, as the model would write them."""

    def template_inputs(
        self, messages: list[Json], tools: list[Json], template: ChatTemplate
    ) -> tuple[list[Json], list[Json]]:
        if not template.mentions("tool_calls"):
            messages = spelling.spell_history(messages, self.spell_calls, template)
        if tools and not template.takes_tools:
            messages = spelling.spell_tools(messages, tools, self.spell_calls, template)
        return messages, tools

    def thinking_after(self, prompt: str, knows: Callable[[str], bool]) -> Thinking:
        opening, closing = self.thinking_tokens
        prompt = prompt.rstrip()
        if not knows(opening) or prompt.endswith(closing):
            return "never"
        return "open" if prompt.endswith(opening) else "optional"

    def markers(self, options: ReplyOptions) -> list[str]:
        markers: list[str] = []
        if options.thinking != "never":
            markers += self.thinking_tokens
        if options.tools:
            markers += [self.call_opening, *self.inner_markers]
        return markers

    def read(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        if options.thinking != "never":
            yield from self.read_thinking(stream, options)
        if not options.tools:
            stream.give_back()
            yield from stream.copy_rest(stream.add_text)
            return
        yield from stream.skip()  # White space before the first call is no text.
        yield from self.read_leading_calls(stream, options)
        stream.give_back()
        while not stream.finished:
            if not (yield from stream.copy_until(self.call_opening, stream.add_text)):
                return
            yield from self.read_calls(stream, options)
            stream.give_back()

    def read_thinking(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        """Reads the thinking block, if the reply begins with one or inside one."""
        opening, closing = self.thinking_tokens
        yield from stream.skip()
        opened = yield from stream.accept(opening)
        if not opened and options.thinking != "open":
            return
        stream.begin_thinking()
        yield from stream.skip()
        closed = yield from stream.copy_until(closing, stream.add_reasoning)
        if not options.guided:
            yield from stream.skip()
        if closed:
            stream.end_thinking()
        stream.commit()

    def read_leading_calls(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        """Reads the calls that come before any text, if there are some."""
        if (yield from stream.accept(self.call_opening)):
            yield from self.read_calls(stream, options)

    def grammar(
        self, options: ReplyOptions, answer: str | None, special: lark.SpecialTokens
    ) -> str:
        if answer is not None and not options.tools:
            return answer
        rules = self.start_rules(options, answer is not None, special)
        return lark.combine(rules + self.call_rules(options, special), answer)

    def start_rules(
        self, options: ReplyOptions, has_answer: bool, special: lark.SpecialTokens
    ) -> list[str]:
        """Lark rules that define `start`, which says whether text or calls may come."""
        opening = lark.marker(self.call_opening, special)
        if options.tool_choice.mode == "required":
            return [f"start: {opening} calls"]
        if has_answer:
            return [f"start: {opening} calls | {lark.ANSWER}"]
        text = f"TEXT: {lark.ANY_TEXT}"
        if special(self.call_opening) is not None:  # No text can spell a special token.
            return [f"start: TEXT ({opening} calls)?", text]
        return ["start: TEXT | before calls", f"before[lazy]: TEXT {opening}", text]
