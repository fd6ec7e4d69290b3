"""The contract of whatever guesses tokens at no cost."""

from typing import Protocol

from inferry.engine.draft import Draft


class Proposer(Protocol):
    """A source of drafts for one sequence. It is asked at every step, so it must be quick."""

    def add(self, token: int) -> None:
        """Hears of each token that joins the sequence, whether it was drafted or not."""

    def propose(self) -> Draft:
        """Guesses what follows the tokens so far. An empty draft means that it has no guess."""
