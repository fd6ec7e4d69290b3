"""How well a text fits some lines of ink, without reading a letter of them.

Words have widths, and a text that was read rightly has the same series of widths as its ink. The
two series are aligned as for an edit distance. What is left over was lost, changed or invented.

An unusual font leaves a little over everywhere, and a wrong line leaves much in one place. So the
alignment is also searched for its worst stretch, in which ascenders and descenders count too.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.documents.scan.ink import Line, in_rows
from inferry.documents.scan.strokes import Strokes, contradictions

Widths = NDArray[np.float64]  # In average small letters, unless they are said to be in pixels.

# Fonts differ, and so does the spread of ink. A word's width may be off by so much at no cost.
SLACK = 0.25
SLACK_SHARE = 0.06
SPACE = 0.55
MOST_JOINED = 4  # So many words may look like one, and one word like so many.
JOIN_COST = 1.0
TYPEWRITER = 1.2  # The width of all its letters.
TYPEWRITER_COST = 0.8  # Of one such word among others, as code is set.
UNORDERED = 2  # Words in any order find partners more easily, so what is left counts for more.
MISPLACED = 4  # The least that a word costs for standing in another row of a table.
MOST_WORDS = 2500  # With more, only the lengths are compared, since an alignment is quadratic.
# A letter's average width, in heights: from condensed capitals to a typewriter's small letters.
NARROWEST, WIDEST = 0.35, 1.7
STROKE_COST = 2.0  # Of an ascender or a descender that is only in the ink, or only in the text.
MOST_STROKES = 2  # That count in one word, which may be in another font than its neighbours.
DRIFT = 0.1  # For each letter. A stretch is wrong only by what it costs beyond this.
UNORDERED_DRIFT = 0.035  # The same for words in any order, which are all one stretch.
UNSURE_CREDIT = 2.0  # For a word of a formula or of code, whose neighbours may take its ink.
ANY_LETTER = "\ufffc"  # Stands for a character of a formula, whose width is not known.

_WIDTHS = dict.fromkeys("ijl'’‘:;!|", 0.5) | dict.fromkeys('ftrI()[]-/"', 0.66)
_WIDTHS |= dict.fromkeys("mM%@W", 1.7) | {"w": 1.45, "s": 0.9, " ": SPACE}
# Cyrillic, Greek and joined Latin letters that are far from the average.
_WIDTHS |= dict.fromkeys("іІιΙłı", 0.53) | dict.fromkeys("гзεζτ", 0.87)
_WIDTHS |= dict.fromkeys("мыψ", 1.33) | dict.fromkeys("жфюω", 1.45) | dict.fromkeys("шщæœ", 1.6)
_WIDTHS |= dict.fromkeys("МЫΜ", 1.7) | dict.fromkeys("ЖШЩЮ", 1.9) | dict.fromkeys("ГЗ", 1.1)
_CAPITAL = 1.38
# A word of the text as one or several of the ink's, or several that look like one.
_PAIRS = [(1, n) for n in range(1, MOST_JOINED + 1)] + [(n, 1) for n in range(2, MOST_JOINED + 1)]
_WORD = re.compile(r"[^\s.,_…|*#]+")
_RULE = re.compile(r"[-–—:=~·•]+")  # Alone, these are too low to be seen as letters.
_UNSURE = re.compile(rf"[{ANY_LETTER}/(){{}}\[\]=<>\\$]")
_SPACED_SCRIPTS = ("LATIN", "CYRILLIC", "GREEK")


class Misfit(NamedTuple):
    """About how many letters of the ink a text lacks, and how many it has that the ink lacks."""

    total: float
    worst_stretch: float = 0  # It is 0 where the words' widths are not compared.


class _Step(NamedTuple):
    """Some words of the text, and those of the ink that they go with. Either may be none."""

    text: slice
    ink: slice
    cost: float


class _InkedWord(NamedTuple):
    left: int
    right: int
    line: Line


def misfit(text: str, lines: list[Line]) -> Misfit:
    words = [word for word in _WORD.findall(text) if not _RULE.fullmatch(word)]
    letters = sum(map(len, words))
    inked = sum(line.letters for line in lines)
    if not words or not lines:
        return Misfit(letters + inked)
    rows = in_rows(lines)
    height = float(np.median([line.height for line in lines for _ in line.words]))
    pixels = np.array([each for row in rows for line in row for each in _widths(line, height)])
    if not _has_known_widths(text):
        # A letter may be a third as wide as the marks are high, or a character several marks.
        return Misfit(max(0, inked / 2.5 - letters, letters - 3 * inked))
    if max(len(words), len(pixels)) > MOST_WORDS:
        return Misfit(max(0, inked / WIDEST - letters, letters - inked / NARROWEST))
    # A row for proportional type, and one for a typewriter's.
    expected = np.array([list(map(_width, words)), [TYPEWRITER * len(word) for word in words]])
    cost, best_text, best_ink = _best_fit(expected, pixels, height)
    if _has_columns(rows, height):  # Columns, and cells of several lines, are not read row by row.
        unordered = UNORDERED * _best_fit(np.sort(expected), np.sort(pixels), height)[0]
        has_line_for_row = len(list(filter(str.strip, text.splitlines()))) >= len(rows)
        is_row_by_row = has_line_for_row and cost <= 2 * unordered + MISPLACED
        cost = min(cost, unordered)
        if not is_row_by_row:
            excused = UNORDERED_DRIFT * letters + text.count(ANY_LETTER)
            return Misfit(cost, max(0, cost - excused))
    in_ink = [_InkedWord(*word, line) for row in rows for line in row for word in line.words]
    return Misfit(cost, _worst_stretch(words, in_ink, best_text, best_ink))


def _worst_stretch(words: list[str], in_ink: list[_InkedWord], text: Widths, ink: Widths) -> float:
    """The greatest sum of consecutive steps' costs, less what a right reading may leave."""
    worst = current = 0.0
    for step in _steps(text, ink):
        said = " ".join(words[step.text])
        cost = step.cost - DRIFT * len(said)
        if _UNSURE.search(said):
            cost = min(cost, 0) - UNSURE_CREDIT
        elif said:
            cost += STROKE_COST * min(_contradictions(said, in_ink[step.ink]), MOST_STROKES)
        current = max(0, current + cost)
        worst = max(worst, current)
    return float(worst)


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


