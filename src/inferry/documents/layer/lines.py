"""Words into lines, and the white space between them."""

import functools
import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import TypeVar

from inferry.documents.layer.words import (
    Rectangle,
    Word,
    around,
    count_letters,
    overlap_across,
    overlap_down,
    usual_size,
)

SPACE = 0.13  # Ems. A narrower gap between two words is a change of font, and no space.
CELL_GAP = 0.8  # Ems. No space is this wide, except in a badly justified line.

Span = tuple[float, float]
Item = TypeVar("Item", bound=Rectangle)


@dataclass(eq=False)
class Line(Rectangle):
    """The words on one baseline with their superscripts and subscripts, from left to right."""

    words: list[Word]
    baseline: float
    size: float

    @classmethod
    def of(cls, words: Iterable[Word]) -> "Line":
        ordered = sorted(words, key=lambda word: (word.left, word.order))
        printed = [word for word in ordered if word.kind == "text" and not word.font.extension]
        size = _main_size(printed or ordered)
        main = [word for word in printed or ordered if word.size == size]
        baseline = max(main, key=lambda word: len(word.text)).baseline
        area = around(ordered)
        return cls(area.left, area.top, area.right, area.bottom, ordered, baseline, size)

    @functools.cached_property
    def text(self) -> str:
        """Its characters and spaces, with no markup."""
        pieces = self.spaced_words()
        return "".join(space + word.text for space, word in pieces)

    def spaced_words(self) -> list[tuple[str, Word]]:
        """The words in reading order, each after its space if it has one."""
        words = _reading_order(self.words)
        pieces = [("", words[0])]
        pieces += [(" " if _is_apart(a, b) else "", b) for a, b in pairwise(words)]
        return pieces

    def share(self, quality: str) -> float:
        """The part of its characters whose font is, for example, "bold"."""
        having = (word for word in self.words if getattr(word.font, quality))
        return count_letters(having) / count_letters(self.words)

    def phrases(self) -> list["Line"]:
        """Its parts between gaps that are wider than its spaces."""
        spaces = [end - start for start, end in gaps(self.words, 0.2 * self.size)]
        widest_space = CELL_GAP * self.size
        if spaces and min(spaces) < widest_space:
            widest_space = max(widest_space, 1.6 * min(spaces))
        groups = [[self.words[0]]]
        reach = self.words[0].right
        for word in self.words[1:]:
            if word.left - reach > widest_space:
                groups.append([])
            groups[-1].append(word)
            reach = max(reach, word.right)
        return [Line.of(group) for group in groups]


def _main_size(words: Sequence[Word]) -> float:
    """The size of the words that are not raised or lowered, though they may be the fewer."""
    size = usual_size(words)
    largest = max(words, key=lambda word: word.size)
    if size < 0.85 * largest.size < 2 * size:
        small = (word for word in words if word.size == size)
        if all(abs(word.baseline - largest.baseline) > 0.1 * largest.size for word in small):
            return largest.size
    return size


def _is_apart(before: Word, after: Word) -> bool:
    if {before.kind, after.kind} - {"text", "latex"}:
        return True
    gap = -overlap_across(before, after)
    was_spaced = after.spaced and after.order == before.order + 1
    return was_spaced or gap > SPACE * max(before.size, after.size)


def runs_leftwards(words: Iterable[Word]) -> bool:
    """Whether most of the words are in a script such as Arabic or Hebrew."""
    return sum(_direction(word) * len(word.text) for word in words) < 0


def _direction(word: Word) -> int:
    if word.text.isascii():
        return int(word.text[0].isalpha())
    kinds = set(map(unicodedata.bidirectional, word.text))
    return -1 if kinds & {"R", "AL"} else int("L" in kinds)


def _reading_order(words: list[Word]) -> list[Word]:
    """A run of words against the line's direction keeps its own."""
    if all(_direction(word) >= 0 for word in words):
        return words
    main = -1 if runs_leftwards(words) else 1
    ordered: list[Word] = []
    for is_against, run in groupby(words[::main], lambda word: _direction(word) == -main):
        ordered += list(run)[:: -1 if is_against else 1]
    return ordered


