"""An edit distance between two series of word widths: those of a text, and those of some ink."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Widths = NDArray[np.float64]  # In average small letters, unless they are said to be in pixels.

# Fonts differ, and so does the spread of ink. A word's width may be off by so much at no cost.
SLACK = 0.25
SLACK_SHARE = 0.06
SPACE = 0.55
MOST_JOINED = 4  # So many words may look like one, and one word like so many.
JOIN_COST = 1.0

# A word of the text as one or several of the ink's, or several that look like one.
_PAIRS = [(1, n) for n in range(1, MOST_JOINED + 1)] + [(n, 1) for n in range(2, MOST_JOINED + 1)]


class Leeway(NamedTuple):
    """For each word of the text, the widths that it may have if it is code or a formula."""

    narrowest: Widths
    widest: Widths
    cost: Widths  # Of taking the word so.
    split_cost: Widths  # Of each gap in its ink.

    def of(self, order: NDArray[np.intp]) -> "Leeway":
        return Leeway(*(each[order] for each in self))


class Step(NamedTuple):
    """Some words of the text, and those of the ink that they go with. Either may be none."""

    text: slice
    ink: slice
    cost: float


class Alignment:
    """Aligns each row of `text` with the same row of `ink`, so that many sizes are tried at once.

    `gaps` has the width of the space after each word of the ink.
    """

    def __init__(self, text: Widths, leeway: Leeway, ink: Widths, gaps: Widths) -> None:
        self._text, self._leeway, self._ink, self._gaps = text, leeway, ink, gaps
        self._least_widths = np.minimum(text, leeway.narrowest)
        self._text_runs = _runs(text, np.full_like(text, SPACE))
        self._ink_runs = _runs(ink, gaps)

    def best_row(self) -> tuple[float, "Alignment"]:
        """The least cost of any row, and the alignment of that row alone."""
        costs = deque(self._costs(), maxlen=1)[0][:, -1]
        best = [int(costs.argmin())]
        alone = Alignment(self._text[best], self._leeway, self._ink[best], self._gaps[best])
        return float(costs.min()), alone

    def cost_in_any_order(self, steps: list[Step]) -> float:
        """The least cost of just the words of these steps, where each side is sorted by width."""
        text = [word for step in steps for word in range(step.text.start, step.text.stop)]
        ink = [word for step in steps for word in range(step.ink.start, step.ink.stop)]
        order = np.array(text, np.intp)[self._text[0, text].argsort()]
        found = np.sort(self._ink[:, ink])
        gaps = np.full_like(found, SPACE)
        return Alignment(self._text[:, order], self._leeway.of(order), found, gaps).best_row()[0]

    def steps(self) -> list[Step]:
        """The best alignment of the first row."""
        costs = [row[0].copy() for row in self._costs()]
        i, j = self._text.shape[1], self._ink.shape[1]
        steps = []
        while i or j:
            step = min(
                self._last_steps(i, j),
                key=lambda step: costs[step.text.start][step.ink.start] + step.cost,
            )
            steps.append(step)
            i, j = step.text.start, step.ink.start
        return steps[::-1]

    def _costs(self) -> Iterator[Widths]:
        """Column j of result i is the least cost of i words of the text and j of the ink."""
        skipped_ink = np.pad(_skip_cost(self._ink).cumsum(axis=1), ((0, 0), (1, 0)))
        costs = [skipped_ink]
        yield skipped_ink
        for word in range(self._text.shape[1]):
            row = costs[-1] + _skip_cost(self._least_widths[:, word, None])
            for of_text, of_ink, cost in self._matches(word + 1, self._ink_runs):
                before = costs[-of_text][:, :-of_ink]
                np.minimum(row[:, of_ink:], before + cost, out=row[:, of_ink:])
            row = np.minimum.accumulate(row - skipped_ink, axis=1) + skipped_ink
            costs = [*costs[1 - MOST_JOINED :], row]
            yield row

    def _last_steps(self, i: int, j: int) -> Iterator[Step]:
        """Each way for an alignment of i words of the text and j of the ink to end."""
        if j:
            yield Step(slice(i, i), slice(j - 1, j), float(_skip_cost(self._ink[0, j - 1])))
        if i:
            cost = _skip_cost(self._least_widths[0, i - 1])
            yield Step(slice(i - 1, i), slice(j, j), float(cost))
        ending = {n: runs[:1, j - n, None] for n, runs in self._ink_runs.items() if n <= j}
        for of_text, of_ink, cost in self._matches(i, ending):
            yield Step(slice(i - of_text, i), slice(j - of_ink, j), float(cost[0, 0]))

    def _matches(self, end: int, ink_runs: dict[int, Widths]) -> Iterator[tuple[int, int, Widths]]:
        """Each way to pair the last words before `end` with these runs of ink.

        It is how many words it takes of the text and of the ink, and its cost for each run.
        """
        for of_text, of_ink in _PAIRS:
            if of_text > end or of_ink not in ink_runs:
                continue
            found, joins = ink_runs[of_ink], of_text + of_ink - 2
            wanted = self._text_runs[of_text][:, end - of_text, None]
            cost = _match_cost(wanted, found) + JOIN_COST * joins
            if of_text == 1:
                narrowest, widest, font_cost, split_cost = (each[end - 1] for each in self._leeway)
                in_leeway = _match_cost(found.clip(narrowest, widest), found)
                cost = np.minimum(cost, in_leeway + font_cost + split_cost * joins)
            yield of_text, of_ink, cost


def _match_cost(wanted: Widths, found: Widths) -> Widths:
    return 2 * np.maximum(np.abs(found - wanted) - (SLACK + SLACK_SHARE * wanted), 0)


def _skip_cost(widths: Widths) -> Widths:
    """A mark as narrow as one letter may be a bullet, a list's number or a speck."""
    return np.where(widths < 1.4, 0.2, widths + SPACE)


def _runs(widths: Widths, gaps: Widths) -> dict[int, Widths]:
    """By their number, the widths of consecutive words with the gaps between them."""
    starts = np.pad((widths + gaps).cumsum(axis=1), ((0, 0), (1, 0)))[:, :-1]
    ends, words = starts + widths, widths.shape[1]
    counts = range(1, min(MOST_JOINED, words) + 1)
    return {count: ends[:, count - 1 :] - starts[:, : words - count + 1] for count in counts}
