"""Ascenders and descenders: where the ink has them, and whether a text's letters agree.

Other words may happen to have the widths of the printed ones. They seldom have their tall and
their hanging letters in the same places too.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.documents.scan.marks import Mask

# In heights of a small letter.
RISE = 1.2  # Above the baseline.
DROP = 0.24  # Below it.
WIDEST_STROKE = 1.6  # What is wider is an underline, or a run of capitals.
BASELINE_WINDOW = 12  # The baseline is followed in such steps, since a scan's lines may curve.
REACH = 0.35  # In average letters. A letter may stand so far from where its word's width puts it.

# Any other character may have either, in some font.
_NEVER_RISE = frozenset("acegmnopqrsuvwxyzавгдежзиклмнопрстухцчшщъыьэюяαγεηικμνοπρστυχω")
_NEVER_FALL = frozenset("abcdehiklmnorstuvwxABCDEFGHIKLMNOPRSTUVWXYZабвгеийклмнопстхчшъыьэюя")
_ALWAYS_RISE = frozenset("bdfhklб")
_ALWAYS_FALL = frozenset("gjpqyру")


class Strokes(NamedTuple):
    """The middles of a line's ascenders and descenders, from left to right."""

    rising: NDArray[np.float64]
    falling: NDArray[np.float64]


def find_strokes(line: Mask, left: int, height: float) -> Strokes:
    """`line` is the ink in a line's box, and `left` that box's place on the page, in pixels."""
    columns = np.flatnonzero(line.any(axis=0))
    inked = line[:, columns]
    tops, bottoms = inked.argmax(axis=0), len(line) - inked[::-1].argmax(axis=0)
    count = max(1, round(len(columns) / (BASELINE_WINDOW * height)))
    middles = [window.mean() for window in np.array_split(columns, count)]
    feet = [np.percentile(window, 62) for window in np.array_split(bottoms, count)]
    baseline = np.interp(columns, middles, feet)
    small = float(np.percentile(baseline - tops, 55))
    rising = columns[baseline - tops > RISE * small]
    falling = columns[bottoms - baseline > DROP * small]
    return Strokes(left + _middles(rising, small), left + _middles(falling, small))


def _middles(columns: NDArray[np.int64], height: float) -> NDArray[np.float64]:
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    return np.array([run.mean() for run in runs if 0 < len(run) <= WIDEST_STROKE * height])


def contradictions(text: str, widths: list[float], strokes: Strokes) -> int:
    """How many strokes have no letter to make them, and how many letters lack their stroke.

    `widths` are those of the text's characters, and the strokes are in shares of the word's width.
    """
    rights = np.cumsum(widths)[:, None]
    lefts = rights - np.array(widths)[:, None]
    count = 0
    for places, never, always in (
        (strokes.rising, _NEVER_RISE, _ALWAYS_RISE),
        (strokes.falling, _NEVER_FALL, _ALWAYS_FALL),
    ):
        across = places * rights[-1]
        is_near = (across > lefts - REACH) & (across < rights + REACH)  # [letter][stroke]
        may = [letter not in never for letter in text]
        must = [letter in always for letter in text]
        # A comma or a quotation mark may cling to a word's end.
        is_explained = is_near[may].any(axis=0) | (across > rights[-1] - REACH)
        count += int((~is_explained).sum() + (~is_near[must].any(axis=1)).sum())
    return count
