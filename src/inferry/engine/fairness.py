"""How jobs share what is scarce: a step's tokens, the batch's places and the cache's pages.

Each rule compares jobs and not sequences, so a request gains nothing by asking for more choices.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from inferry.core.cache_layout import SNAPSHOT_INTERVAL
from inferry.engine.cache.manager import CacheManager
from inferry.engine.sequence import Sequence

# A turn then ends at a snapshot, from which a job with the same prefix goes on in its own turn.
TURN_TOKENS = SNAPSHOT_INTERVAL
SHORT_PREFILL = 128  # Tokens. A job with no more than these is due at once.
# Once a sequence has waited so many steps in all, smaller ones neither pass nor displace it.
PATIENCE = 1024


@dataclass
class _Turn:
    due: float  # By the clock of `PrefillTurns`.
    tokens_left: int = TURN_TOKENS


class PrefillTurns:
    """The order in which jobs take a step's tokens for their prompts: weighted fair queueing.

    Its clock counts the tokens that each job would have had, if all were served at once. Every
    prefill moves it on, so each turn comes, however many short prompts arrive.
    """

    def __init__(self) -> None:
        self._clock = 0.0
        self._turns: dict[int, _Turn] = {}

    def order(self, tokens_by_job: Mapping[int, int]) -> list[int]:
        """Takes every job that has tokens to prefill, and gives the one that is due first."""
        for job in self._turns.keys() - tokens_by_job.keys():
            del self._turns[job]
        for job, tokens in tokens_by_job.items():
            if job not in self._turns:
                delay = 0 if tokens <= SHORT_PREFILL else TURN_TOKENS
                self._turns[job] = _Turn(self._clock + delay)
        return sorted(self._turns, key=lambda job: self._turns[job].due)

    def allowance(self, job: int, tokens: int) -> int:
        """How many of a step's tokens the job may take."""
        if job in self._turns and len(self._turns) > 1:
            return min(tokens, self._turns[job].tokens_left)
        return tokens

    def charge(self, job: int, tokens: int) -> None:
        turn = self._turns.get(job)
        if turn is None:
            return
        self._clock += tokens / len(self._turns)
        turn.tokens_left -= tokens
        if turn.tokens_left <= 0:
            self._turns[job] = _Turn(self._clock + TURN_TOKENS)


class Shares:
    """What each job holds at the moment, among the running sequences of one priority."""

    def __init__(self, running: Iterable[Sequence], cache: CacheManager) -> None:
        self._cache = cache
        self._by_job = by_job(running)

    def place_to_take(self, sequence: Sequence) -> Sequence | None:
        """The sequence that should leave a full batch for this one, if its job has too many."""
        most = max(self._by_job.values(), key=len)
        own = self._by_job.get(sequence.job, [])
        return most[-1] if len(most) > len(own) + 1 else None

    def pages_to_take(self, sequence: Sequence) -> Sequence | None:
        """A larger job's sequence, which should go without pages rather than this one."""
        claim = self._claim(sequence)
        for sequences in sorted(self._by_job.values(), key=self._pages, reverse=True):
            if self._pages(sequences) <= claim:
                return None
            if len(sequences) > 1 or self._crowds_out(sequences[0], claim):
                return sequences[-1]
        return None

    def may_pass(self, sequence: Sequence, refused: Sequence) -> bool:
        """Whether a sequence may take pages before one that has found no room."""
        if refused.job not in self._by_job and refused.waited >= PATIENCE:
            return False
        return self._rank(sequence) < self._rank(refused)

    def _rank(self, sequence: Sequence) -> tuple[bool, int]:
        """Jobs with nothing running come first, and then the smaller ones."""
        return sequence.job in self._by_job, self._claim(sequence)

    def _claim(self, sequence: Sequence) -> int:
        """The pages that its job needs, with this sequence running."""
        return self._pages({sequence, *self._by_job.get(sequence.job, [])})

    def _pages(self, sequences: Iterable[Sequence]) -> int:
        return sum(self._cache.layout.pages_to_run(each.end) for each in sequences)

    def _crowds_out(self, lone: Sequence, claim: int) -> bool:
        """Whether a job's only sequence should pause, because it is huge and the claim is small.

        It will resume from its cached blocks, of which a backend without pages would keep none.
        """
        pool = self._cache.pages
        is_lopsided = self._pages([lone]) > pool / 2 and claim <= pool / 4
        return is_lopsided and self._cache.layout.paged and lone.waited < PATIENCE


def by_job(sequences: Iterable[Sequence]) -> dict[int, list[Sequence]]:
    """The sequences of each job, in the order given."""
    groups: dict[int, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.job, []).append(sequence)
    return groups
