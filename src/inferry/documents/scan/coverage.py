"""The regions of a page where the blocks' text does not account for the ink."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from inferry.documents import maths
from inferry.documents.records import Block, Box
from inferry.documents.scan.fit import ANY_LETTER, Misfit, misfit
from inferry.documents.scan.ink import Ink, Line, around

# A right reading leaves some letters over, since no font has quite the widths that we expect.
TOLERATED_LETTERS = 6
TOLERATED_SHARE = 0.012
TOLERATED_SHARE_OF_MANY = 0.035  # Of several blocks together, whose type may differ in size.
TOLERATED_STRETCH = 8  # Letters in one place. More are a wrong line, and no effect of the font.
BOX_ERROR = 0.006  # Of the page's longer side. A model's box may miss a word by so much.
NEAR = 3  # Doubts that are within so many heights of a letter make one region.
ANYWHERE = (0, 0, 2**20, 2**20)  # The box of a block that has neither a box nor ink.
PICTURES = ("picture", "chart")
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+")
_LATEX_MARKUP = re.compile(r"[{}_^\\]")


@dataclass
class Region:
    """Some lines of ink, and the blocks that should say what they say. Boxes are in pixels."""

    lines: list[Line]
    blocks: list[Block]

    @cached_property
    def box(self) -> Box:
        boxes = [line.box for line in self.lines] + [each.box for each in self.blocks if each.box]
        return around(boxes or [ANYWHERE])

    @property
    def is_picture(self) -> bool:
        return len(self.blocks) == 1 and self.blocks[0].label in PICTURES

    @property
    def letters(self) -> float:
        return sum(line.letters for line in self.lines)

    @cached_property
    def _misfit(self) -> Misfit:
        # The width of a formula cannot be told from its LaTeX.
        formulas = [latex for block in self.blocks for latex in block.maths]
        formulas += [block.text for block in self.blocks if block.label == "formula"]
        leeway = sum(len(_visible(latex)) + 2 for latex in formulas)
        found = misfit(" ".join(map(_printed_text, self.blocks)), self.lines)
        return found._replace(total=max(0, found.total - leeway))

    @property
    def misfit(self) -> float:
        """About how many letters were lost, changed or invented."""
        return max(self._misfit)

    @property
    def has_wrong_line(self) -> bool:
        return self._misfit.worst_stretch > TOLERATED_STRETCH

    @property
    def is_covered(self) -> bool:
        if not any(block.text for block in self.blocks):
            return not any(line.is_print for line in self.lines)
        share = TOLERATED_SHARE if len(self.blocks) == 1 else TOLERATED_SHARE_OF_MANY
        is_tolerable = self._misfit.total <= TOLERATED_LETTERS + share * self.letters
        return is_tolerable and not self.has_wrong_line

    @property
    def spelling(self) -> str:
        """The letters and digits of its text, by which two readings are compared."""
        return "".join(filter(str.isalnum, "".join(block.text for block in self.blocks)))


def _printed_text(block: Block) -> str:
    if block.label == "formula":
        return _visible(block.text)
    pieces = maths.split(block.text, block.maths)
    return "".join(_visible(piece.text) if piece.is_maths else piece.text for piece in pieces)


def _visible(latex: str) -> str:
    printed = _LATEX_MARKUP.sub("", _LATEX_COMMAND.sub("x", latex))
    return re.sub(r"[^\s.,]", ANY_LETTER, printed)


def uncovered_regions(blocks: list[Block], ink: Ink) -> list[Region]:
    """The regions that need another look. A page with no print on it cannot be checked."""
    if ink.type_height is None:
        return []
    owned, loose = _share_out(blocks, ink)
    regions = [_region_of(block, lines) for block, lines in zip(blocks, owned, strict=True)]
    doubts = [region for region in regions if _can_be_checked(region) and not region.is_covered]
    pictures = [region for region in doubts if region.is_picture]
    others = [region for region in doubts if not region.is_picture]
    # A box may cut a single mark off a line, such as an opening bracket.
    others += [Region([line], []) for line in loose if line.is_print and line.letters > 1]
    # A model's boxes may be out of place although its text is right, so neighbours count together.
    gathered = _gather(others, NEAR * ink.type_height)
    for region in gathered:  # Such as the short cells of a table that has no block.
        region.lines += [
            line for line in loose if not line.is_print and _are_near(line.box, region.box, 0)
        ]
    pooled = [Region(_without_specks(each.lines), _among(blocks, each.blocks)) for each in gathered]
    return [region for region in pooled if not region.is_covered] + pictures


def _share_out(blocks: list[Block], ink: Ink) -> tuple[list[list[Line]], list[Line]]:
    """The words in each block's box, and those in none. Of several boxes, the smallest wins."""
    owned: list[list[Line]] = [[] for _ in blocks]
    if not blocks:
        return owned, ink.lines
    loose: list[Line] = []
    whole = (0, 0, *ink.picture.size)
    left, top, right, bottom = np.array([block.box or whole for block in blocks]).T
    area = (right - left) * (bottom - top)
    tie_break = area / (area.max() + 1)
    for line in ink.lines:
        x, y = np.mean(line.words, axis=1)[:, None], (line.top + line.bottom) / 2
        outside = np.maximum(np.maximum(left - x, x - right), np.maximum(top - y, y - bottom))
        is_within = outside <= BOX_ERROR * max(whole)
        nearest = (np.maximum(outside, 0) + tie_break).argmin(axis=1)
        owners = np.where(is_within.any(axis=1), nearest, -1).tolist()
        for owner, pairs in groupby(zip(owners, line.words, strict=True), lambda pair: pair[0]):
            part = line._replace(words=[word for _, word in pairs])
            (loose if owner < 0 else owned[owner]).append(part)
    return owned, loose


