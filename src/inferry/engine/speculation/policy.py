"""Decides, for each step, where drafts come from and how many of their tokens are checked."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from inferry.backends.base import Chunk, StepWork
from inferry.core.cache_layout import MOST_DRAFT_MODEL_TOKENS
from inferry.engine.draft import Draft
from inferry.engine.sequence import Sequence
from inferry.engine.speculation.cost import StepCost
from inferry.engine.speculation.draft_model import DraftModel

# While a draft model is not used, its cost is believed to fall by this much a step. Otherwise one
# slow spell of the machine could rule it out for good.
COST_FADING = 0.998
USUAL_REPLY_STEPS = 100  # Catching up with a text must pay within so many.

log = logging.getLogger("inferry")


class StepRoom(NamedTuple):
    """What a step has, and could take, before any draft is added."""

    sequences: int  # Each counts as one token.
    most_drafted: int


class _Plan(NamedTuple):
    tokens_per_second: float
    lengths: Counter[Sequence]


class DraftPolicy:
    """Seeks the most tokens a second, from measured chances and measured costs.

    The grammar and the text itself give drafts for nothing. The draft model is asked where it is
    likelier to be right, and for one more token as long as that raises the expected speed. Of all
    drafted tokens, the step then checks the likeliest, as many as pay. Where nothing pays, as in a
    full batch, nothing is drafted.
    """

    def __init__(self, work: StepWork, model: DraftModel | None = None) -> None:
        """`work` is the main model's."""
        self.step_cost = StepCost(work)
        self.model = model

    def plan(self, sequences: list[Sequence], room: StepRoom) -> Counter[Sequence]:
        """How many tokens to check of each sequence's draft, which it may replace."""
        drafts = {sequence: sequence.draft for sequence in sequences}
        spent = 0.0
        if self.model:
            with self._dropping_model_if_it_fails():
                spent = self._ask_model(self.model, drafts, room)
        for sequence, draft in drafts.items():
            sequence.draft = draft
        return self._best_plan(drafts, room, spent).lengths

    def prepare(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Gives the chunk as the main model should run it."""
        return self.model.prepare(sequence, chunk) if self.model else chunk

    def release(self, sequence: Sequence) -> None:
        if self.model:
            with self._dropping_model_if_it_fails():
                self.model.release(sequence)

    def trim(self) -> None:
        if self.model:
            self.model.cache.clear()

    @contextlib.contextmanager
    def _dropping_model_if_it_fails(self) -> Iterator[None]:
        """No reply needs the draft model, so none should fail with it."""
        try:
            yield
        except Exception:
            log.exception("the draft model failed, and is no longer used")
            self.model = None

    def _ask_model(self, model: DraftModel, drafts: dict[Sequence, Draft], room: StepRoom) -> float:
        """Puts the model's drafts where they are better, and returns the seconds that they cost."""
        model.follow(list(drafts))
        guessed = {each: Draft() for each in drafts if _prefers_model(model, each)}
        going_on = list(guessed)
        spent = 0.0
        while going_on := self._worth_another_guess(model, going_on, drafts, guessed, room, spent):
            guesses = model.guess_next(going_on)
            if guesses:
                spent += model.step_cost.seconds(len(guesses))
            for sequence, guess in guesses.items():
                chance = model.hit_rates(sequence).chance(guess.confidence)
                guessed[sequence] = guessed[sequence].followed_by(guess.token, chance)
                drafts[sequence] = _better(sequence.draft, guessed[sequence])
            going_on = list(guesses)
        if room.sequences == 1 and guessed and not spent:
            model.step_cost.scale(COST_FADING)
        return spent

    def _worth_another_guess(
        self,
        model: DraftModel,
        sequences: list[Sequence],
        drafts: dict[Sequence, Draft],
        guessed: dict[Sequence, Draft],
        room: StepRoom,
        spent: float,
    ) -> list[Sequence]:
        """Those whose next guess would be checked, if it were as good as usual."""
        hoped = {
            sequence: guessed[sequence].followed_by(0, model.hit_rates(sequence).overall)
            for sequence in sequences
            if len(guessed[sequence].tokens) < _longest_draft(sequence)
        }
        if not hoped:
            return []
        cost = model.step_cost.seconds(len(hoped))
        cost += sum(_share_of_catching_up(model, sequence) for sequence in hoped)
        more = self._best_plan(drafts | hoped, room, spent + cost)
        if more.tokens_per_second <= self._best_plan(drafts, room, spent).tokens_per_second:
            return []
        return [each for each, draft in hoped.items() if more.lengths[each] == len(draft.tokens)]

    def _best_plan(self, drafts: dict[Sequence, Draft], room: StepRoom, spent: float) -> _Plan:
        """Takes tokens in the order of their chances, while each raises the speed."""
        offers = [(chance, each) for each, draft in drafts.items() for chance in draft.chances]
        offers.sort(key=lambda offer: -offer[0])
        expected = float(room.sequences)
        speed = expected / (spent + self.step_cost.seconds(room.sequences))
        lengths: Counter[Sequence] = Counter()
        for count, (chance, sequence) in enumerate(offers[: room.most_drafted], 1):
            expected += chance
            with_it = expected / (spent + self.step_cost.seconds(room.sequences + count))
            if with_it <= speed:
                break
            speed = with_it
            lengths[sequence] += 1
        return _Plan(speed, lengths)


def _prefers_model(model: DraftModel, sequence: Sequence) -> bool:
    if sequence.guesser is None:
        return False
    chances = sequence.draft.chances
    return not chances or chances[0] < model.hit_rates(sequence).overall


def _share_of_catching_up(model: DraftModel, sequence: Sequence) -> float:
    """The seconds of it that fall to one step."""
    assert sequence.guesser
    steps = min(USUAL_REPLY_STEPS, 1 + sequence.guesser.draft_room // 2)
    return model.backlog(sequence) * model.step_cost.computing / steps


def _longest_draft(sequence: Sequence) -> int:
    assert sequence.guesser
    return min(MOST_DRAFT_MODEL_TOKENS, sequence.guesser.draft_room)


def _better(free: Draft, guessed: Draft) -> Draft:
    return free if sum(free.chances) > sum(guessed.chances) else guessed
