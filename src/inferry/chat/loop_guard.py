"""Notices a generation that has begun to repeat itself.

A loop is more than 4 + 12 / L repeats of a unit of L characters. Real documents repeat too, so
each kind of unit must also go on for longer than it would on a page.
"""

import math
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


class LoopLengths(NamedTuple):
    """How many characters a loop must cover, by its kind of unit."""

    words: int = 400
    numbers: int = 400
    layout: int = 4000  # Rules, leader dots, a run of one letter, and rows of a table.
    rows: int = MOST_CELLS  # A table's row must also repeat this many times.


# Under a constraint, a list of equal answers may be the right reply.
CONSTRAINED = LoopLengths(words=4000, numbers=4000)
_ENDED = LoopLengths(words=0)  # For a reply that has ended by itself.
_CUT = LoopLengths(words=0, layout=1000, rows=0)  # For one that was cut short.


def _repeats_needed(unit: str, lengths: LoopLengths) -> int:
    """How often this unit must repeat to go on for longer than it would on a page."""
    twice = unit * 2  # A unit may begin anywhere, and two of them show each tag whole.
    if _CELL_BORDER.search(twice):
        if _ROW_BREAK.search(twice):
            return max(lengths.rows, lengths.layout // len(unit))
        return MOST_CELLS
    letters = "".join(filter(str.isalnum, _TAG.sub("", twice)))
    if not letters or len(set(unit)) == 1:
        return lengths.layout // len(unit)
    characters = lengths.numbers if letters.isdigit() else lengths.words
    return math.ceil(characters / len(unit))


def _loops(text: str, lengths: LoopLengths, fewest_repeats: int = 0) -> bool:
    """Whether the text ends in a loop."""
    for length in range(1, min(LONGEST_UNIT, len(text) // 5) + 1):
        if text[-1] != text[-1 - length]:
            continue
        unit = text[-length:]
        repeats = max(fewest_repeats, 5 + 12 // length)
        if not text.endswith(unit * repeats):
            continue
        # Only the shortest unit counts: any longer one would be several of it.
        is_shortest = unit not in (unit * 2)[1:-1]
        if is_shortest and text.endswith(unit * _repeats_needed(unit, lengths)):
            return True
    return False


def ends_in_loop(text: str, *, cut: bool) -> bool:
    """Whether a finished reply looped. Repeated words count however briefly they went on."""
    lengths = _CUT if cut else _ENDED
    return _loops(text, lengths) or _loops(text[:-IGNORED_ENDING], lengths)


class LoopGuard:
    """Watches one reply for a loop while it streams."""

    def __init__(self, lengths: LoopLengths | None = None) -> None:
        self._lengths = lengths or LoopLengths()
        self._tail = ""

    def is_looping(self, more: str) -> bool:
        """Takes the reply's next text, and returns whether the reply now ends in a loop."""
        self._tail = (self._tail + more)[-LONGEST_UNIT * MOST_CELLS :]
        if not more or len(self._tail) < self._lengths.words:
            return False
        return self._repeats_placed_block(more) or _loops(self._tail, self._lengths)

    def _repeats_placed_block(self, more: str) -> bool:
        """Compares DocTags blocks without their locations, each time that one closes."""
        closing = self._tail.rfind("</", -len(more) - 1)
        if closing < 0 or "<loc_" not in self._tail:
            return False
        unplaced = _LOCATION.sub("", self._tail[:closing])
        return _loops(unplaced, self._lengths, MOST_PLACED_BLOCKS)
