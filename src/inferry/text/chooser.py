"""From a step's logits to every token that they settle: sampled, drafted or forced."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from inferry.backends.base import Logits
from inferry.core.errors import InferryError
from inferry.text.drafts import Draft, Drafter
from inferry.text.sampler import Sampler, log_softmax

if TYPE_CHECKING:
    from inferry.text.guidance import Guide


class Chosen(NamedTuple):
    tokens: list[tuple[int, Logits | None]]  # Each with its position's logprobs, if wanted.
    drafted: int  # How many of the first are the draft's.
    draft: Draft  # For the next step.
    failure: InferryError | None = None  # It matters only if the reply goes on past the tokens.


class Chooser:
    """A token depends only on the tokens before it, so no draft can change a reply."""

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        guide: "Guide | None",
        ends: Collection[int],
        max_tokens: int,
        *,
        scores: bool,
        forces: bool,
        drafts: bool,
    ) -> None:
        self._tokens, self._sampler, self._guide, self._ends = prompt.copy(), sampler, guide, ends
        self._end, self._scores = len(prompt) + max_tokens, scores
        self._forces = forces and not scores
        self._drafter = Drafter(prompt) if drafts else None

    def choose(self, rows: Logits, draft: Sequence[int]) -> Chosen:
        """Row i follows the draft's first i tokens. With a guide, this may be slow."""
        chosen: list[tuple[int, Logits | None]] = []
        guide, drafted = self._guide, 0
        while True:
            row = rows[drafted] if drafted == len(chosen) else None
            token = guide.forced if guide and self._forces else None
            logprobs = log_softmax(row) if self._scores and row is not None else None
            if token is None:
                if row is None:
                    return Chosen(chosen, drafted, self._draft())
                token = self._sampler.sample(row, self._tokens, guide.mask if guide else None)
            else:
                self._sampler.count(token)
            drafted += drafted == len(chosen) < len(draft) and draft[drafted] == token
            chosen.append((token, logprobs))
            self._tokens.append(token)
            try:
                if token in self._ends or (guide and guide.advance(token)):
                    return Chosen(chosen, drafted, Draft())
            except InferryError as error:
                return Chosen(chosen, drafted, Draft(), error)
            if len(self._tokens) >= self._end:
                return Chosen(chosen, drafted, Draft())
            if self._drafter:
                self._drafter.add(token)

    def _draft(self) -> Draft:
        if not self._drafter:
            return Draft()
        tokens, chances = self._drafter.draft()
        if self._guide and self._guide.forced is not None:  # Only their logprobs are unknown.
            tokens = self._guide.forced_tokens()
            chances = [1.0] * len(tokens)
        elif self._guide:
            tokens = tokens[: self._guide.allowed_prefix(tokens)]
        count = min(len(tokens), self._end - len(self._tokens) - 1)
        return Draft(tokens[:count], chances[:count])
