"""From a picture to its marks: the connected patches of ink, whatever the paper's shade."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Levels = NDArray[np.uint8]  # [row][column]
Mask = NDArray[np.bool_]
Boxes = NDArray[np.int64]  # A row for each: left, top, right and bottom, in pixels.

# No stroke of a letter is wider than this share of the page, which is 16 points on US Letter.
WIDEST_STROKE = 1 / 48
RULE_LENGTH = 4  # In such strokes. A straight run of ink that is longer is no part of a letter.
# Ink is at least so many grey levels from the paper: on a clean page, and on the noisiest.
CONTRAST_CLEAN = 12
CONTRAST_NOISY = 80
SHOW_THROUGH = 0.28  # Of the print's contrast. What is fainter is a stain, or the back of the page.


class Marks(NamedTuple):
    """The patches of ink in a picture."""

    boxes: Boxes
    mask: Mask  # True for ink, without the rules.
    darkness: Levels  # How far each pixel is from the paper around it, be it lighter or darker.


def find_marks(picture: Image.Image) -> Marks:
    grey = np.asarray(picture.convert("L"))
    reach = max(7, round(max(picture.size) * WIDEST_STROKE / 2))
    darkness, contrast = _against_paper(grey, reach)
    mask = (darkness > contrast // 2 - contrast // 12) & (
        contrast > _least_contrast(grey, contrast)
    )
    mask &= ~_rules(mask, RULE_LENGTH * reach)
    boxes, _ = patches(mask)
    return Marks(boxes, mask, darkness)


def _slide(values: NDArray[np.generic], pick: np.ufunc, reach: int, axis: int) -> Levels:
    """The `pick`, a minimum or maximum, of the values within `reach` of each along one axis."""
    margins = [(reach, reach) if each == axis else (0, 0) for each in range(2)]
    result = np.pad(values, margins, mode="edge").swapaxes(0, axis)
    covered, wanted = 1, 2 * reach + 1
    while covered < wanted:  # Each step doubles the window.
        step = min(covered, wanted - covered)
        result = pick(result[:-step], result[step:])
        covered += step
    return result.swapaxes(0, axis).view(np.uint8)


def _square(values: Levels, pick: np.ufunc, reach: int) -> Levels:
    return _slide(_slide(values, pick, reach, 0), pick, reach, 1)


def _against_paper(grey: Levels, reach: int) -> tuple[Levels, Levels]:
    """Each pixel's distance from the paper, and the greatest such distance near it.

    A closing wipes out dark strokes and an opening light ones, and both leave the borders of large
    areas where they are.
    """
    light = _square(_square(grey, np.maximum, reach), np.minimum, reach)
    dark = _square(_square(grey, np.minimum, reach), np.maximum, reach)
    is_dark_paper = _is_dark_paper(grey, dark + (light - dark) // 2, reach)
    darkness = np.where(is_dark_paper, grey - dark, light - grey)
    return darkness, _square(darkness, np.maximum, reach // 2)


def _is_dark_paper(grey: Levels, middle: Levels, reach: int) -> Mask:
    """Where print is light on dark, be it on a whole page or on the band of a table's header.

    Such a place is dark on average, as heavy type is too. It also has a long, unbroken, dark row
    just above or below it, as a ruled table does too.
    """
    picture = Image.fromarray(grey)
    mean = picture.reduce((6 * reach, reach)).resize(picture.size, Image.Resampling.BILINEAR)
    is_dark = _slide(np.asarray(mean), np.minimum, 2 * reach, 1) < middle  # Out to a band's ends.
    rows = _slide(_slide(grey, np.maximum, 4 * reach, 1), np.minimum, 4 * reach, 1)
    return is_dark & (_slide(rows, np.minimum, 3 * reach, 0) < middle)


def _least_contrast(grey: Levels, contrast: Levels) -> float:
    """What a mark needs to stand out from the grain, and from print that shows through."""
    sample = grey[::4].astype(np.int16)
    steps = np.abs(sample - np.roll(sample, 3, axis=1))
    grain = float(np.median(steps))  # Close to the noise's standard deviation.
    least = min(CONTRAST_CLEAN + 8 * grain, CONTRAST_NOISY)
    strong = contrast[::4, ::4][contrast[::4, ::4] > least]
    return max(least, SHOW_THROUGH * float(np.percentile(strong, 95))) if strong.size else least


def _rules(mask: Mask, reach: int) -> Mask:
    """Underlines and the lines of tables, which would join all the letters that touch them."""
    across, down = (
        _slide(_slide(mask, np.minimum, reach, axis), np.maximum, reach, axis) for axis in (1, 0)
    )
    return (across | down).astype(np.bool_)


def patches(mask: Mask, points: Boxes | None = None) -> tuple[Boxes, NDArray[np.int64]]:
    """The box of each connected patch, and the patch that each of the (x, y) `points` lies in."""
    stride = mask.shape[1] + 2
    flat = np.pad(mask, ((0, 0), (1, 1))).ravel()
    edges = np.flatnonzero(flat[1:] != flat[:-1])
    starts, ends = edges[::2], edges[1::2]  # Of the runs of ink along the rows.
    labels = _label_runs(starts, ends, stride)
    rows = starts // stride
    runs = np.stack([starts % stride, rows, ends % stride, rows + 1], axis=1)
    places = np.zeros(0, np.int64) if points is None else points[:, 1] * stride + points[:, 0]
    return enclose(runs, labels), labels[np.searchsorted(starts, places, "right") - 1]


def _label_runs(starts: Boxes, ends: Boxes, stride: int) -> NDArray[np.int64]:
    """Numbers the runs from 0, so that those which touch, even at a corner, have one number."""
    # Each run touches a range of the runs in the next row.
    first = np.searchsorted(ends, starts + stride, "left")
    counts = np.searchsorted(starts, ends + stride, "right") - first
    upper = np.repeat(np.arange(len(starts)), counts)
    lower = np.arange(len(upper)) - np.repeat(np.cumsum(counts) - counts - first, counts)
    # Union-find, for all pairs at once.
    roots = np.arange(len(starts))
    while len(upper):
        np.minimum.at(roots, np.maximum(upper, lower), np.minimum(upper, lower))
        while not np.array_equal(shorter := roots[roots], roots):
            roots = shorter
        apart = roots[upper] != roots[lower]
        upper, lower = roots[upper[apart]], roots[lower[apart]]
    return np.unique(roots, return_inverse=True)[1]


def enclose(boxes: Boxes, labels: NDArray[np.int64]) -> Boxes:
    """For each label from 0, the box around all the boxes that have it."""
    order = np.argsort(labels, kind="stable")
    firsts = np.flatnonzero(np.diff(labels[order], prepend=-1))
    if not len(firsts):
        return np.zeros((0, 4), np.int64)
    corners = np.minimum.reduceat(boxes[order, :2], firsts)
    far_corners = np.maximum.reduceat(boxes[order, 2:], firsts)
    return np.hstack([corners, far_corners])
