"""The result of a generation: its choices, their tokens, and what they cost."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import msgspec

from inferry.core.chat import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "error"]
# With the finish reason `stop`: the stop string, the end token's id, "cancelled" or "loop".
StopReason = str | int | None


class Alternative(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One of the likeliest tokens at a position."""

    token: int
    bytes: bytes
    logprob: float


class TokenLogprob(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The model's own log probability of a token: before masks, penalties and temperature."""

    token: int
    bytes: bytes
    logprob: float | None  # None for a prompt's first token.
    top: list[Alternative]
    offset: int  # Characters before it, in the prompt or in the unparsed reply.
    part: Literal["text", "stop", "end"] = "text"  # Whether it lies in a stop string, or ends.


class Choice(msgspec.Struct, kw_only=True, dict=True):
    """One of the `n` replies to a prompt."""

    text: str = ""
    tokens: list[int] = []
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    logprobs: list[TokenLogprob] = []
    prompt_text: str = ""  # With `echo`.
    prompt_logprobs: list[TokenLogprob] = []
    finish_reason: FinishReason | None = None
    stop_reason: StopReason = None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message

    @cached_property
    def parsed(self) -> Any:
        """The reply as an instance of its `json_schema`, or as plain data if that is no class.

        It is None where the model called a tool instead.
        """
        parser = vars(self).get("_parser")
        if parser is None:
            raise AttributeError("a reply has `parsed` only where its request had a json_schema")
        return parser(self)


def attach_parser(choices: list[Choice], parser: Callable[[Choice], Any] | None) -> None:
    """Says how the choices get their `parsed` values.

    The parser is no field, so that a choice can be encoded and pickled whatever its schema was.
    """
    for choice in choices:
        vars(choice)["_parser"] = parser


class Usage(msgspec.Struct, frozen=True):
    """A job's token counts. The cached tokens are among those of the prompt.

    Drafted tokens are guesses that the model checked, and the accepted ones were right. Those two
    counts depend on the machine's speed and load, as the reply does not.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Timings(msgspec.Struct, frozen=True):
    """A job's times in seconds. `total` and `first_token` count from its submission."""

    total: float = 0.0
    first_token: float | None = None
    prefill: float = 0.0
    decode: float = 0.0


class Generation(msgspec.Struct, frozen=True, kw_only=True):
    """A job's output. The properties are those of its first choice."""

    choices: list[Choice]
    usage: Usage
    timings: Timings

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def tokens(self) -> list[int]:
        return self.choices[0].tokens

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def logprobs(self) -> list[TokenLogprob]:
        return self.choices[0].logprobs

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message

    @property
    def parsed(self) -> Any:
        return self.choices[0].parsed

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason

    @property
    def stop_reason(self) -> StopReason:
        return self.choices[0].stop_reason


class ToolRun(msgspec.Struct, frozen=True):
    """What `TextModel.run_tools` did. `text` and `parsed` are those of its last reply."""

    messages: list[dict[str, Any]]  # The prompt, then every reply and every result.
    replies: list[Generation]
    out_of_rounds: bool  # Whether the model was made to answer, with its tools taken away.

    @property
    def text(self) -> str:
        return self.replies[-1].text

    @property
    def parsed(self) -> Any:
        return self.replies[-1].parsed
