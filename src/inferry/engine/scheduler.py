"""Chooses each step's tokens. It knows no tensor, no kind of layer and nothing of sampling."""

import bisect
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from inferry.backends.base import Chunk
from inferry.core.limits import MOST_SEQUENCES
from inferry.engine.cache.manager import CacheManager, PageCopy
from inferry.engine.fairness import PrefillTurns, Shares, by_job
from inferry.engine.sequence import Sequence
from inferry.engine.speculation.policy import DraftPolicy, StepRoom
from inferry.engine.tiles import sectioned_positions

BACKGROUND_TOKENS = 4  # In a step that serves others too. A decode carries so many almost free.


class Batch(NamedTuple):
    """One step's work."""

    chunks: dict[Sequence, Chunk]
    started: list[Sequence]  # Those that run for the first time.
    preemptions: int
    copies: list[PageCopy]  # To be made before the chunks run.


@dataclass
class StepBudget:
    """What a step may still take."""

    tokens: int
    logit_rows: int
    # Decodes are usually free, since the engine bounds their number.
    counts_decodes: bool = False


class _Span(NamedTuple):
    """The part of a sequence that a step computes, without its draft."""

    start: int
    end: int
    logit_positions: list[int]


@dataclass
class _Refusal:
    """A waiting sequence for which there was no room."""

    sequence: Sequence
    retry_below: float  # It is worth another try once fewer pages than these are in use.


