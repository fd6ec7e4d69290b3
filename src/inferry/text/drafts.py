"""Prompt lookup: guesses that a text goes on as it did when it last had the same ending."""

import sys
from typing import NamedTuple

LONGEST_MATCH = 8
LONGEST_DRAFT = 16
# Reading the weights costs a step about as much as computing this many tokens.
STEP_COST = 6
MEMORY = 0.95  # How much of a record each new outcome keeps.


class Draft(NamedTuple):
    tokens: list[int] = []  # noqa: RUF012 (it is never changed)
    chances: list[float] = []  # noqa: RUF012 (of each being right, with all before it)

    def worthwhile(self, sequences: int) -> list[int]:
        """Each token must raise the expected tokens per cost of a step that this many share."""
        gain, cost = 1.0, 1 + STEP_COST / sequences
        for count, chance in enumerate(self.chances):
            if chance <= gain / cost:
                return self.tokens[:count]
            gain, cost = gain + chance, cost + 1
        return self.tokens


def _spell(token: int) -> str:
    """As a character, so that `str.rfind` does the searching."""
    return chr(token % (sys.maxunicode + 1))


class Drafter:
    """It scores its guess at every token, drafted or not, so learning what works costs nothing."""

    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(_spell, tokens))
        # By the length of the match: the share of guesses that were right, and its weight.
        self._rates = [length / (length + 4) for length in range(LONGEST_MATCH + 1)]
        self._weights = [2.0] * len(self._rates)
        self._match = 0  # The length of the ending that also stands before `_source`.
        self._source = 0
        self._search(LONGEST_MATCH)

    def add(self, token: int) -> None:
        self._text += _spell(token)
        match, right = self._match, self._text[self._source] == self._text[-1]
        self._weights[match] = self._weights[match] * MEMORY + 1
        self._rates[match] += (right - self._rates[match]) / self._weights[match]
        if right and match >= LONGEST_MATCH - 1:
            self._match, self._source = LONGEST_MATCH, self._source + 1
        else:
            self._search(min(match + 1, LONGEST_MATCH))

    def _search(self, longest: int) -> None:
        text, self._match = self._text, 0
        for length in range(1, min(longest, len(text) - 1) + 1):
            if (at := text.rfind(text[-length:], 0, -1)) < 0:
                break
            self._match, self._source = length, at + length

    def draft(self) -> Draft:
        if not self._match:
            return Draft()
        following = self._text[self._source : self._source + LONGEST_DRAFT]
        chances, chance = [], 1.0
        for place in range(len(following)):
            chance *= self._rates[min(self._match + place, LONGEST_MATCH)]
            chances.append(chance)
        return Draft(list(map(ord, following)), chances)
