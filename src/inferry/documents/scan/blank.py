"""Whether a scan is only paper, however aged, stained or grainy."""

import numpy as np
from PIL import Image, ImageFilter

from inferry.documents.scan.ink import Ink

BORDER = 0.04  # Of each side. The scanner's shadow and the paper's browned edge lie within it.
MOST_SHADING = 0.3  # Of the paper's brightness. Areas that differ by more are a picture.
PALEST_PAPER = 128
# Print goes from paper to ink within a pixel or two, and a stain fades out over many. This is the
# least share of a mark's depth that its steepest step takes, if it was printed or written.
SHARP_EDGE = 0.42
LARGEST_DUST = 1 / 280  # Of the page's longer side, which is a millimetre on A4.


def is_bare_paper(ink: Ink) -> bool:
    """When in doubt it is not, since the model can still find the page empty."""
    if ink.type_height is not None:
        return False
    grey = ink.picture.convert("L")
    return _is_evenly_shaded(ink.picture) and not _has_sharp_mark(ink, grey)


def _is_evenly_shaded(picture: Image.Image) -> bool:
    width, height = picture.size
    inner = (BORDER * width, BORDER * height, (1 - BORDER) * width, (1 - BORDER) * height)
    cells = np.asarray(picture.resize((64, 64), Image.Resampling.BOX, inner)).reshape(-1, 3)
    paper = np.median(cells, axis=0)
    strays = np.percentile(np.abs(cells - paper), 99.8, axis=0)
    return bool(paper.mean() >= PALEST_PAPER and strays.max() <= MOST_SHADING * paper.max())


def _has_sharp_mark(ink: Ink, grey: Image.Image) -> bool:
    size = np.array(grey.size)
    boxes = ink.marks.boxes
    is_inside = (boxes[:, 2:] > BORDER * size) & (boxes[:, :2] < (1 - BORDER) * size)
    is_large = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) > LARGEST_DUST * size.max()
    levels = np.asarray(grey.filter(ImageFilter.BoxBlur(1)), np.int16)  # Without the grain.
    step = max(2, round(size.max() / 800))  # A finer scan has wider edges.
    for left, top, right, bottom in boxes[is_inside.all(axis=1) & is_large].tolist():
        patch = levels[max(0, top - 4 * step) : bottom + 4 * step]
        patch = patch[:, max(0, left - 4 * step) : right + 4 * step]
        steepest = max(np.abs(p[step:] - p[:-step]).max(initial=0) for p in (patch, patch.T))
        if steepest >= SHARP_EDGE * np.ptp(patch):
            return True
    return False
