"""How well a text fits some lines of ink, without reading a letter of them.

Words have widths, and a text that was read rightly has the same series of widths as its ink. The
two series are aligned as for an edit distance. What is left over was lost, changed or invented.

An unusual font leaves a little over everywhere, and a wrong line leaves much in one place. So the
alignment is also searched for its worst stretch, in which ascenders and descenders count too.
Ink that stands in columns is compared both across and down, and the better order counts.
"""

import re
import unicodedata
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from inferry.documents.scan.alignment import JOIN_COST, SPACE, Alignment, Leeway, Step, Widths
from inferry.documents.scan.ink import Line, has_columns, in_columns, in_rows
from inferry.documents.scan.strokes import Strokes, contradictions

TYPEWRITER = 1.2  # The width of all its letters.
WIDEST_CODE = 1.36  # The same among other words, where it depends on the size of both fonts.
CODE_COST = 0.8  # Of one such word.
WIDEST_FORMULA = 1.5  # For each character, with the room around signs.
UNORDERED = 2  # Words in any order find partners more easily, so what is left counts for more.
MISPLACED = 4  # The least that a word costs for standing in another row of a table.
MOST_LEFT_OVER = 0.4  # Of the letters. Beyond it, an alignment cannot even tell the type's size.
MOST_WORDS = 2500  # With more, only the lengths are compared, since an alignment is quadratic.
# A letter's average width, in heights: from condensed capitals to a typewriter's small letters.
NARROWEST, WIDEST = 0.35, 1.7
STROKE_COST = 2.0  # Of an ascender or a descender that is only in the ink, or only in the text.
MOST_STROKES = 2  # That count in one word, which may be in another font than its neighbours.
DRIFT = 0.1  # For each letter. A stretch is wrong only by what it costs beyond this.
UNORDERED_DRIFT = 0.035  # The same for words in any order.
LONE_MARK = 1.1  # One narrow mark may be a speck, but a run of them is a row of digits.
UNSURE_CREDIT = 2.0  # For a word of a formula or of code, whose neighbours may take its ink.
ANY_LETTER = "\ufffc"  # Stands for a character of a formula, whose width is not known.

_WIDTHS = dict.fromkeys("ijl'’‘:;!|", 0.5) | dict.fromkeys('ftrI()[]-/"', 0.66)
_WIDTHS |= dict.fromkeys("mM%@W", 1.7) | {"w": 1.45, "s": 0.9, "1": 0.9, " ": SPACE}
# Cyrillic, Greek and joined Latin letters that are far from the average.
_WIDTHS |= dict.fromkeys("іІιΙłı", 0.53) | dict.fromkeys("гзεζτ", 0.87)
_WIDTHS |= dict.fromkeys("мыψ", 1.33) | dict.fromkeys("жфюω", 1.45) | dict.fromkeys("шщæœ", 1.6)
_WIDTHS |= dict.fromkeys("МЫΜ", 1.7) | dict.fromkeys("ЖШЩЮ", 1.9) | dict.fromkeys("ГЗ", 1.1)
_CAPITAL = 1.38
_WORD = re.compile(r"[^\s.,_…|*#]+")
_RULE = re.compile(r"[-–—:=~·•]+")  # Alone, these are too low to be seen as letters.
_UNSURE = re.compile(rf"[{ANY_LETTER}/(){{}}\[\]=<>\\$]")
_NAME = re.compile(r"[^\W\d_][._][^\W\d_]")  # As in tar.gz.
_SPACED_SCRIPTS = ("LATIN", "CYRILLIC", "GREEK")


class Misfit(NamedTuple):
    """About how many letters of the ink a text lacks, and how many it has that the ink lacks."""

    total: float
    worst_stretch: float = 0  # It is 0 where the words' widths are not compared.


class _Word(NamedTuple):
    text: str
    is_unsure: bool  # Whether it is part of a formula, of code or of a file's name.


class _InkedWord(NamedTuple):
    left: int
    right: int
    line: Line


class _Stretch(NamedTuple):
    """Consecutive steps that cost more than a right reading leaves, by `excess` letters."""

    steps: list[Step]
    excess: float