def _region_of(block: Block, lines: list[Line]) -> Region:
    if block.label in PICTURES:
        return Region([line for line in lines if line.is_print], [block])
    return Region(_without_specks(lines), [block])


def _without_specks(lines: list[Line]) -> list[Line]:
    """Leaves out stray commas, leader dots and the stubs of rules."""
    heights = [line.height for line in lines if line.is_print for _ in line.words]
    if not heights:
        return lines
    usual = float(np.median(heights))
    return [line for line in lines if line.is_print or 0.7 * usual <= line.height <= 2 * usual]


def _can_be_checked(region: Region) -> bool:
    """Not so a chart's data, a displayed formula, or text such as a logo or a sideways stamp."""
    (block,) = region.blocks
    if block.label in PICTURES:
        return bool(region.lines) and not block.table
    if not block.text or not region.lines:
        return True
    is_print = any(line.is_print for line in region.lines)
    return block.label != "formula" and (is_print or block.table is not None)


def _gather(regions: list[Region], distance: float) -> list[Region]:
    """Joins regions that are near each other."""
    gathered: list[Region] = []
    for region in sorted(regions, key=lambda region: region.box[1]):
        while near := [each for each in gathered if _are_near(each.box, region.box, distance)]:
            gathered = [each for each in gathered if not any(each is other for other in near)]
            region = Region(
                [line for each in (*near, region) for line in each.lines],
                [block for each in (*near, region) for block in each.blocks],
            )
        gathered.append(region)
    return gathered


def _are_near(a: Box, b: Box, distance: float) -> bool:
    """Cells may be far apart across, but what is level belongs together if both are in doubt."""
    across = max(a[0] - b[2], b[0] - a[2])
    down = max(a[1] - b[3], b[1] - a[3])
    return down <= distance and across <= 4 * distance


def _among(blocks: list[Block], wanted: list[Block]) -> list[Block]:
    """The wanted blocks, in reading order."""
    identities = set(map(id, wanted))
    return [block for block in blocks if id(block) in identities]
