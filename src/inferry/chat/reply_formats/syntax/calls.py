"""The shapes of calls: a list of them, one call, and one call's arguments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from inferry.chat.reply_formats.syntax import markup
from inferry.chat.reply_formats.syntax.rules import GAP, Rules, either
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading
from inferry.core.chat import Tool

Tools = Mapping[str, Tool]  # By name.


class PastCall(NamedTuple):
    """A tool call from earlier in the conversation."""

    name: str
    arguments: Any  # Parsed JSON, usually a dict; or the text itself, where that is not valid JSON.
    id: str = "a1b2c3d4e"

    @property
    def members(self) -> dict[str, Any]:
        """The arguments, for a syntax that can only write keys and values."""
        return self.arguments if isinstance(self.arguments, dict) else {"input": self.arguments}


class Arguments(ABC):
    """How a call's arguments are written."""

    opening: str  # The markup that they begin with.
    may_be_absent = False  # Nothing is written for a call without arguments.

    @property
    def tokens(self) -> list[str]:
        return []

    @abstractmethod
    def read(self, stream: ReplyStream, tool: Tool) -> Reading[bool]:
        """Reports them to the stream as JSON text. Returns whether they were whole."""

    @abstractmethod
    def rule(self, tool: Tool, rules: Rules) -> str:
        """The expression of arguments that fit the tool's schema."""

    @abstractmethod
    def spell(self, call: PastCall) -> str: ...


class Call(ABC):
    """How one call is written."""

    head: str  # The markup that it begins with.

    @property
    @abstractmethod
    def tokens(self) -> list[str]: ...

    @abstractmethod
    def read(self, stream: ReplyStream, tools: Tools) -> Reading[bool]:
        """Returns whether it has reported a call. If not, what it has read stays tentative."""

    @abstractmethod
    def rule(self, tool: Tool, rules: Rules) -> str:
        """The expression of a call of this tool."""

    @abstractmethod
    def spell(self, call: PastCall, index: int) -> str: ...


@dataclass(frozen=True)
class NamedCall(Call):
    """A call that names its tool in `head`, and then gives the arguments."""

    head: str
    arguments: Arguments
    tail: str = ""

    @property
    def tokens(self) -> list[str]:
        return markup.tokens(self.head, self.tail) + self.arguments.tokens

    def read(self, stream: ReplyStream, tools: Tools) -> Reading[bool]:
        fields = yield from markup.read(stream, self.head)
        if fields is None or not (yield from self._sees_the_rest(stream)):
            return False
        name = fields["name"]
        stream.begin_call(name)
        if (yield from self.arguments.read(stream, tools.get(name) or Tool(name))):
            stream.end_call()
        if not stream.finished:
            yield from markup.read_closing(stream, self.tail)
        return True

    def _sees_the_rest(self, stream: ReplyStream) -> Reading[bool]:
        """Any word could be a name, so only what follows it shows that this is a call."""
        if (yield from stream.sees(markup.words(self.arguments.opening))):
            return True
        return self.arguments.may_be_absent and (
            yield from stream.sees(markup.words(self.tail)[:1])
        )

    def rule(self, tool: Tool, rules: Rules) -> str:
        head = rules.markup(self.head, name=tool.name)
        key = (self.arguments, tool.name)
        arguments = rules.shared(key, lambda: self.arguments.rule(tool, rules))
        return f"{head} {arguments} {rules.markup(self.tail)}"

    def spell(self, call: PastCall, index: int) -> str:
        head = markup.spell(self.head, name=call.name, id=call.id, index=str(index))
        return head + self.arguments.spell(call) + markup.spell(self.tail)


@dataclass(frozen=True)
class CallList:
    """The calls of one reply. The start of `opening` is what tells them from its text."""

    opening: str
    call: Call
    separator: str = ""
    closing: str = ""

    @classmethod
    def each_after(cls, opening: str, call: Call, gap: str = "~") -> "CallList":
        """Calls with nothing around them all, each of which has the opening."""
        return cls(opening, call, separator=gap + opening)

    @property
    def trigger(self) -> str:
        return markup.trigger(self.opening)

    @property
    def first_words(self) -> tuple[str, ...]:
        """All that comes before the first tool's name."""
        return markup.words(self.opening) + markup.words(self.call.head)

    @property
    def tokens(self) -> list[str]:
        return markup.tokens(self.opening, self.separator, self.closing) + self.call.tokens

    def read(self, stream: ReplyStream, tools: Tools) -> Reading[bool]:
        """Reads and commits calls. Returns False if what it has read last, tentatively, is none."""
        if not (yield from stream.accept_words(markup.words(self.opening))):
            return False
        is_empty = self.closing and (yield from stream.sees(markup.words(self.closing)))
        more = not is_empty
        while more:
            if not (yield from self.call.read(stream, tools)):
                return False
            stream.commit()
            more = not stream.finished and (yield from self._read_separator(stream))
        if not stream.finished:
            yield from markup.read_closing(stream, self.closing)
            yield from stream.skip()
        stream.commit()
        return True

    def _read_separator(self, stream: ReplyStream) -> Reading[bool]:
        """Returns whether another call follows."""
        separator = markup.words(self.separator)
        if separator and (yield from stream.accept_words(separator)):
            return True
        head = markup.words(self.call.head)
        return bool(head) and (yield from stream.sees(head))

    def rule(self, tools: Sequence[Tool], several: bool, rules: Rules) -> str:
        """The expression of all that follows the opening."""
        call = rules.rule(either([self.call.rule(tool, rules) for tool in tools]))
        more = f"({rules.markup(self.separator)} {call})*" if several else ""
        # Without the last gap, a token such as ">\n" would commit the model to another call.
        return rules.rule(f"{call} {more} {rules.markup(self.closing)} {GAP}")

    def spell(self, calls: Sequence[PastCall]) -> str:
        spelled = (self.call.spell(call, index) for index, call in enumerate(calls))
        listed = markup.spell(self.separator).join(spelled)
        return markup.spell(self.opening) + listed + markup.spell(self.closing)
