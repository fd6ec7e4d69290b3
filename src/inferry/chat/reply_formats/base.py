"""The contract of a reply format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from inferry.chat import lark
from inferry.chat.messages import Json
from inferry.chat.reply_formats.syntax.calls import PastCall, Tools
from inferry.chat.reply_formats.syntax.rules import Rules
from inferry.chat.reply_formats.syntax.thinking import ThinkingTags
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading
from inferry.core.chat import Tool, ToolChoice
from inferry.core.errors import InvalidRequestError

# The reply cannot think, or may begin by thinking, or begins in thinking that the prompt opened.
Thinking = Literal["never", "optional", "open"]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class ReplyOptions:
    """What one request allows its reply to hold."""

    thinking: Thinking = "never"
    tools: Sequence[Tool] = ()  # Those that the model is shown. With none, there are no calls.
    tool_choice: ToolChoice = ToolChoice()  # noqa: RUF009 (it is frozen)
    guided: bool = False  # A grammar holds the reply.
    constrained: bool = False  # Its text must fit a constraint, so every character of it is meant.

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if self.tool_choice.name in (None, tool.name)]

    @cached_property
    def tools_by_name(self) -> Tools:
        return {tool.name: tool for tool in self.tools}

    @property
    def several_calls(self) -> bool:
        return self.tool_choice.parallel and self.tool_choice.name is None


class ReplyFormat(ABC):
    """One family's syntax for thinking and tool calls.

    It parses replies, writes the grammar that enforces them, and spells past calls. Whatever its
    grammar allows, `read` must parse. It keeps no state, since requests and threads share it.
    """

    name: str  # A value of the option `tool_format`.
    thinking: ThinkingTags | None = None  # Those that the family usually has.
    # The tokens that open and close thinking. Between them a guide allows any token, and the
    # grammar begins after them. None where `grammar` covers the thinking itself.
    thinking_tokens: tuple[str, str] | None = None
    # Tokens that end a reply, beside those that the checkpoint declares.
    end_tokens: tuple[str, ...] = ()
    # Whether a grammar holds every reply that may call a tool, and not only where a request asks.
    always_guided = False
    # For templates that write no past calls: words that ask for this syntax when they list tools.
    invitation: str | None = None
    spells_calls = False  # Past calls go into a message's text, even if the template writes calls.
    efforts: tuple[str, ...] = EFFORTS  # The values of `reasoning_effort` that its templates take.

    @abstractmethod
    def resembles(self, reply: str) -> bool:
        """Whether a reply has this format's usual markup for a call. It must be quick."""

    def with_thinking(
        self, tags: ThinkingTags | None, is_token: Callable[[str], bool]
    ) -> "ReplyFormat":
        """The format for one model, which thinks between these tags."""
        return self

    @property
    def thinks(self) -> bool:
        return self.thinking is not None

    @abstractmethod
    def thinking_after(self, prompt: str) -> Thinking:
        """What the end of a rendered prompt leaves to the reply."""

    def thinking_variables(self, enabled: bool | None, effort: str | None) -> Json:
        """A request's wishes, as the family's templates take them. None is no wish."""
        variables: Json = {}
        if enabled is not None:
            variables |= {"enable_thinking": enabled, "thinking": enabled}
        if effort is not None:
            variables["reasoning_effort"] = self.nearest_effort(effort)
        return variables

    def nearest_effort(self, effort: str) -> str:
        if effort not in EFFORTS:  # It may be a word of the template's own.
            return effort
        wanted = EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda each: abs(EFFORTS.index(each) - wanted))

    def call_id(self, proposed: str) -> str:
        """The id to give a client for a new call."""
        return proposed

    def past_call_id(self, given: str, name: str, place: tuple[int, int]) -> str:
        """The id to show in a prompt. `place` counts the messages, and that message's calls.

        `given` is empty where the client gave none that could be used.
        """
        return given or f"call_{place[0]}_{place[1]}"

    def prepare_history(self, messages: list[Json]) -> None:
        """Changes in place whatever the family's templates would refuse, or render wrongly."""
        return

    @abstractmethod
    def spell_calls(self, calls: Sequence[PastCall]) -> str:
        """The calls of one message, as the model would write them.

        Their strings may hold invisible marks, which keep a user's text from becoming special
        tokens, and which must not be escaped.
        """

    @abstractmethod
    def markers(self, options: ReplyOptions) -> list[str]:
        """The markers that `read` must see. Other special tokens are left out of its text."""

    @abstractmethod
    def read(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        """Parses one reply, and reports its thinking, text and calls to the stream.

        It takes any text, however malformed, and goes on until the stream has ended or finished.
        """

    def grammar(
        self, options: ReplyOptions, answer: str | None, special: lark.SpecialTokens
    ) -> str:
        """The grammar of a whole reply, for a request with tools, a constraint, or both.

        `answer` is the constraint's grammar, which the reply's text must fit. The grammar leaves
        out the end token.
        """
        rules = Rules(special)
        try:
            start = self.start_rule(options, answer is not None, rules)
        except RecursionError:
            raise InvalidRequestError("a tool's schema is too deep", param="tools") from None
        if answer is not None and start == lark.ANSWER:
            return answer
        return lark.combine([f"start: {start}", *rules.lines], answer)

    @abstractmethod
    def start_rule(self, options: ReplyOptions, has_answer: bool, rules: Rules) -> str:
        """The expression of a whole reply. With `has_answer`, its text is `lark.ANSWER`."""
