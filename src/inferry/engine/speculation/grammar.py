"""Drafts from a grammar."""

from inferry.engine.draft import Draft
from inferry.engine.guide import TokenGuide


class GrammarProposer:
    """Proposes the tokens that a grammar forces.

    Such tokens usually join a reply with no logits at all. They are drafted where the request
    wants their logprobs, so that one step scores them together.
    """

    def __init__(self, guide: TokenGuide) -> None:
        self._guide = guide

    def add(self, token: int) -> None:
        """The guide has been told already."""

    def propose(self) -> Draft:
        if self._guide.forced is None:
            return Draft()
        tokens = self._guide.forced_tokens()
        return Draft(tokens, [1.0] * len(tokens))
