"""Drafts: guesses at a sequence's next tokens, which one step checks all at once."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from inferry.backends.base import Logits


@dataclass(frozen=True)
class Draft:
    """A guess at a sequence's next tokens.

    A drafted token is kept only where it equals the token that is sampled at its position. So a
    draft decides how fast a reply comes, and never what it says.
    """

    tokens: list[int] = field(default_factory=list)
    # For each token, the chance that it and all those before it are right.
    chances: list[float] = field(default_factory=list)

    @property
    def last_chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def first(self, count: int) -> "Draft":
        return Draft(self.tokens[:count], self.chances[:count])

    def followed_by(self, token: int, chance: float) -> "Draft":
        """`chance` is that of the new token alone."""
        return Draft([*self.tokens, token], [*self.chances, self.last_chance * chance])


class Guess(NamedTuple):
    """A token that a draft model would choose, and the probability that it gave it."""

    token: int
    confidence: float


class Guesser(Protocol):
    """Chooses from a draft model's logits as one reply will choose from its own model's."""

    @property
    def is_greedy(self) -> bool: ...

    @property
    def draft_room(self) -> int:
        """The most tokens that a draft could add to the reply now."""

    def guess(self, row: Logits, drafted: list[int]) -> Guess | None:
        """The token after the reply and `drafted`, or None for one that would end the reply."""
