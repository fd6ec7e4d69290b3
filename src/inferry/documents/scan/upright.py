"""How far a scan must be turned for its lines to be level, and the right way up."""

import math

import numpy as np

from inferry.documents.scan.ink import Ink, Line, join_across
from inferry.documents.scan.marks import Boxes, Mask

FEWEST_LETTERS = 12  # With fewer, a page is left as it lies.
LETTER_GAP = 0.5  # Letters of one word are nearer than so many times their size.
MOST_SKEW = 20  # Degrees.
LEAST_SKEW = 0.3  # Turning blurs a picture, and less than this does no harm.
MOST_LINES = 80  # So many are enough to tell which way is up.


def levelling_turn(ink: Ink) -> float:
    """The degrees clockwise that make the lines level. They may then be upside down."""
    letters = ink.letters
    if len(letters) < FEWEST_LETTERS:
        return 0
    sideways = letters[:, [1, 0, 3, 2]]
    words, sideways_words = (_count_words(each) for each in (letters, sideways))
    if sideways_words < 0.7 * words:
        return 90 + _skew(sideways)  # Swapping x and y is a mirror, which reverses the angle.
    if words < 0.9 * sideways_words:
        return -_skew(letters)
    return 0


def _count_words(letters: Boxes) -> int:
    return int(join_across(letters, LETTER_GAP).max()) + 1


def _skew(letters: Boxes) -> float:
    """The degrees by which lines fall to the right: where the letters' edges pile up highest."""
    x = (letters[:, 0] + letters[:, 2]) / 2
    bin_size = max(1, float(np.median(letters[:, 3] - letters[:, 1])) / 5)

    def sharpness(degrees: float) -> float:
        total = 0.0
        for edge in (letters[:, 1], letters[:, 3]):
            heights = (edge - x * math.tan(math.radians(degrees))) / bin_size
            counts = np.bincount((heights - heights.min()).astype(np.int64))
            total += float(np.square(np.convolve(counts, [1, 2, 1])).sum())
        return total

    coarse = max(np.arange(-MOST_SKEW, MOST_SKEW + 0.1, 0.25).tolist(), key=sharpness)
    best: float = max((coarse + np.arange(-0.25, 0.26, 0.05)).tolist(), key=sharpness)
    is_clear = sharpness(best) > 1.1 * sharpness(0)
    return round(best, 2) if is_clear and abs(best) >= LEAST_SKEW else 0


def uprightness(ink: Ink) -> float:
    """The evidence that level lines are the right way up, in standard deviations of chance.

    No one sign holds in every script: Cyrillic has more descenders than ascenders, and Hebrew is
    ragged on the left. Full stops and commas are low in nearly all, so they count the most.
    """
    printed = [line for line in ink.lines if line.is_print]
    lines = sorted(printed, key=lambda line: -line.letters)[:MOST_LINES]
    signs = (_ascenders(ink, lines), _full_stops(ink, lines), _ragged_right(lines))
    evidence = [(yes - no) / math.sqrt(yes + no + 1) for yes, no in signs]
    return float(np.clip(evidence, -3, 3) @ (0.8, 1.5, 0.3))


def _ascenders(ink: Ink, lines: list[Line]) -> tuple[int, int]:
    """How many strokes rise above the body of the small letters, and how many hang below it."""
    above = below = 0
    for line in lines:
        left, top, right, bottom = map(int, line.box)
        mask = ink.marks.mask[top:bottom, left:right]
        density = mask.sum(axis=1)
        body = np.flatnonzero(density >= 0.45 * density.max())
        clearance = max(2, round(line.height / 5))
        above += _count_strokes(mask[: max(0, body[0] - clearance + 1)])
        below += _count_strokes(mask[body[-1] + clearance :])
    return above, below


def _count_strokes(mask: Mask) -> int:
    inked = mask.any(axis=0).astype(np.int8)
    return int((np.diff(inked, prepend=0) == 1).sum())


def _full_stops(ink: Ink, lines: list[Line]) -> tuple[int, int]:
    """How many small marks stand beside a space low in a line, and how many high."""
    boxes = ink.marks.boxes
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).T
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    low = high = 0
    for line in lines:
        left, top, right, bottom = line.box
        in_line = (y >= top) & (y <= bottom) & (x > left - line.height) & (x < right + line.height)
        is_small = (height < 0.6 * line.height) & (width < 0.4 * line.height)
        letters = boxes[in_line & ~is_small]
        dots = np.flatnonzero(in_line & is_small & (width * height > 2))
        if not len(letters):
            continue
        # The dot of an i is above a letter, and a piece of a broken letter is between two.
        is_above_letter = ((x[dots, None] > letters[:, 0]) & (x[dots, None] < letters[:, 2])).any(1)
        neighbours = (np.abs(x[dots, None, None] - letters[:, ::2]) < 0.55 * line.height).any(2)
        stops = dots[~is_above_letter & (neighbours.sum(axis=1) == 1)]
        below_middle = y[stops] - np.median(y[in_line & ~is_small])
        low += int((below_middle > line.height / 4).sum())
        high += int((below_middle < -line.height / 4).sum())
    return low, high


def _ragged_right(lines: list[Line]) -> tuple[int, int]:
    """How many lines share only their left end with another line, and how many only their right."""
    if not lines:
        return 0, 0
    ends = np.array([line.box[::2] for line in lines])
    is_close = np.abs(ends[:, None] - ends[None]) <= 0.25 * lines[0].height
    left, right = (is_close.sum(axis=1) - 1).T
    return int((left > right).sum()), int((right > left).sum())
