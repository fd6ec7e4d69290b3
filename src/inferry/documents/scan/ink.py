"""The lines of text on a page, and their words, found from the ink alone."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from inferry.documents.records import Box
from inferry.documents.scan.marks import Boxes, find_marks, patches
from inferry.documents.scan.strokes import Strokes, find_strokes

SMALLEST_LETTER = 4  # Pixels high.
LARGEST_LETTER = 1 / 7  # Of the page's longer side.
LINE_GAP = 1.5  # The widest gap within a line, in heights of its letters.
SPACE = 0.42  # The narrowest space between words, in the same unit.
FEWEST_LETTERS = 4  # Fewer marks in a row may be there by chance.
MOST_LETTERS = 40_000  # A newspaper's page has fewer. So many are noise, or a printed photograph.
PLAIN_GROUND = 0.1  # The most darkness beside a line of print, as a share of the print's.


class Line(NamedTuple):
    """Marks that stand side by side. A wide gap, as between two cells or columns, ends a line."""

    words: list[tuple[int, int]]  # The left and right of each. Like the rest, they are in pixels.
    top: int
    bottom: int
    height: float  # Of most of its letters.
    is_print: bool  # Whether it is surely text, and no part of a drawing or a photograph.
    strokes: Strokes | None  # Only print has them.

    @property
    def box(self) -> Box:
        return self.words[0][0], self.top, self.words[-1][1], self.bottom

    @property
    def letters(self) -> float:
        """About how many it has, since a letter is about as wide as it is high."""
        return sum(right - left for left, right in self.words) / self.height


class Ink:
    """What is printed on a picture. Its lines make sense only where the picture is level."""

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture
        self.marks = find_marks(picture)

    @cached_property
    def letters(self) -> Boxes:
        """The marks that have the size of a letter or of a few joined ones, whichever way up."""
        sides = self.marks.boxes[:, 2:] - self.marks.boxes[:, :2]
        longer = sides.max(axis=1)
        fits = (longer >= SMALLEST_LETTER) & (longer <= LARGEST_LETTER * max(self.picture.size))
        return self.marks.boxes[fits] if fits.sum() <= MOST_LETTERS else self.marks.boxes[:0]

    @cached_property
    def lines(self) -> list[Line]:
        width, height = (self.letters[:, 2:] - self.letters[:, :2]).T
        is_sliver = (width > 12 * height) | (height > 14 * width)  # What is left of a rule.
        letters = self.letters[(height >= SMALLEST_LETTER) & ~is_sliver]
        labels = join_across(letters, LINE_GAP)
        order = np.lexsort((letters[:, 0], labels))
        groups = np.split(letters[order], np.flatnonzero(np.diff(labels[order])) + 1)
        return [self._line(group) for group in groups if len(group)]

    @cached_property
    def type_height(self) -> float | None:
        """The height in pixels of most of the letters, if there is any text."""
        printed = [line for line in self.lines if line.is_print]
        heights = [line.height for line in printed for _ in line.words]
        return float(np.median(heights)) if heights else None

    def _line(self, letters: Boxes) -> Line:
        heights = letters[:, 3] - letters[:, 1]
        # Neither leader dots nor the side of a frame are letters.
        ranked = np.sort(heights)
        ranked = ranked[ranked >= 0.35 * ranked[int(0.9 * (len(ranked) - 1))]]
        height = float(ranked[len(ranked) // 2])
        letters = letters[(heights >= 0.5 * height) & (heights <= 2.2 * height)]
        is_print = _stand_in_line(letters, height) and self._has_plain_ground(letters)
        top, bottom = int(letters[:, 1].min()), int(letters[:, 3].max())
        words = self._words(letters, height)
        left, right = words[0][0], words[-1][1]
        inked = self.marks.mask[top:bottom, left:right]
        strokes = find_strokes(inked, left, height) if is_print else None
        return Line(words, top, bottom, height, is_print, strokes)

    def _words(self, letters: Boxes, height: float) -> list[tuple[int, int]]:
        """Full stops, commas and underscores lie on the baseline, and count as spaces."""
        left, top = letters[:, :2].min(axis=0)
        above_dots = max(top + 1, int(np.median(letters[:, 3]) - 0.3 * height))
        # The mask also has the hyphens and hairlines, which are too small to be letters.
        upper_part = self.marks.mask[top:above_dots, left : letters[:, 2].max()]
        is_inked = np.asarray(upper_part.any(axis=0))
        for start, end in (letters[:, ::2] - left).tolist():
            is_inked[start:end] = True
        columns = left + np.flatnonzero(is_inked)
        gaps = np.diff(columns) - 1
        small_letter = min(height, 0.78 * (letters[:, 3].max() - top))  # Even among capitals.
        spaces = np.flatnonzero(gaps >= _narrowest_space(gaps, small_letter))
        starts, ends = columns[np.append(0, spaces + 1)], columns[np.append(spaces, -1)] + 1
        return list(zip(starts.tolist(), ends.tolist(), strict=True))

    def _has_plain_ground(self, letters: Boxes) -> bool:
        """Print has paper just above and below it, where the marks of a photograph go on."""
        left, top = letters[:, :2].min(axis=0)
        right, bottom = letters[:, 2:].max(axis=0)
        darkness = self.marks.darkness[:, left:right]
        sides = (darkness[max(0, top - 4) : top], darkness[bottom : bottom + 4])
        full = darkness[top:bottom].max()
        # Even paper's grain has some darkness, which is about that of the line's faintest tenth.
        grain = np.percentile(darkness[top:bottom], 10)
        calmest_rows = [side.mean(axis=1).min() for side in sides if len(side)]
        return all(row - grain < PLAIN_GROUND * (full - grain) for row in calmest_rows)


def _narrowest_space(gaps: NDArray[np.int64], height: float) -> float:
    """Typewritten and spaced-out letters have wide gaps, and their spaces are wider still."""
    gaps = gaps[gaps > 0]
    if len(gaps) < FEWEST_LETTERS:
        return SPACE * height
    usual, wide = np.percentile(gaps, (50, 95)).tolist()
    return max(SPACE * height, min(2.2 * usual, 0.7 * wide, height))


def _stand_in_line(letters: Boxes, height: float) -> bool:
    """Whether they are enough, in one row, and mostly on one baseline or under one line."""
    length = letters[:, 2].max() - letters[:, 0].min()
    depth = letters[:, 3].max() - letters[:, 1].min()
    if len(letters) < FEWEST_LETTERS or length < 2.5 * height or depth > 3.5 * height:
        return False
    edges = letters[:, 1::2]
    on_line = np.abs(edges - np.median(edges, axis=0)) <= max(1, 0.15 * height)
    return bool(on_line.mean(axis=0).max() >= 0.6)


def join_across(letters: Boxes, gap: float) -> NDArray[np.int64]:
    """Gives one label to letters that stand side by side, within `gap` times their height."""
    if not len(letters):
        return np.zeros(0, np.int64)
    left, top, right, bottom = letters.T
    height = bottom - top
    # A large mark among small ones, such as a frame or an initial, must not gather several lines.
    core = np.minimum(height, 3 * np.median(height)).astype(np.int64)
    reach = np.ceil(gap * height / 2).astype(np.int64)
    middle = (top + bottom) // 2
    bands = np.stack(
        [np.maximum(left - reach, 0), middle - core // 4, right + reach, middle + core // 4 + 1], 1
    )
    canvas = np.zeros((bands[:, 3].max(), bands[:, 2].max()), np.bool_)
    for x0, y0, x1, y1 in bands.tolist():
        canvas[y0:y1, x0:x1] = True
    return patches(canvas, np.stack([left, middle], axis=1))[1]


def in_rows(lines: Iterable[Line]) -> list[list[Line]]:
    """The lines that are level with each other, from the top down and from left to right."""
    rows: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.box[1] + line.box[3]):
        middle = (line.box[1] + line.box[3]) / 2
        if rows and middle < max(each.box[3] for each in rows[-1][:3]):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [sorted(row, key=lambda line: line.box[0]) for row in rows]


def has_columns(rows: list[list[Line]], height: float) -> bool:
    """Whether wide gaps stand one below another, as those between sentences do not."""
    gaps = [(left.box[2], right.box[0]) for row in rows for left, right in pairwise(row)]
    starts, ends = np.reshape([gap for gap in gaps if gap[1] - gap[0] > 2.5 * height], (-1, 2)).T
    stacked = np.searchsorted(np.sort(starts), ends) - np.searchsorted(np.sort(ends), ends)
    return bool(stacked.max(initial=0) >= max(2, 0.3 * len(rows)))


def in_columns(rows: list[list[Line]]) -> list[Line]:
    """The lines of each column from the top down. A few, such as headings, may cross columns."""
    lines = [line for row in rows for line in row]
    covering = np.zeros(max(line.words[-1][1] for line in lines))
    for line in lines:
        covering[line.words[0][0] : line.words[-1][1]] += 1
    is_column = covering > 0.1 * len(rows)
    starts = np.flatnonzero(np.diff(is_column.astype(int), prepend=0) == 1)[1:]
    return sorted(lines, key=lambda line: starts.searchsorted((line.box[0] + line.box[2]) / 2))


def around(boxes: Iterable[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)
