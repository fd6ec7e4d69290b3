"""What the supervisor reads from a request, to decide when it runs and what follows it."""

import math
from typing import Literal, NamedTuple

from inferry.core import checks
from inferry.core.requests import ChatPrompt, GenerateRequest, Request, keep_alive_of, purpose_of
from inferry.service.settings import MOST_IDLE_SECONDS

LONG_REQUEST_BYTES = 2**13

SlowPart = Literal["grammar", "length"]


class JobTerms(NamedTuple):
    """How a job is to be treated, besides its rank."""

    # The idle seconds that it grants its worker, if it names any. For ever is infinity.
    keep_alive: float | None = None
    # Why it may be slow to prepare. Only a few jobs are prepared at once for each reason.
    slow_part: SlowPart | None = None
    # Whether it needs a text model, or another kind. None where any will do.
    generates: bool | None = None

    @classmethod
    def of(cls, request: Request | None, encoded_bytes: int) -> "JobTerms":
        if request is None:
            return cls()
        purpose = purpose_of(request)
        generates = purpose in ("text", "vision") if purpose else None
        return cls(_keep_alive(request), _slow_part(request, encoded_bytes), generates)


def _keep_alive(request: Request) -> float | None:
    seconds = keep_alive_of(request)
    if seconds is None:
        return None
    if seconds < 0 or seconds > MOST_IDLE_SECONDS:
        return math.inf
    return checks.number("keep_alive", seconds, 0, MOST_IDLE_SECONDS)


def _slow_part(request: Request, encoded_bytes: int) -> SlowPart | None:
    if isinstance(request, GenerateRequest) and _asks_for_grammar(request):
        return "grammar"
    return "length" if encoded_bytes > LONG_REQUEST_BYTES else None


def _asks_for_grammar(request: GenerateRequest) -> bool:
    if request.constraint or request.tool_choice.mode == "required":
        return True
    chats = [prompt for prompt in request.prompts if isinstance(prompt, ChatPrompt)]
    return any(tool.strict for chat in chats for tool in chat.tools)
