"""A sequence of tokens on its way through the engine."""

from dataclasses import dataclass, field

from inferry.backends.base import BackendState
from inferry.engine.draft import Draft, Guesser
from inferry.engine.tiles import Placed


@dataclass(eq=False)
class Sequence:
    """A prompt and the reply so far, with the positions whose logits are still to come.

    It is computed up to the last of those positions. While it has none, it keeps its part of the
    cache and waits.
    """

    tokens: list[int]
    logit_positions: list[int]  # In ascending order.
    tiles: list[Placed] = field(default_factory=list)  # It stops at one that is not encoded.
    state: BackendState = field(default_factory=BackendState)
    prompt_length: int = field(kw_only=True)
    job: int = 0  # The sequences of one job have one share of the batch between them.
    background: bool = False
    keeps_cache: bool = True  # Whether what it computes stays cached after it has ended.
    # How long the disk may keep it too. None is as long as the limit allows.
    disk_cache_seconds: float | None = 0
    draft: Draft = field(default_factory=Draft)  # What may follow its last logit position.
    guesser: Guesser | None = None  # Without one, no draft model guesses for it.
    computed: int = 0  # Tokens that the cache has, or will have after the scheduled step.
    reused: int | None = None  # Those that it found there before its first chunk.
    unverified: int = 0  # Tokens of its draft that were computed too, and may yet be accepted.
    waited: int = 0  # Steps in which it waited while nothing of its job was running.

    def append(self, token: int, *, drafted: bool = False) -> None:
        """A token that was rightly drafted has been computed already."""
        self.tokens.append(token)
        if drafted and self.unverified:
            self.computed += 1
            self.unverified -= 1

    @property
    def end(self) -> int:
        """How many of its tokens must be computed."""
        return self.logit_positions[-1] + 1 if self.logit_positions else self.computed

    def tiles_within(self, start: int, end: int) -> list[Placed]:
        return [placed for placed in self.tiles if placed.start < end and placed.end > start]

    def unencoded_tiles(self) -> list[Placed]:
        """The tiles that it still needs from the tower."""
        ahead = self.tiles_within(self.computed, self.end)
        return [
            placed for placed in ahead if placed.first_encoded > max(placed.start, self.computed)
        ]
