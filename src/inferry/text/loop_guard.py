"""Notices a generation that has begun to repeat itself."""

import re

LONGEST_UNIT = 500
# Real documents repeat too, so a reply is stopped only once a loop has gone on for this many
# characters. Rules, leader dots and tables of equal cells get much more room than words do.
PROSE_SPAN = 400
LAYOUT_SPAN = 4000
CUT_LAYOUT_SPAN = 1000  # Where the token limit came first.
IGNORED_ENDING = 50  # A loop may break off into a few other characters.
_TAG = re.compile(r"^[\w/]*>|</?\w*>|</?\w*$")  # A unit may begin and end inside one.
_WORD = re.compile(r"[^\W\d_]")
_CELL_BORDER = re.compile(r"[|\t]|<(?:[felux]cel|ched|rhed|t[dh])\b")


def _loops(text: str, prose_span: int, layout_span: int) -> bool:
    """Whether the text ends in more than 4 + 12 / L repeats of a unit of L characters."""
    for length in range(1, min(LONGEST_UNIT, len(text) // 5) + 1):
        if text[-1] != text[-1 - length]:
            continue
        unit, repeats = text[-length:], 5 + 12 // length
        if not text.endswith(unit * repeats):
            continue
        prose = _WORD.search(_TAG.sub("", unit * 2)) and not _CELL_BORDER.search(unit * 2)
        span = prose_span if prose else layout_span
        if text.endswith(unit * -(-span // length)):
            return True
        if text.endswith(unit * -(-2 * LONGEST_UNIT // length)):
            break  # Any longer unit would only be some of these.
    return False


def ends_in_loop(text: str, *, cut: bool) -> bool:
    """For a reply that has ended. Repeated words are a loop however briefly they went on."""
    layout_span = CUT_LAYOUT_SPAN if cut else LAYOUT_SPAN
    return any(_loops(each, 0, layout_span) for each in (text, text[:-IGNORED_ENDING]))


class LoopGuard:
    def __init__(self) -> None:
        self._tail = ""

    def is_looping(self, more: str) -> bool:
        self._tail = (self._tail + more)[-2 * LAYOUT_SPAN :]
        return (
            bool(more)
            and len(self._tail) >= PROSE_SPAN
            and _loops(self._tail, PROSE_SPAN, LAYOUT_SPAN)
        )