def make_lines(words: Sequence[Word]) -> list[Line]:
    """The lines of one column, from the top down."""
    rows: list[list[Word]] = []
    for word in sorted(words, key=lambda word: word.baseline):
        first = rows[-1][0] if rows else None
        if first and word.baseline - first.baseline < 0.12 * min(word.size, first.size):
            rows[-1].append(word)
        else:
            rows.append([word])
    # Superscripts and the like make short rows of their own, which join the nearest longer one.
    lines = [Line.of(row) for row in rows]
    hosts: dict[int, list[Word]] = {}
    for index in sorted(range(len(lines)), key=lambda index: -_weight(lines[index])):
        line = lines[index]
        near = [other for other in range(index - 5, index + 6) if other in hosts]
        near.sort(key=lambda other: abs(lines[other].baseline - line.baseline))
        for word in line.words:
            fitting = [other for other in near if _belongs(word, lines[other])]
            if len(fitting) > 1:
                fitting.sort(key=lambda other: _distance(word, lines[other]) > word.size)
            host = fitting[0] if fitting else index
            hosts.setdefault(host, []).append(word)
    return [Line.of(hosts[index]) for index in sorted(hosts)]


def _weight(line: Line) -> float:
    return line.size**3 * math.pow(min(count_letters(line.words), 8), 0.2) + line.width / 1000


def _distance(word: Word, line: Line) -> float:
    return min(-overlap_across(word, other) for other in line.words)


def _belongs(word: Word, line: Line) -> bool:
    """Whether a word off a line's baseline is still part of that line."""
    reach = 0.62 if word.size < 0.85 * line.size or word.font.extension else 0.45
    if abs(word.baseline - line.baseline) > reach * line.size:
        return False
    if word.size < 0.85 * line.size and word.kind == "text" and len(word.text) > 1:
        # Small print beside a large heading has lines of its own.
        return line.touches(word, 1.5 * line.size) or word.size > 0.6 * line.size
    return True


def shrink_drop_caps(words: list[Word], body_size: float) -> list[Word]:
    """A large initial stands beside several lines, and belongs to the first of them."""
    shrunk = []
    for word in words:
        is_initial = len(word.text) == 1 and word.text.isupper() and word.size > 2 * body_size
        beside = [
            other
            for other in (words if is_initial else [])
            if -1 < other.left - word.right < body_size and word.top < other.baseline < word.bottom
        ]
        if len({round(other.baseline) for other in beside}) < 2:
            shrunk.append(word)
            continue
        first = min(beside, key=lambda other: other.baseline)
        initial = replace(first, text=word.text, order=word.order, spaced=word.spaced)
        initial.left, initial.right = word.left, first.left
        shrunk.append(initial)
    return shrunk


def make_bands(items: Iterable[Item]) -> list[list[Item]]:
    """Cuts items into strips, from the top down, wherever a level line passes between them."""
    bands: list[list[Item]] = []
    reach = Rectangle(0, 0, 0, 0)
    for item in sorted(items, key=lambda item: item.top):
        # Closely set lines overlap a little.
        if bands and overlap_down(reach, item) > 0.2 * min(item.height, 12):
            bands[-1].append(item)
            reach.bottom = max(reach.bottom, item.bottom)
        else:
            bands.append([item])
            reach = Rectangle(0, item.top, 0, item.bottom)
    return bands


def gaps(items: Iterable[Rectangle], narrowest: float) -> list[Span]:
    """The upright strips of white between the items, from left to right."""
    found = []
    reach = None
    for item in sorted(items, key=lambda item: item.left):
        if reach is not None and item.left - reach >= narrowest:
            found.append((reach, item.left))
        reach = item.right if reach is None else max(reach, item.right)
    return found


def narrow(gap: Span, items: Iterable[Rectangle], narrowest: float) -> Span | None:
    """The widest part of a gap that the items leave white, if that is wide enough."""
    left, right = gap
    walls = [Rectangle(left - 1, 0, left, 0), Rectangle(right, 0, right + 1, 0)]
    inside = [item for item in items if item.right > left and item.left < right]
    return max(gaps(walls + inside, narrowest), key=lambda span: span[1] - span[0], default=None)