class _Comparison:
    """Some words, aligned with some lines of ink in the order that they are given."""

    def __init__(self, words: list[_Word], lines: list[Line], height: float) -> None:
        self._words, self._lines, self._height = words, lines, height
        self._lengths = np.array([len(word.text) for word in words])
        # A row for proportional type, and one for a typewriter's.
        proportional = [_width(word.text) for word in words]
        self._expected = np.array([proportional, TYPEWRITER * self._lengths])
        self._leeway = _leeway(words)
        self._pixels = np.array([each for line in lines for each in _widths(line, height)])
        gaps = np.array([each for line in lines for each in _gaps(line)])
        self.cost, self._alignment = _best_fit(
            self._expected, self._leeway, self._pixels, gaps, height
        )

    def stretches(self) -> list[_Stretch]:
        """Each begins where the sum of the steps' excesses leaves 0, and ends at its peak."""
        in_ink = [_InkedWord(*word, line) for line in self._lines for word in line.words]
        steps = self._alignment.steps()
        by_start: dict[int, _Stretch] = {}
        start, excess = 0, 0.0
        for end, step in enumerate(steps, 1):
            excess += _excess(self._words[step.text], in_ink[step.ink], step.cost)
            if excess <= 0:
                start, excess = end, 0.0
            elif start not in by_start or excess > by_start[start].excess:
                by_start[start] = _Stretch(steps[start:end], excess)
        return list(by_start.values())

    @cached_property
    def cost_in_any_order(self) -> float:
        leeway, pixels = self._leeway.of(self._lengths.argsort()), np.sort(self._pixels)
        gaps = np.full_like(pixels, SPACE * self._height)
        return UNORDERED * _best_fit(np.sort(self._expected), leeway, pixels, gaps, self._height)[0]

    def excess_in_any_order(self, stretch: _Stretch) -> float:
        """What is left of a stretch's excess, given that its words may only be out of order."""
        left_over = [step for step in stretch.steps if step.cost > 0]
        letters = float(sum(self._lengths[step.text].sum() for step in left_over))
        unordered = UNORDERED * self._alignment.cost_in_any_order(left_over)
        if letters > MOST_LEFT_OVER * self._lengths.sum():
            unordered = min(unordered, self.cost_in_any_order)
        if sum(step.cost for step in left_over) <= 2 * unordered + MISPLACED:
            return stretch.excess  # Another order does not help.
        return min(stretch.excess, unordered - UNORDERED_DRIFT * letters)


def misfit(text: str, lines: list[Line]) -> Misfit:
    words = _words_of(text)
    letters = sum(len(word.text) for word in words)
    inked = sum(line.letters for line in lines)
    if not words or not lines:
        return Misfit(letters + inked)
    if not _has_known_widths(text):
        # A letter may be a third as wide as the marks are high, or a character several marks.
        return Misfit(max(0, inked / 2.5 - letters, letters - 3 * inked))
    heights = [line.height for line in lines for _ in line.words]
    if max(len(words), len(heights)) > MOST_WORDS:
        return Misfit(max(0, inked / WIDEST - letters, letters - inked / NARROWEST))
    rows, height = in_rows(lines), float(np.median(heights))
    across = _Comparison(words, [line for row in rows for line in row], height)
    if not has_columns(rows, height):
        return Misfit(across.cost, max((each.excess for each in across.stretches()), default=0))

    # Columns, and cells of several lines, are not read row by row.
    down = _Comparison(_words_of(_by_column(text)), in_columns(rows), height)
    best = across if across.cost <= down.cost + MISPLACED else down
    cost = min(best.cost, best.cost_in_any_order)
    worst = max(0, cost - UNORDERED_DRIFT * letters - text.count(ANY_LETTER))
    for stretch in best.stretches():
        if stretch.excess > worst:
            worst = max(worst, best.excess_in_any_order(stretch))
    return Misfit(cost, worst)


def _by_column(text: str) -> str:
    """A table's cells, which have tabs between them, a column at a time."""
    columns = zip_longest(*(row.split("\t") for row in text.splitlines()), fillvalue="")
    return " ".join(cell for column in columns for cell in column)


