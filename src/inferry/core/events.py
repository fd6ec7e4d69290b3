"""What a job tells its caller: updates, and then exactly one ending."""

from typing import Generic

import msgspec
from typing_extensions import TypeVar

from inferry.core.errors import Failure
from inferry.core.generation import FinishReason, Generation, StopReason, TokenLogprob

Result = TypeVar("Result", default=Generation)


class ToolCallDelta(msgspec.Struct, frozen=True):
    """More of a call's arguments. A call's first delta also has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class Update(msgspec.Struct, frozen=True, tag=True, kw_only=True, omit_defaults=True):
    """What one choice has added. Its last update has a finish reason."""

    choice: int = 0
    tokens: list[int] = []
    text: str = ""
    reasoning: str = ""
    reasoning_tokens: int = 0  # How many more of the choice's first tokens proved to be thinking.
    tool_calls: list[ToolCallDelta] = []
    logprobs: list[TokenLogprob] = []
    prompt_text: str = ""
    prompt_logprobs: list[TokenLogprob] = []
    finish_reason: FinishReason | None = None
    stop_reason: StopReason = None


class _Ending(msgspec.Struct, Generic[Result], frozen=True):
    result: Result

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if isinstance(self.result, Generation) else None


class Completed(_Ending[Result], frozen=True):
    """The last event of a job that ran to its end."""


class Cancelled(_Ending[Result], frozen=True):
    """The last event of a cancelled job. Its result is what the job had produced."""


class Failed(_Ending[Result], frozen=True):
    """The last event of a failed job. Its result is what the job had produced."""

    error: Failure


Event = Update | Completed | Cancelled | Failed


class Progress(msgspec.Struct, frozen=True, tag=True):
    """How far a download, a first load or a conversion has come."""

    task: str
    done: int
    total: int
    unit: str = "bytes"
