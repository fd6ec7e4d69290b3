"""Notices a generation that has begun to repeat itself.

A loop is more than 4 + 12 / L repeats of a unit of L characters. Real documents repeat too, so
each kind of unit must also go on for longer than it would on a page.
"""

import re
from typing import NamedTuple

LONGEST_UNIT = 500
IGNORED_ENDING = 50  # A loop may break off into a few other characters.
MOST_CELLS = 100  # Equal cells in a row, or equal rows in a table.
MOST_PLACED_BLOCKS = 64  # Equal blocks that differ only in where they are said to be.
_TAG = re.compile(r"^[\w/]*>|</?\w*>|</?\w*$")  # A unit may begin and end inside one.
_CELL_BORDER = re.compile(r"[|\t]|<(?:[felux]cel|ched|rhed|t[dh])\b")
_ROW_BREAK = re.compile(r"\n|<nl>|<tr")
_LOCATION = re.compile(r"<loc_\d+>")


class Spans(NamedTuple):
    """The characters that a loop must cover, by its kind of unit."""

    words: int = 400
    numbers: int = 400
    layout: int = 4000  # Rules, leader dots, a run of one letter, and rows of a table.
    rows: int = MOST_CELLS


CONSTRAINED = Spans(words=4000, numbers=4000)  # A list of equal answers may be the right reply.
_ENDED = Spans(words=0)
_CUT = Spans(words=0, layout=1000, rows=0)


def _repeats_needed(unit: str, spans: Spans) -> int:
    twice, length = unit * 2, len(unit)
    letters = "".join(filter(str.isalnum, _TAG.sub("", twice)))
    if _CELL_BORDER.search(twice):
        return max(spans.rows, spans.layout // length) if _ROW_BREAK.search(twice) else MOST_CELLS
    if not letters or len(set(unit)) == 1:
        return spans.layout // length
    return -(-(spans.numbers if letters.isdigit() else spans.words) // length)


def _loops(text: str, spans: Spans, fewest: int = 0) -> bool:
    for length in range(1, min(LONGEST_UNIT, len(text) // 5) + 1):
        if text[-1] != text[-1 - length]:
            continue
        unit, repeats = text[-length:], max(fewest, 5 + 12 // length)
        # Only the shortest unit counts: any longer one would be several of it.
        repeated = text.endswith(unit * repeats) and unit not in (unit * 2)[1:-1]
        if repeated and text.endswith(unit * _repeats_needed(unit, spans)):
            return True
    return False


def ends_in_loop(text: str, *, cut: bool) -> bool:
    """For a reply that has ended. Repeated words are a loop however briefly they went on."""
    return any(_loops(each, _CUT if cut else _ENDED) for each in (text, text[:-IGNORED_ENDING]))


class LoopGuard:
    def __init__(self, spans: Spans | None = None) -> None:
        self._spans, self._tail = spans or Spans(), ""

    def is_looping(self, more: str) -> bool:
        text = self._tail = (self._tail + more)[-LONGEST_UNIT * MOST_CELLS :]
        if not more or len(text) < self._spans.words:
            return False
        if "<loc_" in text and (closing := text.rfind("</", -len(more) - 1)) >= 0:
            unplaced = _LOCATION.sub("", text[:closing])
            if _loops(unplaced, self._spans, MOST_PLACED_BLOCKS):
                return True
        return _loops(text, self._spans)
