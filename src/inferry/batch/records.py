"""What goes into a batch, and what comes out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from inferry.media.images import ImageSource
from inferry.targets.records import TokenScore as TokenScore


@dataclass(frozen=True)
class Item:
    """An image with a prompt, or with a type of prompt from the profile. Its own prompt wins."""

    image: ImageSource
    prompt: str | None = None
    prompt_type: str = "page"
    max_tokens: int | None = None
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    logprobs: bool | None = None
    metadata: Any = None


@dataclass(frozen=True)
class ItemError:
    """Why an item's last try failed."""

    code: str
    message: str
    status: int | None = None  # The HTTP status, if there was one.
    cause: BaseException | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    """What an item's last try gave. One that looped or failed keeps the text that it had."""

    text: str
    token_count: int
    logprobs: list[TokenScore] | None
    finish_reason: Literal["stop", "length", "loop", "error"]
    tries: int
    error: ItemError | None
    metadata: Any

    @property
    def mean_token_probability(self) -> float | None:
        return mean_probability(self.logprobs or [])


def mean_probability(scores: list[TokenScore]) -> float | None:
    if not scores:
        return None
    return math.fsum(math.exp(score.logprob) for score in scores) / len(scores)
