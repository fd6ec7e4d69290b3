"""How sure the model was of a part of its reply."""

import bisect
from collections.abc import Iterable
from itertools import accumulate

from inferry.batch.records import Result, TokenScore, mean_probability


class Confidence:
    """Maps spans of a reply's text to the probabilities of the tokens that spell them."""

    def __init__(self, result: Result) -> None:
        self._scores = result.logprobs or []
        # Some servers score text that they then trim, or leave tokens out.
        scored_text = b"".join(score.bytes for score in self._scores)
        text_start = scored_text.find(result.text.encode(errors="replace"))
        self._aligned = text_start >= 0
        # Both lists count in bytes of the scored text.
        self._token_ends = list(accumulate(len(score.bytes) for score in self._scores))
        widths = (len(letter.encode(errors="replace")) for letter in result.text)
        self._letter_starts = list(accumulate(widths, initial=text_start))

    def of(self, spans: Iterable[tuple[int, int]]) -> float | None:
        """The mean probability of the tokens in these spans of characters.

        Where the tokens do not spell the text, it is the mean of all of them.
        """
        scores = self._scores_within(spans) if self._aligned else self._scores
        mean = mean_probability(scores)
        return None if mean is None else round(mean, 4)

    def _scores_within(self, spans: Iterable[tuple[int, int]]) -> list[TokenScore]:
        scores = []
        for start, end in spans:
            if start < end:
                first = bisect.bisect_right(self._token_ends, self._letter_starts[start])
                last = bisect.bisect_left(self._token_ends, self._letter_starts[end])
                scores += self._scores[first : last + 1]
        return scores
