"""Drafts from a small model, or from the checkpoint's own prediction head."""

import time
from dataclasses import dataclass, field

import numpy as np

from inferry.backends.base import Chunk, Drafter, HiddenStates, Logits
from inferry.core.cache_layout import (
    DRAFT_CONTEXT,
    DRAFT_OPENING,
    MOST_DRAFT_MODEL_TOKENS,
    MOST_DRAFTING_SEQUENCES,
    MOST_STEP_TOKENS,
)
from inferry.engine.cache.manager import CacheManager
from inferry.engine.draft import Guess
from inferry.engine.sampler import require_finite
from inferry.engine.sequence import Sequence
from inferry.engine.speculation.cost import StepCost
from inferry.engine.speculation.hidden_states import RecentStates
from inferry.engine.speculation.hit_rates import HitRates


@dataclass
class _Mirror:
    """The end of a sequence, as a sequence of the draft model's own."""

    offset: int  # Where it begins in the original.
    sequence: Sequence
    guesses: list[Guess] = field(default_factory=list)  # All but the last have been computed.
    hidden: HiddenStates | None = None  # A head's own state, which led to the last guess.


class DraftModel:
    """Guesses tokens with a second model, which has a cache of its own.

    It follows a sequence only when it is asked to guess, so it costs nothing while it is not used.
    And it sees only the sequence's end: computing all of a long prompt would take longer than its
    drafts could save.
    """

    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        """`vocab_size` is the main model's. The two may be padded differently."""
        self._drafter = drafter
        self._vocab_size = vocab_size
        self._context = min(DRAFT_CONTEXT, drafter.max_context) - MOST_DRAFT_MODEL_TOKENS
        self.cache = CacheManager(drafter.cache_layout, drafter.cache_pages)
        self.step_cost = StepCost(drafter.step_work)
        self._mirrors: dict[Sequence, _Mirror] = {}
        self._states: dict[Sequence, RecentStates] = {}  # Only for a prediction head.
        self._hit_rates = {True: HitRates(), False: HitRates()}  # By whether a reply is greedy.

    def hit_rates(self, sequence: Sequence) -> HitRates:
        assert sequence.guesser
        return self._hit_rates[sequence.guesser.is_greedy]

    def prepare(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Has a chunk of the main model give the hidden states that a prediction head needs."""
        if not sequence.background:
            self._release_background()
        if not (self._drafter.hidden_size and sequence.guesser):
            return chunk
        if sequence not in self._states:
            if len(self._states) == MOST_DRAFTING_SEQUENCES:
                return chunk
            self._states[sequence] = RecentStates(self._drafter.hidden_size)
        return self._states[sequence].ask_of(chunk, len(sequence.tokens))

    def follow(self, sequences: list[Sequence]) -> None:
        """Hears of the tokens that these sequences have gained. It must come before new guesses."""
        for rates in self._hit_rates.values():
            rates.fade()
        for sequence in sequences:
            if states := self._states.get(sequence):
                states.drop_wrong_draft(sequence.tokens)
            if mirror := self._mirrors.get(sequence):
                self._follow(sequence, mirror)

    def backlog(self, sequence: Sequence) -> int:
        """The tokens that it must catch up with before its next guess, if none are cached."""
        mirror = self._mirrors.get(sequence)
        known = mirror.offset + mirror.sequence.computed if mirror else self._opening(sequence)
        return max(0, len(sequence.tokens) - known - 1)

    def guess_next(self, sequences: list[Sequence]) -> dict[Sequence, Guess]:
        """Runs one step, which gives each sequence a further guess.

        A sequence gets none if its reply would end, there is no room, or it is still catching up.
        """
        began = time.perf_counter()
        chunks = {}
        tokens = 0
        for sequence in sequences:
            mirror = self._mirror_of(sequence)
            if mirror is None or tokens >= MOST_STEP_TOKENS:
                continue
            if mirror.guesses:
                chunk = self._chunk_of_last_guess(mirror)
            else:
                chunk = self._chunk_to_catch_up(sequence, mirror, MOST_STEP_TOKENS - tokens)
            if chunk:
                chunks[sequence] = self._asking_for_hidden(chunk, mirror)
                tokens += len(chunk.tokens)
        for source, target in self.cache.take_copies():
            self._drafter.copy_page(source, target)
        if not chunks:
            return {}

        logits = self._drafter.forward(list(chunks.values()))
        require_finite(logits)
        guessing = [sequence for sequence, chunk in chunks.items() if chunk.logit_positions]
        guesses = {}
        for sequence, row in zip(guessing, logits, strict=True):
            assert sequence.guesser
            earlier = self._mirrors[sequence].guesses
            guess = sequence.guesser.guess(self._as_main_row(row), [each.token for each in earlier])
            if guess:
                earlier.append(guess)
                guesses[sequence] = guess
        self.step_cost.observe(tokens, time.perf_counter() - began)
        return guesses

    def release(self, sequence: Sequence) -> None:
        self._close(sequence)
        self._states.pop(sequence, None)

    def _release_background(self) -> None:
        """Those get no drafts while others are served, so they must not keep others' places."""
        for sequence in self._mirrors.keys() | self._states.keys():
            if sequence.background:
                self.release(sequence)

    def _follow(self, sequence: Sequence, mirror: _Mirror) -> None:
        own = mirror.sequence
        gained = sequence.tokens[mirror.offset + len(own.tokens) :]
        if not gained and own.computed == len(own.tokens):  # Its step never ran.
            self._close(sequence)
            return
        right = 0
        for guess, token in zip(mirror.guesses, gained, strict=False):
            self.hit_rates(sequence).record(guess.confidence, right=guess.token == token)
            if guess.token != token:
                break
            right += 1
        # A head computes right guesses again, now that it has the main model's states for them.
        if right and not self._drafter.hidden_size:
            own.computed += min(right, len(mirror.guesses) - 1, len(gained) - 1)
        own.tokens += self._known_to_drafter(gained)
        mirror.guesses = []
        self.cache.commit(own)

        is_far_behind = mirror.offset + own.computed < self._opening(sequence)
        if (is_far_behind and not self._awaits_states(sequence)) or len(own.tokens) > self._context:
            self._close(sequence)

    def _opening(self, sequence: Sequence) -> int:
        """Where a new mirror of this sequence would begin."""
        length = len(sequence.tokens)
        if self._drafter.hidden_size:
            states = self._states.get(sequence)
            return states.first_with_state_before(length) if states else length
        # At a round position, where that of the last turn, or of another choice, has begun too.
        step = min(DRAFT_OPENING, self._context // 4)
        return max(0, length // step - 1) * step

    def _awaits_states(self, sequence: Sequence) -> bool:
        """Whether a head lacks the last states. For forced tokens, the coming step gives them."""
        return self._opening(sequence) == len(sequence.tokens)

    def _mirror_of(self, sequence: Sequence) -> _Mirror | None:
        if self._awaits_states(sequence):
            return None
        if sequence not in self._mirrors:
            if len(self._mirrors) == MOST_DRAFTING_SEQUENCES:
                return None
            offset = self._opening(sequence)
            tokens = self._known_to_drafter(sequence.tokens[offset:])
            own = Sequence(tokens, [], prompt_length=len(tokens))
            # What a head computes depends on more than its own tokens, so none of it is reused.
            own.keeps_cache = sequence.keeps_cache and not self._drafter.hidden_size
            self._mirrors[sequence] = _Mirror(offset, own)
        return self._mirrors[sequence]

    def _close(self, sequence: Sequence) -> None:
        if mirror := self._mirrors.pop(sequence, None):
            self.cache.release(mirror.sequence, finished=True)

    def _chunk_to_catch_up(self, sequence: Sequence, mirror: _Mirror, most: int) -> Chunk | None:
        own = mirror.sequence
        last = len(own.tokens) - 1
        own.logit_positions = [last]
        may_reuse = own.computed == 0 and not self._drafter.hidden_size
        if may_reuse and not self.cache.reuse_prefix(own, last):
            return None
        start = own.computed
        end = min(last + 1, start + most)
        if not self.cache.reserve(own, end):
            self._close(sequence)
            return None
        own.computed = end
        hidden = None
        if self._drafter.hidden_size:
            hidden = self._states[sequence].leading_to(mirror.offset + start, mirror.offset + end)
        return Chunk(
            tokens=own.tokens[start:end],
            start=start,
            logit_positions=[last] if end > last else [],
            page_tables=self.cache.page_tables(own),
            state_ends=self.cache.state_ends(own),
            hidden_in=hidden,
        )

    def _chunk_of_last_guess(self, mirror: _Mirror) -> Chunk | None:
        own = mirror.sequence
        if not self.cache.reserve(own, own.computed, len(mirror.guesses)):
            return None
        position = own.computed + len(mirror.guesses) - 1
        page_tables, state_ends = self.cache.tables_for_drafted(own, position)
        return Chunk(
            tokens=self._known_to_drafter([mirror.guesses[-1].token]),
            start=position,
            logit_positions=[position],
            page_tables=page_tables,
            state_ends=state_ends,
            hidden_in=mirror.hidden,
        )

    def _asking_for_hidden(self, chunk: Chunk, mirror: _Mirror) -> Chunk:
        if not self._drafter.hidden_size:
            return chunk
        mirror.hidden = np.zeros((1, self._drafter.hidden_size), np.float32)
        return chunk._replace(hidden_out=mirror.hidden)

    def _known_to_drafter(self, tokens: list[int]) -> list[int]:
        return [min(token, self._drafter.vocab_size - 1) for token in tokens]

    def _as_main_row(self, row: Logits) -> Logits:
        if len(row) >= self._vocab_size:
            return row[: self._vocab_size]
        return np.pad(row, (0, self._vocab_size - len(row)), constant_values=row.min())
