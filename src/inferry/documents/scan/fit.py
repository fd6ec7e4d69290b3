"""How well a text fits some lines of ink, without reading a letter of them.

Words have widths, and a text that was read rightly has the same series of widths as its ink. The
two series are aligned as for an edit distance. What is left over was lost, changed or invented.
"""

import re
import unicodedata
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from inferry.documents.scan.ink import Line, in_rows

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
MOST_WORDS = 2500  # With more, only the lengths are compared, since an alignment is quadratic.
# A letter's average width, in heights: from condensed capitals to a typewriter's small letters.
NARROWEST, WIDEST = 0.35, 1.7

_WIDTHS = dict.fromkeys("ijl'’‘:;!|", 0.5) | dict.fromkeys('ftrI()[]-/"', 0.66)
_WIDTHS |= dict.fromkeys("mM%@W", 1.7) | {"w": 1.45, "s": 0.9}
_CAPITAL = 1.38
_WORD = re.compile(r"[^\s.,_…|*#]+")
_RULE = re.compile(r"[-–—:=~·•]+")  # Alone, these are too low to be seen as letters.
_SPACED_SCRIPTS = ("LATIN", "CYRILLIC", "GREEK")


def misfit(text: str, lines: list[Line]) -> float:
    """About how many letters of the ink the text lacks, and how many it has that the ink lacks."""
    words = [word for word in _WORD.findall(text) if not _RULE.fullmatch(word)]
    letters = sum(map(len, words))
    inked = sum(line.letters for line in lines)
    if not words or not lines:
        return letters + inked
    rows = in_rows(lines)
    height = float(np.median([line.height for line in lines for _ in line.words]))
    pixels = np.array([each for row in rows for line in row for each in _widths(line, height)])
    if not _has_known_widths(text):
        # A letter may be a third as wide as the marks are high, or a character several marks.
        return max(0, inked / 2.5 - letters, letters - 3 * inked)
    if max(len(words), len(pixels)) > MOST_WORDS:
        return max(0, inked / WIDEST - letters, letters - inked / NARROWEST)
    # A row for proportional type, and one for a typewriter's.
    expected = np.array([list(map(_width, words)), [TYPEWRITER * len(word) for word in words]])
    cost = _least_cost(expected, pixels, height)
    if cost and _has_columns(
        rows, height
    ):  # Columns, and cells of several lines, are not read row by row.
        cost = min(cost, UNORDERED * _least_cost(np.sort(expected), np.sort(pixels), height))
    return cost


def _widths(line: Line, height: float) -> list[float]:
    """Its words' widths in pixels. Those of a headline are brought down to the usual size."""
    ratio = line.height / height
    # A headline may be in small letters, or in capitals, which are 1.4 times as high.
    size = ratio / 1.2 if ratio > 1.75 else 1.0
    return [(right - left) / size for left, right in line.words]


def _has_columns(rows: list[list[Line]], height: float) -> bool:
    parted = sum(
        any(right.box[0] - left.box[2] > 2.5 * height for left, right in pairwise(row))
        for row in rows
    )
    return parted >= max(2, 0.3 * len(rows))


def _has_known_widths(text: str) -> bool:
    letters = [letter for letter in text if letter.isalpha()]
    others = sum(not unicodedata.name(each, "").startswith(_SPACED_SCRIPTS) for each in letters)
    return others <= 0.1 * len(letters)


def _width(word: str) -> float:
    return sum(_WIDTHS.get(letter, _CAPITAL if letter.isupper() else 1.05) for letter in word)


def _least_cost(expected: Widths, pixels: Widths, height: float) -> float:
    """The cost of the best alignment, in either kind of type and at any likely size of it."""
    # The mean word gives the size even where words are lost, and the total even where they join.
    by_mean = pixels.mean() / expected.mean(axis=1, keepdims=True)
    by_total = pixels.sum() / expected.sum(axis=1, keepdims=True)
    sizes = np.hstack([by_mean * np.geomspace(0.8, 1.25, 7), by_total])
    sizes = sizes.clip(NARROWEST * height, WIDEST * height)
    return float(
        _align(expected.repeat(sizes.shape[1], axis=0), pixels / sizes.reshape(-1, 1)).min()
    )


def _align(text: Widths, ink: Widths) -> Widths:
    """An edit distance for each row of `text` and the same row of `ink`. The last is typewritten.

    `costs[i][:, j]` is the least cost of the first i words of the text and the first j of the ink.
    """
    skipped_ink = np.pad(_skip_cost(ink).cumsum(axis=1), ((0, 0), (1, 0)))
    ink_runs, text_runs = _runs(ink), _runs(text)
    costs = [skipped_ink]
    for word in range(text.shape[1]):
        row = costs[-1] + _skip_cost(text[:, word, None])
        as_code = costs[-1][:, :-1] + _match_cost(text[-1:, word, None], ink) + TYPEWRITER_COST
        np.minimum(row[:, 1:], as_code, out=row[:, 1:])
        # This word as one or several of the ink's, or as the last of several that look like one.
        pairs = [(1, count) for count in ink_runs] + [(n, 1) for n in range(2, len(costs) + 1)]
        for of_text, of_ink in pairs:
            wanted = text_runs[of_text][:, word + 1 - of_text, None]
            cost = _match_cost(wanted, ink_runs[of_ink]) + JOIN_COST * (of_text + of_ink - 2)
            np.minimum(row[:, of_ink:], costs[-of_text][:, :-of_ink] + cost, out=row[:, of_ink:])
        row = np.minimum.accumulate(row - skipped_ink, axis=1) + skipped_ink
        costs = [*costs[1 - MOST_JOINED :], row]
    return costs[-1][:, -1]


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