class SchedulingError(Exception):
    """An error, which is its cause, came up while the scheduler dealt with one sequence."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence


class Scheduler:
    """Gives a step to every sequence that decodes, and its other tokens to the jobs in turn.

    A job's own sequences go in the order of their arrival, and background ones behind all others.
    When the batch or the cache is full, a job with more than its share gives up a sequence, or
    else the newest does. That one waits again, and later resumes from whatever is still cached.
    """

    def __init__(
        self, cache: CacheManager, drafts: DraftPolicy, *, splits_prompts: bool = True
    ) -> None:
        self.cache = cache
        self._drafts = drafts
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._splits_prompts = splits_prompts
        self._turns = {False: PrefillTurns(), True: PrefillTurns()}  # By `background`.
        self._refused: dict[int, _Refusal] = {}  # By job, the earliest first.
        # Each needs the room of a sequence that was in the step already, so it leads the next one.
        self._deferred: dict[Sequence, None] = {}
        # These three are of the step that is being scheduled.
        self._spans: dict[Sequence, _Span] = {}
        self._preemptions = 0
        self._current: Sequence | None = None  # The one to blame for an error.

    def add(self, sequence: Sequence) -> None:
        bisect.insort_right(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        """Even if it raises, the sequence is gone and holds nothing."""
        queue = self.running if sequence in self.running else self.waiting
        queue.remove(sequence)
        self._deferred.pop(sequence, None)
        refusal = self._refused.get(sequence.job)
        if refusal and refusal.sequence is sequence:
            del self._refused[sequence.job]
        self._retry_refused()
        self._drafts.release(sequence)
        try:
            self._release(sequence, finished=True)
        except Exception:
            self.undo({})
            raise

    def schedule(self, budget: StepBudget) -> Batch:
        """Counts the chunks as computed, so the caller must run them before it asks again.

        After a `SchedulingError` nothing is scheduled, and the caller must remove its sequence.
        """
        self._preemptions = 0
        self._current = None
        try:
            self._plan(budget)
            return self._take_batch()
        except Exception as error:
            if self._current is None:
                raise
            self.undo(self._spans)
            raise SchedulingError(self._current) from error

    def undo(self, chunks: Mapping[Sequence, Chunk | _Span]) -> None:
        """Empties the cache after a step that failed, since its tokens were published unwritten.

        Every sequence starts again.
        """
        for sequence, chunk in chunks.items():
            undrafted = [each for each in chunk.logit_positions if each < len(sequence.tokens)]
            sequence.logit_positions[:0] = undrafted
        self.waiting = deque(sorted([*self.running, *self.waiting], key=_rank))
        self.running = []
        for sequence in self.waiting:
            sequence.computed = sequence.unverified = 0
            sequence.state.value = None
        self._spans = {}
        self._refused = {}
        self._deferred = {}
        self.cache.reset()

    def _plan(self, budget: StepBudget) -> None:
        self._commit_last_step()
        self._serve_all(budget, background=False)
        serves_others = bool(self._spans)
        if serves_others:
            self._add_drafts(budget)
            budget.tokens = min(budget.tokens, BACKGROUND_TOKENS)
            budget.counts_decodes = True
        self._serve_all(budget, background=True)
        if not serves_others:
            self._add_drafts(budget)

        running_jobs = {sequence.job for sequence in self.running}
        for sequence in self.waiting:
            if sequence.job not in running_jobs:
                sequence.waited += 1

    def _commit_last_step(self) -> None:
        for sequence in self.running:
            self._current = sequence
            awaits_verdict = sequence.unverified and not sequence.logit_positions
            if not awaits_verdict:
                sequence.unverified = 0
                self.cache.commit(sequence)

    def _serve_all(self, budget: StepBudget, *, background: bool) -> None:
        """Serves one priority's sequences: the deferred, then the decodes, then the prefills."""

        def wants_step(sequence: Sequence) -> bool:
            has_work = bool(sequence.logit_positions) and sequence not in self._spans
            return has_work and sequence.background == background

        for sequence in list(self._deferred):
            if wants_step(sequence):
                del self._deferred[sequence]
                self._serve(sequence, budget)
        for sequence in self.running.copy():
            if wants_step(sequence) and _is_decode(sequence) and sequence in self.running:
                self._serve(sequence, budget)

        unfinished = [sequence for sequence in self.running if not _is_decode(sequence)]
        prefills = by_job(filter(wants_step, [*unfinished, *self.waiting]))
        tokens = {job: sum(map(_tokens_left, sequences)) for job, sequences in prefills.items()}
        for job in self._turns[background].order(tokens):
            for sequence in prefills[job]:
                if not self._serve(sequence, budget):
                    break

    def _serve(self, sequence: Sequence, budget: StepBudget) -> bool:
        """Returns whether the sequence is running and has the room that it needs."""
        if budget.counts_decodes and budget.tokens <= 0:
            return False
        self._current = sequence
        if sequence in self.running:
            return self._continue(sequence, budget)
        return self._admit(sequence, budget)

    def _continue(self, sequence: Sequence, budget: StepBudget) -> bool:
        while not self._try_schedule(sequence, budget):
            newest = self.running[-1]
            victim = self._shares(newest).pages_to_take(newest) or newest
            if not self._preempt_for(sequence, victim) or victim is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence, budget: StepBudget) -> bool:
        if budget.tokens <= 0 or self._must_wait(sequence):
            return False
        if sum(each.background == sequence.background for each in self.running) >= MOST_SEQUENCES:
            victim = self._shares(sequence).place_to_take(sequence)
            if not (victim and self._preempt_for(sequence, victim)):
                return False
        while True:
            has_room = self.cache.read_prefix(sequence, sequence.logit_positions[0])
            if self.cache.is_reading(sequence):
                return False
            if has_room and self._try_schedule(sequence, budget):
                break
            self._release(sequence)  # It may hold a prefix.
            victim = self._victim_for(sequence)
            if victim is None:
                self._refused[sequence.job] = _Refusal(sequence, self.cache.use().used)
            if not (victim and self._preempt_for(sequence, victim)):
                return False
        self._refused.pop(sequence.job, None)
        self.waiting.remove(sequence)
        bisect.insort_right(self.running, sequence, key=_rank)
        return True

    def _must_wait(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence should not even be tried in this step."""
        if self.cache.is_reading(sequence) or _rank(self.waiting[0]) < _rank(sequence):
            return True
        for job, refusal in self._refused.items():
            if job == sequence.job:
                # Trying a sequence costs as much as its prefix is long, so not every step does it.
                return self.cache.use().used >= refusal.retry_below
            is_rival = refusal.sequence.background == sequence.background
            if is_rival and not self._shares(sequence).may_pass(sequence, refusal.sequence):
                return True
        return False

    def _retry_refused(self) -> None:
        for refusal in self._refused.values():
            refusal.retry_below = math.inf

    def _victim_for(self, waiting: Sequence) -> Sequence | None:
        if self.running and _rank(self.running[-1]) > _rank(waiting):
            return self.running[-1]
        return self._shares(waiting).pages_to_take(waiting)

    def _shares(self, sequence: Sequence) -> Shares:
        """Those of the jobs that have this sequence's priority."""
        peers = [each for each in self.running if each.background == sequence.background]
        return Shares(peers, self.cache)

    def _try_schedule(self, sequence: Sequence, budget: StepBudget) -> bool:
        """Gives a sequence its share of the step, which may be none. False means no room."""
        sits_out = False
        if not _is_decode(sequence):
            # A position whose logits are wanted must be computed, even if it is cached.
            sits_out = not self.cache.reuse_prefix(sequence, sequence.logit_positions[0])
        start = sequence.computed
        end = start if sits_out else self._chunk_end(sequence, budget)
        if not self.cache.reserve(sequence, end):
            return False
        if end == start:
            return True

        logit_rows = bisect.bisect_left(sequence.logit_positions, end)
        is_decode = _is_decode(sequence)
        if not is_decode:
            self._turns[sequence.background].charge(sequence.job, end - start)
            self._retry_refused()  # A waiting sequence may share these tokens, and so need less.
        if budget.counts_decodes or not is_decode:
            budget.tokens = max(0, budget.tokens - (end - start))
            budget.logit_rows = max(0, budget.logit_rows - logit_rows)
        self._spans[sequence] = _Span(start, end, sequence.logit_positions[:logit_rows])
        del sequence.logit_positions[:logit_rows]
        sequence.computed = end
        return True

    def _chunk_end(self, sequence: Sequence, budget: StepBudget) -> int:
        start = sequence.computed
        end = sequence.end
        if unencoded := sequence.unencoded_tiles():
            end = max(start, unencoded[0].start)
        if _is_decode(sequence):
            return end
        turns = self._turns[sequence.background]
        end = min(end, start + turns.allowance(sequence.job, budget.tokens))
        if budget.logit_rows < len(sequence.logit_positions):
            end = min(end, sequence.logit_positions[budget.logit_rows])
        needs_whole_prompt = sequence.state.media or not self._splits_prompts
        if needs_whole_prompt and start == 0 and end > 0:
            return sequence.prompt_length
        return end

    def _add_drafts(self, budget: StepBudget) -> None:
        """Drafts take only the tokens and the room that are left over."""
        replying = [sequence for sequence in self._spans if _is_replying(sequence)]
        room = StepRoom(len(self._spans), min(budget.tokens, budget.logit_rows))
        for sequence, length in self._drafts.plan(replying, room).items():
            self._current = sequence
            while length and not self.cache.reserve(sequence, self._spans[sequence].end, length):
                length -= 1
            sequence.unverified = length
            budget.tokens -= length
            budget.logit_rows -= length

    def _take_batch(self) -> Batch:
        chunks = {}
        for sequence, span in self._spans.items():
            self._current = sequence
            chunks[sequence] = self._chunk(sequence, span)
        started = [sequence for sequence in chunks if sequence.reused is None]
        for sequence in started:
            sequence.reused = chunks[sequence].start
        self._spans = {}
        return Batch(chunks, started, self._preemptions, self.cache.take_copies())

    def _chunk(self, sequence: Sequence, span: _Span) -> Chunk:
        start, end, logit_positions = span
        draft = sequence.draft.tokens[: sequence.unverified]
        embeddings = []
        for placed in sequence.tiles_within(start, end):
            embedding = placed.tile.embedding
            first = max(start, placed.start)
            assert embedding is not None
            assert placed.first_encoded <= first
            rows = embedding[first - placed.first_encoded : end - placed.first_encoded]
            embeddings.append((first - start, rows))
        chunk = Chunk(
            tokens=sequence.tokens[start:end] + draft,
            start=start,
            logit_positions=[*logit_positions, *range(end, end + len(draft))],
            page_tables=self.cache.page_tables(sequence),
            state_ends=self.cache.state_ends(sequence),
            embeddings=embeddings,
            positions=sectioned_positions(sequence.tiles, start, end + len(draft)),
            state=sequence.state,
        )
        return self._drafts.prepare(sequence, chunk)

    def _preempt_for(self, sequence: Sequence, victim: Sequence) -> bool:
        """Returns false if that must wait, because others may count on the victim's chunk."""
        if victim in self._spans:
            self._deferred[sequence] = None
            return False
        self.running.remove(victim)
        bisect.insort_left(self.waiting, victim, key=_rank)
        self._release(victim)
        self._preemptions += 1
        return True

    def _release(self, sequence: Sequence, *, finished: bool = False) -> None:
        self.cache.release(sequence, finished=finished)
        sequence.unverified = 0
        sequence.state.value = None


def _rank(sequence: Sequence) -> int:
    return 1 if sequence.background else 0


def _tokens_left(sequence: Sequence) -> int:
    return sequence.end - sequence.computed


def _is_decode(sequence: Sequence) -> bool:
    return _tokens_left(sequence) == 1


def _is_replying(sequence: Sequence) -> bool:
    """Whether a scheduled sequence gets a further token of its reply from this step."""
    return not sequence.logit_positions and len(sequence.tokens) > sequence.prompt_length
