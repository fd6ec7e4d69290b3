"""What a page really shows, found by rendering it once with its text and once without.

The difference between the two is the ink of the text. A word that makes none is hidden, whether it
is white, clipped, covered or under a scan. The rendering without text has the rules and pictures.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pypdfium2 as pdfium
from numpy.typing import NDArray
from pypdfium2 import raw

from inferry.documents.layer.extraction import Frame
from inferry.documents.layer.words import Rectangle, Word

Mask = NDArray[np.bool_]

SCALE = 1.5  # Pixels for each point.
MOST_PIXELS = 6_000_000
CONTRAST = 8  # Grey levels. Text that differs less from its ground cannot be seen.
EDGE = 10  # Grey levels between neighbouring pixels.
SHORTEST_RULE = 9  # Points.
THICKEST_RULE = 4
LAST_LATIN = "\u017f"  # PDFium's own fonts have the letters up to here.
CELL = 3  # Pixels. Other ink is gathered on a grid this coarse.


class Ink:
    """The pixels of one page. Making it leaves the page's text switched off."""

    def __init__(self, page: pdfium.PdfPage) -> None:
        frame = Frame(page)
        self._scale = min(SCALE, math.sqrt(MOST_PIXELS / (frame.width * frame.height)))
        whole = self._render(page)
        self.images: list[Rectangle] = []
        for handle, is_nested in _objects(page):
            kind = raw.FPDFPageObj_GetType(handle)
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                raw.FPDFPageObj_SetIsActive(handle, False)
            elif kind == raw.FPDF_PAGEOBJ_IMAGE and not is_nested:
                self.images.append(frame.rectangle(*pdfium.PdfObject(handle, page).get_bounds()))
        self._ground = self._render(page)
        self._text = np.abs(whole - self._ground) > CONTRAST

    def _render(self, page: pdfium.PdfPage) -> NDArray[np.int16]:
        bitmap = page.render(self._scale, grayscale=True, draw_annots=False, may_draw_forms=False)
        pixels: NDArray[np.int16] = bitmap.to_numpy().astype(np.int16)
        return pixels.reshape(pixels.shape[:2])

    def _window(self, area: Rectangle, margin: float = 0) -> tuple[slice, slice]:
        def pixels(start: float, end: float) -> slice:
            first = max(0, math.floor((start - margin) * self._scale))
            return slice(first, max(first + 1, math.ceil((end + margin) * self._scale)))

        return pixels(area.top, area.bottom), pixels(area.left, area.right)

    def shows(self, word: Word) -> bool:
        if word.invisible:
            return False
        window = self._window(word)
        ground = self._ground[window]
        if not ground.size:
            return False
        # Ink in its box may be another word's.
        has_ground_colour = word.grey is not None and abs(word.grey - ground[0, 0]) <= CONTRAST
        if has_ground_colour and np.ptp(ground) <= CONTRAST:
            return False
        if not word.font.embedded and max(word.text) > LAST_LATIN:
            return True  # This machine may have no font to draw it with.
        if not any(map(str.isalnum, word.text)):  # An underscore or an accent may lie outside.
            window = self._window(word, 0.2 * word.size)
        return bool(self._text[window].any())

    def is_flat(self, area: Rectangle) -> bool:
        ground = self._ground[self._window(area, -1)]
        return not ground.size or bool(np.ptp(ground) <= 2 * EDGE)

    def darkness(self, area: Rectangle, outer: Rectangle) -> float:
        """How much darker an area is, without its text, than the paper around the outer one."""
        inside, around = self._ground[self._window(area)], self._ground[self._window(outer, 3)]
        return float(around.max() - inside.mean()) if inside.size else 0

    def unspelled(self, words: list[Word]) -> list[Rectangle]:
        """Where there are glyphs for which the layer has no characters at all."""
        rest = self._text.copy()
        for word in words:
            rest[self._window(word, 0.6 * word.size)] = False
        return self._patches(rest)

    def drawings(self) -> tuple[list[Rectangle], list[Rectangle], list[Rectangle]]:
        """The level rules, the upright rules, and the patches of any other ink but text.

        The side of a shaded box counts as a rule.
        """
        ground = self._ground
        if ground.min() == ground.max():
            return [], [], []
        down = np.abs(np.diff(ground, axis=0, prepend=ground[:1])) > EDGE
        across = np.abs(np.diff(ground, axis=1, prepend=ground[:, :1])) > EDGE
        shortest = max(2, round(SHORTEST_RULE * self._scale))
        level, upright = _long_runs(down, shortest), _long_runs(across.T, shortest)
        other = down | across
        for row, start, end in level:
            other[max(0, row - 2) : row + 2, max(0, start - 2) : end + 2] = False
        for column, start, end in upright:
            other[max(0, start - 2) : end + 2, max(0, column - 2) : column + 2] = False
        level_rules = [self._points(each) for each in _join_runs(level, 2)]
        upright_rules = [
            self._points(Rectangle(each.top, each.left, each.bottom, each.right))
            for each in _join_runs(upright, 2)
        ]
        return (
            [rule for rule in level_rules if rule.height <= THICKEST_RULE],
            [rule for rule in upright_rules if rule.width <= THICKEST_RULE],
            self._patches(other),
        )

    def _patches(self, mask: Mask) -> list[Rectangle]:
        """The boxes around the mask's connected parts."""
        rows, columns = np.nonzero(mask)
        coarse = np.zeros((mask.shape[0] // CELL + 1, mask.shape[1] // CELL + 1), bool)
        coarse[rows // CELL, columns // CELL] = True
        return [self._points(each, CELL) for each in _join_runs(_long_runs(coarse, 1), 1)]

    def _points(self, area: Rectangle, unit: int = 1) -> Rectangle:
        sides = (area.left, area.top, area.right, area.bottom)
        return Rectangle(*(side * unit / self._scale for side in sides))


def _objects(page: pdfium.PdfPage) -> Iterator[tuple[Any, bool]]:
    """Every object that the page draws, and whether it lies within another."""
    count = raw.FPDFPage_CountObjects(page)
    waiting = [(raw.FPDFPage_GetObject(page, index), False) for index in range(count)]
    while waiting:
        handle, is_nested = waiting.pop()
        yield handle, is_nested
        if raw.FPDFPageObj_GetType(handle) == raw.FPDF_PAGEOBJ_FORM:
            count = raw.FPDFFormObj_CountObjects(handle)
            waiting += [(raw.FPDFFormObj_GetObject(handle, index), True) for index in range(count)]


def _long_runs(mask: Mask, shortest: int) -> list[tuple[int, int, int]]:
    """The row, start and end of each run of set pixels that is long enough, from the top down."""
    padded = np.zeros((mask.shape[0], mask.shape[1] + 2), bool)
    padded[:, 1:-1] = mask
    changes = np.flatnonzero(padded[:, 1:] != padded[:, :-1])
    rows, columns = np.divmod(changes, mask.shape[1] + 1)
    runs = np.stack([rows[::2], columns[::2], columns[1::2]], axis=1)
    return list(map(tuple, runs[runs[:, 2] - runs[:, 1] >= shortest].tolist()))


def _join_runs(runs: list[tuple[int, int, int]], reach: int) -> list[Rectangle]:
    """The boxes around runs that touch, in rows that are at most `reach` apart."""
    parents = list(range(len(runs)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    by_row: dict[int, list[int]] = {}
    for index, run in enumerate(runs):
        by_row.setdefault(run[0], []).append(index)
    for row, indices in by_row.items():
        for above in (by_row.get(row - step, []) for step in range(1, reach + 1)):
            upper = lower = 0
            while upper < len(above) and lower < len(indices):
                a, b = runs[above[upper]], runs[indices[lower]]
                if a[1] <= b[2] and b[1] <= a[2]:
                    parents[root(indices[lower])] = root(above[upper])
                if a[2] < b[2]:
                    upper += 1
                else:
                    lower += 1
    boxes: dict[int, Rectangle] = {}
    for index, (row, start, end) in enumerate(runs):
        box = boxes.setdefault(root(index), Rectangle(start, row, end, row + 1))
        box.left, box.right, box.bottom = min(box.left, start), max(box.right, end), row + 1
    return list(boxes.values())
