"""Notices a generation that has begun to repeat itself."""

import re

LONGEST_UNIT = 500
# Real documents repeat too, so a loop must also have gone on for this many characters. Rules,
# leader dots and tables of equal cells get much more room than words do.
PROSE_SPAN = 400
LAYOUT_SPAN = 4000
_WORD = re.compile(r"[^\W\d_]")
_CELL_BORDER = re.compile(r"[|<\t]")
_KEPT = 2 * LAYOUT_SPAN


class LoopGuard:
    def __init__(self) -> None:
        self._tail = ""

    def is_looping(self, more: str) -> bool:
        """Whether the text now ends in more than 4 + 12 / L repeats of a unit of L characters."""
        text = self._tail = (self._tail + more)[-_KEPT:]
        if not more or len(text) < PROSE_SPAN:
            return False
        for length in range(1, min(LONGEST_UNIT, len(text) // 5) + 1):
            if text[-1] != text[-1 - length]:
                continue
            unit = text[-length:]
            prose = _WORD.search(unit) and not _CELL_BORDER.search(unit)
            repeats = max(5 + 12 // length, -(-(PROSE_SPAN if prose else LAYOUT_SPAN) // length))
            if text.endswith(unit * repeats):
                return True
        return False
