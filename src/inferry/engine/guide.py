"""What the engine needs of a grammar."""

from typing import Protocol

from inferry.engine.sampler import Mask


class TokenGuide(Protocol):
    """One reply's place in a grammar, which says what tokens may come next.

    Its methods may be slow, so the engine's own thread never calls them.
    """

    mask: Mask  # For the next token.

    def advance(self, token: int) -> bool:
        """Takes the next token, updates the mask, and returns whether the reply is complete."""

    @property
    def forced(self) -> int | None:
        """The next token, if only one is allowed."""

    def forced_tokens(self) -> list[int]:
        """All the tokens that must follow, up to the next place where there is a choice."""

    def allowed_prefix(self, tokens: list[int]) -> int:
        """How many of these tokens may follow."""