def _words_of(text: str) -> list[_Word]:
    return [
        _Word(word, bool(_UNSURE.search(word) or _NAME.search(printed)))
        for printed in text.split()
        for word in _WORD.findall(printed)
        if not _RULE.fullmatch(word)
    ]


def _leeway(words: list[_Word]) -> Leeway:
    in_formula = np.array([word.text.count(ANY_LETTER) for word in words])
    others = np.array([len(word.text) for word in words]) - in_formula
    is_formula = in_formula > 0
    # Typewritten ink falls apart at a hyphen or a quotation mark, and seldom between letters.
    split_cost = np.array([3 * JOIN_COST if word.text.isalpha() else JOIN_COST for word in words])
    return Leeway(
        narrowest=np.where(is_formula, _WIDTHS["i"], TYPEWRITER) * others,
        widest=WIDEST_CODE * others + WIDEST_FORMULA * in_formula,
        cost=np.where(is_formula, 0, CODE_COST),
        split_cost=np.where(is_formula, 0, split_cost),
    )


def _excess(words: list[_Word], inked: list[_InkedWord], cost: float) -> float:
    """A step's cost with that of its strokes, less what a right reading may leave."""
    said = " ".join(word.text for word in words)
    if not words or (not inked and said.isalnum()):
        cost = max(cost, LONE_MARK)
    cost -= DRIFT * len(said)
    if any(word.is_unsure for word in words):
        return min(cost, 0) - UNSURE_CREDIT
    if not words:
        return cost
    return cost + STROKE_COST * min(_contradictions(said, inked), MOST_STROKES)


def _contradictions(said: str, inked: list[_InkedWord]) -> int:
    """Of ascenders and descenders, in proportional type or else in a typewriter's."""
    if not inked or inked[0].line is not inked[-1].line or not (strokes := inked[0].line.strokes):
        return 0
    left, right = inked[0].left, inked[-1].right
    within = (each[(each >= left) & (each < right)] for each in strokes)
    shares = Strokes(*((each - left) / (right - left) for each in within))
    count = contradictions(said, list(map(_width, said)), shares)
    if count > 1:
        return min(count, 1 + contradictions(said, [TYPEWRITER] * len(said), shares))
    return count


def _widths(line: Line, height: float) -> list[float]:
    """Its words' widths in pixels. Those of a headline are brought down to the usual size."""
    ratio = line.height / height
    # A headline may be in small letters, or in capitals, which are 1.4 times as high.
    size = ratio / 1.2 if ratio > 1.75 else 1.0
    return [(right - left) / size for left, right in line.words]


def _gaps(line: Line) -> list[float]:
    """The pixels after each of its words. The last is followed by a usual space."""
    return [right[0] - left[1] for left, right in pairwise(line.words)] + [SPACE * line.height]


def _has_known_widths(text: str) -> bool:
    letters = [letter for letter in text if letter.isalpha()]
    others = sum(not unicodedata.name(each, "").startswith(_SPACED_SCRIPTS) for each in letters)
    return others <= 0.1 * len(letters)


def _width(word: str) -> float:
    return sum(map(_letter_width, word))


def _letter_width(letter: str) -> float:
    unaccented = unicodedata.normalize("NFD", letter)[0]
    return _WIDTHS.get(unaccented, _CAPITAL if letter.isupper() else 1.05)


def _best_fit(
    expected: Widths, leeway: Leeway, pixels: Widths, gaps: Widths, height: float
) -> tuple[float, Alignment]:
    """The best alignment and its cost, in either kind of type and at any likely size of it."""
    # The mean word gives the size even where words are lost, and the total even where they join.
    by_mean = pixels.mean() / expected.mean(axis=1, keepdims=True)
    by_total = pixels.sum() / expected.sum(axis=1, keepdims=True)
    sizes = np.hstack([by_mean * np.geomspace(0.8, 1.25, 7), by_total])
    text = expected.repeat(sizes.shape[1], axis=0)
    sizes = sizes.clip(NARROWEST * height, WIDEST * height).reshape(-1, 1)
    return Alignment(text, leeway, pixels / sizes, gaps / sizes).best_row()