def _has_columns(rows: list[list[Line]], height: float) -> bool:
    """Whether wide gaps stand one below another, as those between sentences do not."""
    gaps = [(left.box[2], right.box[0]) for row in rows for left, right in pairwise(row)]
    starts, ends = np.reshape([gap for gap in gaps if gap[1] - gap[0] > 2.5 * height], (-1, 2)).T
    stacked = np.searchsorted(np.sort(starts), ends) - np.searchsorted(np.sort(ends), ends)
    return bool(stacked.max(initial=0) >= max(2, 0.3 * len(rows)))


def _has_known_widths(text: str) -> bool:
    letters = [letter for letter in text if letter.isalpha()]
    others = sum(not unicodedata.name(each, "").startswith(_SPACED_SCRIPTS) for each in letters)
    return others <= 0.1 * len(letters)


def _width(word: str) -> float:
    return sum(map(_letter_width, word))


def _letter_width(letter: str) -> float:
    unaccented = unicodedata.normalize("NFD", letter)[0]
    return _WIDTHS.get(unaccented, _CAPITAL if letter.isupper() else 1.05)


def _best_fit(expected: Widths, pixels: Widths, height: float) -> tuple[float, Widths, Widths]:
    """The cost of the best alignment, in either kind of type and at any likely size of it.

    With it come the widths of the text and of the ink that gave it, as `_align` takes them.
    """
    # The mean word gives the size even where words are lost, and the total even where they join.
    by_mean = pixels.mean() / expected.mean(axis=1, keepdims=True)
    by_total = pixels.sum() / expected.sum(axis=1, keepdims=True)
    sizes = np.hstack([by_mean * np.geomspace(0.8, 1.25, 7), by_total])
    sizes = sizes.clip(NARROWEST * height, WIDEST * height)
    text, ink = expected.repeat(sizes.shape[1], axis=0), pixels / sizes.reshape(-1, 1)
    costs = deque(_align(text, ink), maxlen=1)[0][:, -1]
    best = int(costs.argmin())
    return float(costs[best]), text[[best, -1]], ink[[best, -1]]


