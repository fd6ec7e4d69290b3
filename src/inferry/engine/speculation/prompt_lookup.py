"""Drafts from the sequence's own earlier text."""

import sys

from inferry.engine.draft import Draft

LONGEST_MATCH = 8
LONGEST_DRAFT = 16
DECAY = 0.95  # The weight that earlier outcomes keep when a new one is recorded.


def _as_character(token: int) -> str:
    """Tokens are kept as a string, so that `str.rfind` does the searching."""
    return chr(token % (sys.maxunicode + 1))


class PromptLookup:
    """Proposes that the text goes on as it did when it last had the same ending.

    It scores its guess at every token, drafted or not, so learning what works costs nothing.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(_as_character, tokens))
        # By the length of the match: the share of guesses that were right, and its weight.
        self._hit_rates = [length / (length + 4) for length in range(LONGEST_MATCH + 1)]
        self._weights = [2.0] * len(self._hit_rates)
        # The text's last `_match_length` tokens also stand just before `_match_end`.
        self._match_length = 0
        self._match_end = 0
        self._search(LONGEST_MATCH)

    def add(self, token: int) -> None:
        self._text += _as_character(token)
        length = self._match_length
        guessed_right = self._text[self._match_end] == self._text[-1]
        outcome = 1.0 if guessed_right else 0.0
        self._weights[length] = self._weights[length] * DECAY + 1
        self._hit_rates[length] += (outcome - self._hit_rates[length]) / self._weights[length]
        if guessed_right and length + 1 >= LONGEST_MATCH:
            self._match_length = LONGEST_MATCH
            self._match_end += 1
        else:
            self._search(min(length + 1, LONGEST_MATCH))

    def propose(self) -> Draft:
        if not self._match_length:
            return Draft()
        following = self._text[self._match_end : self._match_end + LONGEST_DRAFT]
        chances = []
        chance = 1.0
        for place in range(len(following)):
            chance *= self._hit_rates[min(self._match_length + place, LONGEST_MATCH)]
            chances.append(chance)
        return Draft(list(map(ord, following)), chances)

    def _search(self, longest: int) -> None:
        """Finds the latest earlier place that has the longest ending of the text."""
        text = self._text
        self._match_length = 0
        for length in range(1, min(longest, len(text) - 1) + 1):
            start = text.rfind(text[-length:], 0, -1)
            if start < 0:
                break
            self._match_length = length
            self._match_end = start + length
