"""The contract between the engine and whatever guesses tokens for it."""

from dataclasses import dataclass, field
from typing import Protocol

# Reading the weights costs a step about as much as computing this many tokens.
STEP_COST = 6


@dataclass(frozen=True)
class Draft:
    """A guess at a sequence's next tokens."""

    tokens: list[int] = field(default_factory=list)
    # For each token, the chance that it and all those before it are right.
    chances: list[float] = field(default_factory=list)

    def first(self, count: int) -> "Draft":
        return Draft(self.tokens[:count], self.chances[:count])

    def worthwhile(self, sequences: int, unshared_reading: float = 0.0) -> list[int]:
        """The tokens that are worth checking, in a step that this many sequences share.

        Each must raise the number of tokens that the step is expected to yield for its cost.
        `unshared_reading` is the backend's: with experts, each token reads weights of its own.
        """
        expected_tokens = 1.0
        token_cost = 1 + STEP_COST * unshared_reading
        cost = token_cost + STEP_COST * (1 - unshared_reading) / sequences
        for count, chance in enumerate(self.chances):
            if chance / token_cost <= expected_tokens / cost:
                return self.tokens[:count]
            expected_tokens += chance
            cost += token_cost
        return self.tokens


class Proposer(Protocol):
    """A source of drafts for one sequence.

    A drafted token is kept only where it equals the token that is sampled at its position. So a
    proposer decides how fast a reply comes, and never what it says.
    """

    def add(self, token: int) -> None:
        """Hears of each token that joins the sequence, whether it was drafted or not."""

    def propose(self) -> Draft:
        """Guesses what follows the tokens so far. An empty draft means that it has no guess."""
