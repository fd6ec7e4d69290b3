"""Which proposers a sequence uses."""

from inferry.engine.guide import TokenGuide
from inferry.engine.speculation.base import Proposer
from inferry.engine.speculation.grammar import GrammarProposer
from inferry.engine.speculation.prompt_lookup import PromptLookup


def proposers_for(prompt: list[int], guide: TokenGuide | None) -> list[Proposer]:
    """The surest comes first, since a step takes the first draft that is not empty."""
    proposers: list[Proposer] = []
    if guide:
        proposers.append(GrammarProposer(guide))
    proposers.append(PromptLookup(prompt))
    return proposers
