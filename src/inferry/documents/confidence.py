"""How sure the model was of a part of its reply."""

import bisect
from collections.abc import Iterable
from itertools import accumulate

from inferry.batch.records import Result, mean_probability


class Confidence:
    def __init__(self, result: Result) -> None:
        self._scores = result.logprobs or []
        # Some servers score text that they then trim, or leave tokens out.
        shift = b"".join(score.bytes for score in self._scores).find(
            result.text.encode(errors="replace")
        )
        self._aligned = shift >= 0
        self._token_ends = list(accumulate(len(score.bytes) for score in self._scores))
        widths = (len(letter.encode(errors="replace")) for letter in result.text)
        self._letter_starts = list(accumulate(widths, initial=shift))

    def of(self, spans: Iterable[tuple[int, int]]) -> float | None:
        """The mean probability of the tokens in these spans of characters, or else of all."""
        scores = []
        for start, end in spans if self._aligned else ():
            first = bisect.bisect_right(self._token_ends, self._letter_starts[start])
            last = bisect.bisect_left(self._token_ends, self._letter_starts[end])
            scores += self._scores[first : last + 1] if start < end else []
        mean = mean_probability(scores if self._aligned else self._scores)
        return None if mean is None else round(mean, 4)
