"""Pictures for the model of less than a page: a small card, a region, or a picture's words.

Models are trained on whole pages. Given a close crop, whose letters are huge once it is resized,
they stutter and misread. So a crop is laid on a sheet, where its type has a page's usual size.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from inferry.documents.records import Box
from inferry.documents.scan.ink import Ink, Line, around

SHEET_IN_LETTERS = 100  # A sheet's longer side, in heights of a letter, at the least.
MARGIN = 0.08  # Of that side.
# Models that cut a picture into square tiles stretch it to fit them, and take four along a side.
TILES = 4


class Sheet(NamedTuple):
    """A picture, and the part of the page that it stands for, which may reach beyond the page."""

    picture: Image.Image
    box: Box  # In the page's pixels.


def paper_colour(picture: Image.Image) -> tuple[int, ...]:
    return tuple(np.median(np.asarray(picture)[::8, ::8], axis=(0, 1)).astype(int).tolist())


def on_sheet(part: Sheet, type_height: float) -> Sheet:
    """The part at the top left of a sheet of its own paper."""
    size = part.picture.size
    side = max(max(size) / (1 - 2 * MARGIN), min(SHEET_IN_LETTERS * type_height, 4 * max(size)))
    margin, tile = round(MARGIN * side), math.ceil(side / TILES)
    columns, rows = (min(TILES, math.ceil((each + 1.5 * margin) / tile)) for each in size)
    if rows < TILES:
        columns = TILES
    sheet = Image.new("RGB", (columns * tile, rows * tile), paper_colour(part.picture))
    sheet.paste(part.picture, (margin, margin))
    left, top = part.box[0] - margin, part.box[1] - margin
    return Sheet(sheet, (left, top, left + sheet.width, top + sheet.height))


def cut_out(ink: Ink, box: Box, margin: float, others: list[Box]) -> Sheet:
    """What is in and just around a box, with paper in place of the `others`."""
    width, height = ink.picture.size
    left, top = max(0, int(box[0] - margin)), max(0, int(box[1] - margin))
    right, bottom = min(width, int(box[2] + margin) + 1), min(height, int(box[3] + margin) + 1)
    crop = ink.picture.crop((left, top, right, bottom))
    paper, draw = paper_colour(crop), ImageDraw.Draw(crop)
    for x0, y0, x1, y1 in others:
        draw.rectangle((x0 - left - 1, y0 - top - 1, x1 - left + 1, y1 - top + 1), paper)
    return Sheet(crop, (left, top, right, bottom))


def lift(ink: Ink, lines: list[Line]) -> Sheet:
    """These lines alone, in black on white, so that the model sees text and not a picture."""
    height, width = ink.marks.darkness.shape
    levels = np.full((height, width), 255, np.uint8)
    boxes = []
    for line in lines:
        left, top, right, bottom = map(int, line.box)
        reach = math.ceil(line.height / 3)  # For accents and punctuation.
        left, top = max(0, left - reach), max(0, top - reach)
        right, bottom = min(width, right + 2 * reach), min(height, bottom + reach)
        darkness = ink.marks.darkness[top:bottom, left:right].astype(np.float32)
        ground, full = np.percentile(darkness, (40, 99))
        share = ((darkness - ground) / max(1, full - ground)).clip(0, 1)
        levels[top:bottom, left:right] = 255 * (1 - share)
        boxes.append((left, top, right, bottom))
    box = around(boxes)
    return Sheet(Image.fromarray(levels).crop(box).convert("RGB"), box)