def _align(text: Widths, ink: Widths) -> Iterator[Widths]:
    """An edit distance for each row of `text` and the same row of `ink`. The last is typewritten.

    Column j of result i is the least cost of the first i words of the text and j of the ink.
    """
    skipped_ink = np.pad(_skip_cost(ink).cumsum(axis=1), ((0, 0), (1, 0)))
    ink_runs, text_runs = _runs(ink), _runs(text)
    costs = [skipped_ink]
    yield skipped_ink
    for word in range(text.shape[1]):
        row = costs[-1] + _skip_cost(text[:, word, None])
        as_code = costs[-1][:, :-1] + _match_cost(text[-1:, word, None], ink) + TYPEWRITER_COST
        np.minimum(row[:, 1:], as_code, out=row[:, 1:])
        for of_text, of_ink in _PAIRS:
            if of_text > len(costs) or of_ink not in ink_runs:
                continue
            wanted = text_runs[of_text][:, word + 1 - of_text, None]
            cost = _match_cost(wanted, ink_runs[of_ink]) + JOIN_COST * (of_text + of_ink - 2)
            np.minimum(row[:, of_ink:], costs[-of_text][:, :-of_ink] + cost, out=row[:, of_ink:])
        row = np.minimum.accumulate(row - skipped_ink, axis=1) + skipped_ink
        costs = [*costs[1 - MOST_JOINED :], row]
        yield row


def _steps(text: Widths, ink: Widths) -> Iterator[_Step]:
    """The best alignment of the first rows, from its end to its start."""
    costs = [row[0].copy() for row in _align(text, ink)]
    text_runs, ink_runs = _runs(text[:1]), _runs(ink[:1])
    skipped_text, skipped_ink = _skip_cost(text[0]), _skip_cost(ink[0])

    def last_steps(i: int, j: int) -> Iterator[tuple[int, int, float]]:
        """Each way to end there: the words that it takes of the text and the ink, and its cost."""
        if i and j:
            yield 1, 1, float(_match_cost(text[-1, i - 1], ink[0, j - 1])) + TYPEWRITER_COST
        for of_text, of_ink in _PAIRS:
            if of_text <= i and of_ink <= j:
                wanted, found = text_runs[of_text][0, i - of_text], ink_runs[of_ink][0, j - of_ink]
                joins = of_text + of_ink - 2
                yield of_text, of_ink, float(_match_cost(wanted, found)) + JOIN_COST * joins
        if i:
            yield 1, 0, skipped_text[i - 1]
        if j:
            yield 0, 1, skipped_ink[j - 1]

    i, j = text.shape[1], ink.shape[1]
    while i or j:
        _, of_text, of_ink, cost = min(
            (costs[i - of_text][j - of_ink] + cost, of_text, of_ink, cost)
            for of_text, of_ink, cost in last_steps(i, j)
        )
        yield _Step(slice(i - of_text, i), slice(j - of_ink, j), cost)
        i, j = i - of_text, j - of_ink


def _match_cost(wanted: Widths, found: Widths) -> Widths:
    return 2 * np.maximum(np.abs(found - wanted) - (SLACK + SLACK_SHARE * wanted), 0)


def _skip_cost(widths: Widths) -> Widths:
    """A mark as narrow as one letter may be a bullet, a list's number or a speck."""
    return np.where(widths < 1.4, 0.2, widths + SPACE)


def _runs(widths: Widths) -> dict[int, Widths]:
    """By their number, the widths of consecutive words with the spaces between them."""
    ends = np.pad((widths + SPACE).cumsum(axis=1), ((0, 0), (1, 0)))
    counts = range(1, min(MOST_JOINED, widths.shape[1]) + 1)
    return {count: ends[:, count:] - ends[:, :-count] - SPACE for count in counts}
