"""From a step's logits to every token that they settle: sampled, drafted or forced."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from inferry.backends.base import Logits
from inferry.core.errors import InferryError
from inferry.engine.draft import Draft, Guess
from inferry.engine.guide import TokenGuide
from inferry.engine.sampler import Sampler, log_softmax
from inferry.engine.speculation.proposers import proposers_for


class Chosen(NamedTuple):
    """The tokens that one step adds to a reply."""

    tokens: list[tuple[int, Logits | None]]  # Each with its position's logprobs, if wanted.
    drafted: int  # How many of the first are the draft's.
    draft: Draft  # For the next step.
    failure: InferryError | None = None  # It matters only if the reply goes on past the tokens.


class Chooser:
    """Chooses the tokens of one reply.

    A token depends only on the tokens before it, so no draft can change a reply. The chooser
    keeps its own copy of them, because with a guide it runs outside the engine's thread.
    """

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        guide: TokenGuide | None,
        ends: Collection[int],
        max_tokens: int,
        *,
        scores: bool,
        forces: bool,
        drafts: bool,
    ) -> None:
        """`scores` asks for logprobs. `forces` lets a grammar add tokens that have no logits."""
        self._tokens = prompt.copy()
        self._sampler = sampler
        self._guide = guide
        self._ends = ends
        self._max_length = len(prompt) + max_tokens
        self._scores = scores
        self._forces = forces and not scores
        self._proposers = proposers_for(prompt, guide) if drafts else []

    def choose(self, rows: Logits, draft: Sequence[int]) -> Chosen:
        """Row i follows the draft's first i tokens. With a guide, this may be slow."""
        chosen: list[tuple[int, Logits | None]] = []
        accepted = 0
        while True:
            # A row is of use only while every token before it has been the draft's.
            follows_draft = accepted == len(chosen)
            row = rows[accepted] if follows_draft else None
            logprobs = log_softmax(row) if self._scores and row is not None else None
            token = self._next_token(row)
            if token is None:
                return Chosen(chosen, accepted, self._next_draft())
            if follows_draft and accepted < len(draft) and draft[accepted] == token:
                accepted += 1
            chosen.append((token, logprobs))
            try:
                reply_is_over = self._append(token)
            except InferryError as error:
                return Chosen(chosen, accepted, Draft(), error)
            if reply_is_over:
                return Chosen(chosen, accepted, Draft())

    @property
    def is_greedy(self) -> bool:
        return self._sampler.is_greedy

    @property
    def draft_room(self) -> int:
        """The step samples one more token than its draft has."""
        return self._max_length - len(self._tokens) - 1

    def guess(self, row: Logits, drafted: list[int]) -> Guess | None:
        """Only a draft's first token is held to the grammar, since further masks may be slow."""
        mask = self._guide.mask if self._guide and not drafted else None
        token, probability = self._sampler.guess(row, self._tokens + drafted, mask)
        return None if token in self._ends else Guess(token, probability)

    def _next_token(self, row: Logits | None) -> int | None:
        """None if the token cannot be known before another step."""
        if self._guide and self._forces and (forced := self._guide.forced) is not None:
            self._sampler.count(forced)
            return forced
        if row is None:
            return None
        return self._sampler.sample(row, self._tokens, self._guide.mask if self._guide else None)

    def _append(self, token: int) -> bool:
        """Returns whether the token ends the reply."""
        self._tokens.append(token)
        if token in self._ends:
            return True
        if self._guide and self._guide.advance(token):
            return True
        for proposer in self._proposers:
            proposer.add(token)
        return len(self._tokens) >= self._max_length

    def _next_draft(self) -> Draft:
        for proposer in self._proposers:
            draft = proposer.propose()
            if draft.tokens and self._guide:
                draft = draft.first(self._guide.allowed_prefix(draft.tokens))
            if draft.tokens:
                return draft.first(self.draft_room)
        return Draft()
