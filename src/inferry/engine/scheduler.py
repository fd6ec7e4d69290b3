"""Chooses each step's tokens. It knows no tensor, no kind of layer and nothing of sampling."""

import bisect
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from inferry.backends.base import Chunk
from inferry.engine.cache.manager import CacheManager, PageCopy
from inferry.engine.sequence import Sequence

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
    unshared_reading: float = 0.0  # The backend's, which makes drafts dearer.


class _Span(NamedTuple):
    """The part of a sequence that a step computes, without its draft."""

    start: int
    end: int
    logit_positions: list[int]


class _Refusal(NamedTuple):
    """A waiting sequence for which there was no room, and the pages that were in use then."""

    sequence: Sequence
    used_pages: int


class Scheduler:
    """Serves sequences in the order of their arrival, with background ones behind all others.

    When the cache runs out, the last running sequence is preempted. It waits again, and later
    resumes from whatever is still cached.
    """

    def __init__(self, cache: CacheManager, *, splits_prompts: bool = True) -> None:
        self.cache = cache
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._splits_prompts = splits_prompts
        self._spans: dict[Sequence, _Span] = {}  # Of the step that is being scheduled.
        self._preemptions = 0
        self._refused: _Refusal | None = None

    def add(self, sequence: Sequence) -> None:
        bisect.insort_right(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence in self.running else self.waiting
        queue.remove(sequence)
        self._refused = None
        self._release(sequence, finished=True)

    def schedule(self, budget: StepBudget) -> Batch:
        """Counts the chunks as computed, so the caller must run them before it asks again."""
        self._commit_last_step()
        self._preemptions = 0
        self._continue_running(budget, background=False)
        self._admit_waiting(budget, background=False)
        serves_others = bool(self._spans)
        if serves_others:
            if not self.waiting or self.waiting[0].background:
                self._add_drafts(budget)
            budget.tokens = min(budget.tokens, BACKGROUND_TOKENS)
            budget.counts_decodes = True
        self._continue_running(budget, background=True)
        self._admit_waiting(budget, background=True)
        if not serves_others and not self.waiting:
            self._add_drafts(budget)
        return self._take_batch()

    def undo(self, chunks: dict[Sequence, Chunk]) -> None:
        """Clears the cache after a step that failed, since its tokens were published unwritten.

        Every running sequence starts again.
        """
        for sequence, chunk in chunks.items():
            undrafted = [each for each in chunk.logit_positions if each < len(sequence.tokens)]
            sequence.logit_positions[:0] = undrafted
        while self.running:
            self._preempt()
        self.cache.clear()

    def _commit_last_step(self) -> None:
        for sequence in self.running:
            awaits_verdict = sequence.unverified and not sequence.logit_positions
            if not awaits_verdict:
                sequence.unverified = 0
                self.cache.commit(sequence)

    def _continue_running(self, budget: StepBudget, *, background: bool) -> None:
        for sequence in self.running:  # Preemption shortens the list, from its end.
            if sequence.background != background or not sequence.logit_positions:
                continue
            if budget.counts_decodes and budget.tokens <= 0:
                return
            while not self._try_schedule(sequence, budget):
                if self._preempt() is sequence:
                    break

    def _admit_waiting(self, budget: StepBudget, *, background: bool) -> None:
        while self.waiting and budget.tokens > 0:
            sequence = self.waiting[0]
            if sequence.background != background or not sequence.logit_positions:
                return
            if self._is_still_refused(sequence):
                return
            if self._try_schedule(sequence, budget):
                self._refused = None
                bisect.insort_right(self.running, self.waiting.popleft(), key=_rank)
                continue
            self._release(sequence)  # It may hold a prefix.
            if not self.running or _rank(self.running[-1]) <= _rank(sequence):
                self._refused = _Refusal(sequence, self.cache.use().used)
                return
            self._preempt()

    def _is_still_refused(self, sequence: Sequence) -> bool:
        """Trying a sequence costs as much as its prefix is long, so not every step does it."""
        refused = self._refused
        if refused is None or refused.sequence is not sequence:
            return False
        return self.cache.use().used >= refused.used_pages

    def _try_schedule(self, sequence: Sequence, budget: StepBudget) -> bool:
        """Gives a sequence its share of the step, which may be none. False means no room."""
        sits_out = False
        if sequence.end - sequence.computed > 1:
            # A position whose logits are wanted must be computed, even if it is cached.
            sits_out = not self.cache.reuse_prefix(sequence, sequence.logit_positions[0])
        start = sequence.computed
        end = start if sits_out else self._chunk_end(sequence, budget)
        if not self.cache.reserve(sequence, end):
            return False
        if end == start:
            return True

        logit_rows = bisect.bisect_left(sequence.logit_positions, end)
        is_decode = sequence.end - start == 1
        if not is_decode:
            self._refused = None  # A waiting sequence may share these tokens, and so need less.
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
        if sequence.end - start == 1:
            return end
        end = min(end, start + budget.tokens)
        if budget.logit_rows < len(sequence.logit_positions):
            end = min(end, sequence.logit_positions[budget.logit_rows])
        needs_whole_prompt = sequence.state.media or not self._splits_prompts
        if needs_whole_prompt and start == 0 and end > 0:
            return sequence.prompt_length
        return end

    def _add_drafts(self, budget: StepBudget) -> None:
        """Drafts take only the tokens and the room that are left over."""
        for sequence, span in self._spans.items():
            if not sequence.draft.tokens or sequence.logit_positions:
                continue
            worthwhile = len(sequence.draft.worthwhile(len(self._spans), budget.unshared_reading))
            length = min(worthwhile, budget.tokens, budget.logit_rows)
            while length and not self.cache.reserve(sequence, span.end, length):
                length -= 1
            sequence.unverified = length
            budget.tokens -= length
            budget.logit_rows -= length

    def _take_batch(self) -> Batch:
        chunks = {}
        started = []
        for sequence, span in self._spans.items():
            chunks[sequence] = self._chunk(sequence, span)
            if sequence.reused is None:
                sequence.reused = span.start
                started.append(sequence)
        self._spans = {}
        return Batch(chunks, started, self._preemptions, self.cache.take_copies())

    def _chunk(self, sequence: Sequence, span: _Span) -> Chunk:
        start, end, logit_positions = span
        draft = sequence.draft.tokens[: sequence.unverified]
        embeddings = []
        for first, _, tile in sequence.tiles_within(start, end):
            assert tile.embedding is not None
            rows = tile.embedding[max(0, start - first) : end - first]
            embeddings.append((max(0, first - start), rows))
        return Chunk(
            tokens=sequence.tokens[start:end] + draft,
            start=start,
            logit_positions=[*logit_positions, *range(end, end + len(draft))],
            page_tables=self.cache.page_tables(sequence),
            state_ends=self.cache.state_ends(sequence),
            embeddings=embeddings,
            state=sequence.state,
        )

    def _preempt(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        bisect.insort_left(self.waiting, sequence, key=_rank)
        self._preemptions += 1
        return sequence

    def _release(self, sequence: Sequence, *, finished: bool = False) -> None:
        self.cache.release(sequence, finished=finished)
        sequence.unverified = 0
        sequence.state.value = None


def _rank(sequence: Sequence) -> int:
    return 1 if sequence.background else 0
