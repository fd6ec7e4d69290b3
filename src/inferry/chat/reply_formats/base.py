"""The contract of a reply format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from inferry.chat.lark import SpecialTokens
from inferry.chat.messages import Json
from inferry.chat.reply_stream import ReplyStream
from inferry.chat.scanner import Reading
from inferry.chat.template import ChatTemplate
from inferry.core.chat import Tool, ToolChoice

# The reply cannot think, or may begin by thinking, or begins in thinking that the prompt opened.
Thinking = Literal["never", "optional", "open"]


@dataclass(frozen=True)
class ReplyOptions:
    """What one request allows its reply to hold."""

    thinking: Thinking = "never"
    tools: Sequence[Tool] = ()  # Those that the model is shown. With none, there are no calls.
    tool_choice: ToolChoice = ToolChoice()  # noqa: RUF009 (it is frozen)
    guided: bool = False  # A grammar holds the reply, so white space in its text is meant.

    @property
    def callable_tools(self) -> list[Tool]:
        return [tool for tool in self.tools if self.tool_choice.name in (None, tool.name)]

    @property
    def several_calls(self) -> bool:
        return self.tool_choice.parallel and self.tool_choice.name is None


class ReplyFormat(ABC):
    """One family's syntax for thinking and tool calls.

    It parses replies, writes the grammar that enforces them, and puts past calls into the shape
    that the family's templates need. Whatever its grammar allows, `read` must parse. It keeps no
    state, since every request and thread shares one instance.
    """

    # The tokens that open and close thinking. Between them a guide allows any token, and the
    # grammar begins after them. None where `grammar` covers the thinking itself.
    thinking_tokens: tuple[str, str] | None = None
    # Tokens that end a reply, beside those that the checkpoint declares.
    end_tokens: tuple[str, ...] = ()
    # Whether a grammar holds every reply that may call a tool, and not only where a request asks.
    always_guided = False

    @abstractmethod
    def recognizes(self, template_source: str) -> bool:
        """Whether a model with this chat template writes this syntax."""

    @abstractmethod
    def template_inputs(
        self, messages: list[Json], tools: list[Json], template: ChatTemplate
    ) -> tuple[list[Json], list[Json]]:
        """The messages and tools to render, with whatever the template would drop spelled out.

        It may change the messages that it is given. Their strings may hold invisible marks, which
        keep a user's text from becoming special tokens, and which must not be escaped.
        """

    def call_id(self, proposed: str) -> str:
        """An id that the family's templates accept: always the same one for the same proposal."""
        return proposed

    @abstractmethod
    def thinking_after(self, prompt: str, knows: Callable[[str], bool]) -> Thinking:
        """What the end of a rendered prompt leaves to the reply.

        `knows` says whether the model's template or vocabulary has a marker.
        """

    @abstractmethod
    def markers(self, options: ReplyOptions) -> list[str]:
        """The markers that `read` must see. Other special tokens are left out of its text."""

    @abstractmethod
    def read(self, stream: ReplyStream, options: ReplyOptions) -> Reading[None]:
        """Parses one reply, and reports its thinking, text and calls to the stream.

        It takes any text, however malformed, and goes on until the stream has ended or finished.
        """

    @abstractmethod
    def grammar(self, options: ReplyOptions, answer: str | None, special: SpecialTokens) -> str:
        """The grammar of a whole reply, for a request with tools, a constraint, or both.

        `answer` is the constraint's grammar, which the reply's text must fit. The grammar leaves
        out the end token.
        """
