"""The shape that most formats share: thinking between two tags, then text, then marked calls."""

import copy
import re
from collections.abc import Callable, Sequence

from inferry.chat import lark
from inferry.chat.reply_formats.base import ReplyFormat, ReplyOptions, Thinking
from inferry.chat.reply_formats.syntax import markup
from inferry.chat.reply_formats.syntax.calls import CallList, PastCall
from inferry.chat.reply_formats.syntax.rules import GAP, Rules, either, text_without
from inferry.chat.reply_formats.syntax.thinking import THINK, ThinkingTags
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading

# What follows a call's opening where a sentence only speaks of it.
_PROSE = re.compile(r"[`'\".,)]| [a-z]")


class TaggedFormat(ReplyFormat):
    """A format whose replies may begin with a thinking block, and whose calls follow a marker.

    A subclass only describes its markup.
    """

    thinking: ThinkingTags | None = THINK
    calls: CallList
    variants: tuple[
        CallList, ...
    ] = ()  # Other ways that models write calls. They are never forced.
    text_opening = ""  # What may come before a reply's text.
    text_closings: tuple[str, ...] = ()  # What may come after it, in this order.
    thinks_after_gap = False  # White space may come before the thinking.
    result_opening: str | None = None  # A model that writes it is making a result up, and is ended.

    def resembles(self, reply: str) -> bool:
        return "".join(self.calls.first_words) in "".join(reply.split())

    def with_thinking(
        self, tags: ThinkingTags | None, is_token: Callable[[str], bool]
    ) -> "TaggedFormat":
        own = copy.copy(self)
        own.thinking = tags
        own.thinking_tokens = None
        # A guide can pass over thinking only from one token, the reply's first, to another.
        if tags and is_token(tags.opening) and is_token(tags.closing) and not self.thinks_after_gap:
            own.thinking_tokens = (tags.opening, tags.closing)
        return own

    def thinking_after(self, prompt: str) -> Thinking:
        prompt = prompt.rstrip()
        if self.thinking is None or prompt.endswith(self.thinking.closing):
            return "never"
        if self.text_opening and prompt.endswith(self.text_opening):
            return "never"
        return "open" if prompt.endswith(self.thinking.opening) else "optional"

    def spell_calls(self, calls: Sequence[PastCall]) -> str:
        return self.calls.spell(calls)

    def markers(self, options: ReplyOptions) -> list[str]:
        markers = markup.tokens(self.text_opening, *self.text_closings)
        if self.thinking and options.thinking != "never":
            markers += markup.tokens(self.thinking.opening, self.thinking.closing)
        if options.tools:
            markers += self._call_tokens + markup.tokens(self.result_opening or "")
        return markers

    @property
    def _call_tokens(self) -> list[str]:
        return [token for each in (self.calls, *self.variants) for token in each.tokens]

    @property
    def _triggers(self) -> list[str]:
        lists = (self.calls, *self.variants)
        return list(dict.fromkeys(each.trigger for each in lists if each.trigger))

    def read(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        thought = yield from self._read_thinking(stream, options)
        closings = yield from self.read_text_opening(stream, options, thought)
        strays = set(closings)
        triggers = []
        if options.tools:
            triggers = self._triggers
            yield from self.read_leading_calls(stream, options)
            if not options.constrained:
                strays |= {*self._call_tokens, *filter(None, [self.result_opening])}
        while not stream.finished:
            found = yield from stream.copy_until({*triggers, *strays}, stream.add_text)
            if found is None:
                stream.copy_last_words(stream.add_text)
                return
            if found in triggers:
                yield from self._read_calls(stream, options, found)
            else:
                stream.advance(len(found))
                stream.finished = found == self.result_opening
                if found in closings:
                    yield from stream.skip()

    def _read_thinking(self, stream: ReplyStream, options: ReplyOptions) -> Reading[bool]:
        """Reads the thinking block, if the reply begins with one or inside one."""
        if self.thinking is None or options.thinking == "never":
            return False
        opening, closing, _ = self.thinking
        opened = yield from stream.accept_words([opening])
        # Some models skip their thinking by writing only its end.
        if not (opened or options.thinking == "open" or (yield from stream.sees([closing]))):
            if stream.was_cut_here and len(stream.unread.strip()) > 1:
                stream.drop_rest()
            return False
        stream.begin_thinking()
        yield from stream.skip()
        if not (yield from stream.copy_until([closing], stream.add_reasoning)):
            stream.copy_last_words(stream.add_reasoning)
            return True
        stream.advance(len(closing))
        if not options.constrained:
            yield from stream.skip()
        stream.end_thinking()
        stream.commit()
        return True

    def read_text_opening(
        self, stream: ReplyStream, options: ReplyOptions, thought: bool
    ) -> Reading[Sequence[str]]:
        """Reads what comes before the text, and returns the markers to leave out of it."""
        if self.text_opening:
            if (yield from stream.accept_words([self.text_opening])):
                if not options.constrained:
                    yield from stream.skip()
                stream.commit()
            elif stream.was_cut_here:
                stream.drop_rest()
        return [markup.trigger(closing) for closing in self.text_closings]

    def read_leading_calls(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        """Reads calls that no marker announces, for a format that has such."""
        yield from ()

    def _read_calls(
        self, stream: ReplyStream, options: ReplyOptions, trigger: str
    ) -> Reading[None]:
        """Reads from a trigger on. If no call comes of it, the text is kept without its markers."""
        start = stream.position
        yield from stream.peek(len(trigger) + 1)
        is_prose = _PROSE.match(stream.unread, len(trigger)) is not None
        chosen = yield from self._list_at(stream, trigger)
        understood = yield from chosen.read(stream, options.tools_by_name)
        if stream.was_cut_here:
            stream.drop_rest()
        elif not understood:
            if stream.position == start:
                stream.advance(len(trigger))
            stream.give_back(without=[] if is_prose or options.constrained else self._call_tokens)

    def _list_at(self, stream: ReplyStream, trigger: str) -> Reading[CallList]:
        """Of the ways to write calls that share this trigger, the one whose opening fits best."""
        lists = [each for each in (self.calls, *self.variants) if each.trigger == trigger]
        for each in sorted(lists, key=lambda each: len(each.opening), reverse=True):
            if (yield from stream.sees(markup.words(each.opening))):
                return each
        return lists[0]

    def start_rule(self, options: ReplyOptions, has_answer: bool, rules: Rules) -> str:
        # Markup that is plain text needs no rule, since free text can spell it.
        lead, *closings = (
            f"({rules.markup(each)})?" if rules.begins_with_token(each) else ""
            for each in (self.text_opening, *self.text_closings)
        )
        trail = " ".join(closings)
        alternatives = []
        required = options.tool_choice.mode == "required" and options.tools
        if not required:
            text = lark.ANSWER if has_answer else rules.terminal(self.free_text())
            alternatives.append(f"{lead} {text} {trail}".strip())
        if options.tools:
            calls = self.calls.rule(options.callable_tools, options.several_calls, rules)
            opening = rules.markup(self.calls.opening)
            if has_answer and not required:  # White space could not be told from the answer's own.
                alternatives.append(f"{lead} {trail} {opening} {calls}")
            elif required:
                alternatives.append(f"{GAP} {lead} {trail} {opening} {calls}")
            else:
                alternatives += self.calls_after_text(lead, trail, calls, rules)
                alternatives += self._variants_after_text(lead, options, rules)
        reply = either(alternatives) if len(alternatives) > 1 else alternatives[0]
        return f"{self._thinking_rule(options, rules)} {reply}".strip()

    def free_text(self) -> str:
        """The expression, for a terminal, of a reply's text where it may also call."""
        return text_without(*self._triggers)

    def calls_after_text(self, lead: str, trail: str, calls: str, rules: Rules) -> list[str]:
        """The expressions of a reply that calls, where the model may also write text."""
        text = self.free_text()
        alternatives = [f"{lead} {rules.markup(self.calls.opening, after=text)} {calls}"]
        if trail.strip():
            opening = rules.markup(self.calls.opening)
            alternatives.append(f"{lead} {rules.terminal(text)} {trail} {opening} {calls}")
        return alternatives

    def _variants_after_text(self, lead: str, options: ReplyOptions, rules: Rules) -> list[str]:
        """A model that has begun a variant's trigger could not go back, so it may go on."""
        alternatives = []
        for variant in self.variants:
            if variant.trigger != self.calls.trigger:
                opening = rules.markup(variant.opening, after=self.free_text())
                calls = variant.rule(options.callable_tools, options.several_calls, rules)
                alternatives.append(f"{lead} {opening} {calls}")
        return alternatives

    def _thinking_rule(self, options: ReplyOptions, rules: Rules) -> str:
        if self.thinking is None or self.thinking_tokens or options.thinking == "never":
            return ""
        opening, closing, _ = self.thinking
        thought = rules.markup(closing, after=text_without(closing))
        if options.thinking == "open":
            return thought
        return f"({GAP if self.thinks_after_gap else ''} {rules.markup(opening)} {thought})?"
