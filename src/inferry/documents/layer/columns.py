"""The reading order: a page is cut into columns wherever a gutter runs between them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from inferry.documents.layer.lines import (
    CELL_GAP,
    Line,
    Span,
    gaps,
    make_bands,
    make_lines,
    narrow,
    runs_leftwards,
)
from inferry.documents.layer.words import Inset, Word, around, count_letters, usual_size

Item = Word | Inset
Band = list[Item]

NARROWEST_COLUMN = 5  # Ems.
NARROWEST_PROSE = 9
DEEPEST = 6  # Columns within columns.


def split_columns(items: Sequence[Item], depth: int = 0) -> Iterator[list[Item]]:
    """The page's parts in reading order. Each is a single column, to be read from the top down."""
    bands = make_bands(items)
    size = usual_size(_words(items))
    refused: list[tuple[range, Span]] = []
    start = index = 0
    while index < len(bands) and depth < DEEPEST:
        found = _find_gutter(bands, index, start, size, refused)
        if not found:
            index += 1
            continue
        rows, gutter = found
        if rows.start > start:
            yield _flatten(bands[start : rows.start])
        section = _flatten(bands[rows.start : rows.stop])
        sides = _sides(section, gutter)
        for side in sides[::-1] if runs_leftwards(_words(section)) else sides:
            yield from split_columns(side, depth + 1)
        start = index = rows.stop
    if start < len(bands):
        yield _flatten(bands[start:])


def _words(items: Sequence[Item]) -> list[Word]:
    return [item for item in items if isinstance(item, Word)]


def _flatten(bands: Sequence[Band]) -> list[Item]:
    return [item for band in bands for item in band]


def _sides(items: Sequence[Item], gutter: Span) -> tuple[list[Item], list[Item]]:
    middle = sum(gutter) / 2
    return [each for each in items if each.x < middle], [each for each in items if each.x >= middle]


def _find_gutter(
    bands: list[Band], index: int, first: int, size: float, refused: list[tuple[range, Span]]
) -> tuple[range, Span] | None:
    """The tallest gutter through one band, and the bands that it divides."""
    candidates = []
    for gap in _openings(bands, index, CELL_GAP * size):
        if not any(index in rows and gap[0] < sum(span) / 2 < gap[1] for rows, span in refused):
            candidates.append(_follow(bands, index, first, gap, size))
    for rows, gutter in sorted(candidates, key=lambda candidate: -len(candidate[0])):
        left, right = _sides(_flatten(bands[rows.start : rows.stop]), gutter)
        if left and right and _are_columns(left, right, size):
            return rows, gutter
        refused.append((rows, gutter))
    return None


def _openings(bands: list[Band], index: int, narrowest: float) -> list[Span]:
    """Where the lines of two columns alternate, no one band has both."""
    return gaps(bands[index], narrowest) or gaps(_flatten(bands[index : index + 2]), narrowest)


def _follow(
    bands: list[Band], index: int, first: int, gap: Span, size: float
) -> tuple[range, Span]:
    """Follows a gap down and up, for as long as it stays white."""
    narrowest = CELL_GAP * size
    start, stop = index, index + 1
    while stop < len(bands) and (narrower := narrow(gap, bands[stop], narrowest)):
        if _is_break(bands, stop, gap, size):
            break
        gap, stop = narrower, stop + 1
    while start > first and (narrower := narrow(gap, bands[start - 1], narrowest)):
        gap, start = narrower, start - 1

    def is_one_sided(row: int) -> bool:
        return not all(_sides(bands[row], gap))

    # A short line may end the paragraph above, or be the heading of what is below.
    if start < index and _space_above(bands, start) < _space_above(bands, start + 1):
        start += 1
    is_followed = index + 1 < stop < len(bands)
    if is_followed and is_one_sided(stop - 1) and _space_above(bands, stop - 1) > size:
        stop -= 1
    return range(start, stop), gap


def _space_above(bands: list[Band], row: int) -> float:
    return around(bands[row]).top - around(bands[row - 1]).bottom if row else float("inf")


def _is_break(bands: list[Band], row: int, gap: Span, size: float) -> bool:
    """Whether the columns end here, and others begin, under white that crosses them all."""
    if _space_above(bands, row) < 1.5 * size:
        return False
    # The page's content then has all that is above before anything that is below.
    above = _sides(_flatten(bands[max(0, row - 3) : row]), gap)
    below = _sides(_flatten(bands[row : row + 2]), gap)
    right_above, left_below = _words(above[1]), _words(below[0])
    if not (right_above and left_below):
        return False
    return max(word.order for word in right_above) < min(word.order for word in left_below)


def _are_columns(left: list[Item], right: list[Item], size: float) -> bool:
    """Tells columns of text from those of a table, a list or a listing."""
    if min(around(left).width, around(right).width) < NARROWEST_COLUMN * size:
        return False
    left_words, right_words = _words(left), _words(right)
    if not (left_words and right_words):  # Text beside a picture or a table.
        return True
    left_lines, right_lines = make_lines(left_words), make_lines(right_words)
    rows = max(len(left_lines), len(right_lines))
    has_inset = len(left) + len(right) > len(left_words) + len(right_words)
    if rows < 2:
        return has_inset
    if len(right_lines) == 1 and not has_inset and _is_one_line(left_lines[-1], right_lines[0]):
        return False
    # Nearly every program writes columns one after the other, and a table row by row.
    on_left = set(left_words)
    in_order = sorted(left_words + right_words, key=lambda word: word.order)
    crossings = sum((a in on_left) != (b in on_left) for a, b in pairwise(in_order))
    if crossings <= 1 + rows // 8:
        return has_inset or not _are_cells(left_lines, right_lines)
    return _is_prose(left_lines) and _is_prose(right_lines)


def _is_one_line(start: Line, end: Line) -> bool:
    """A wide space in a loosely justified line is no gutter, whatever short lines are above it."""
    is_next = min(word.order for word in end.words) == max(word.order for word in start.words) + 1
    return is_next and abs(start.baseline - end.baseline) < 0.1 * start.size


def _are_cells(left: list[Line], right: list[Line]) -> bool:
    """Whether the lines are a form's, or are level with each other and mostly figures."""
    if all(any(w.kind == "field" for line in side for w in line.words) for side in (left, right)):
        return True
    baselines = {round(line.baseline) for line in left}
    level = sum(round(line.baseline) in baselines for line in right)
    if level < 0.9 * max(len(left), len(right)):
        return len(left) == 1 and level == 1 and left[0].width < 0.5 * around(right).width

    def is_figures(lines: list[Line]) -> bool:
        words = [word for line in lines for word in line.words]
        letters = sum(sum(map(str.isalpha, word.text)) for word in words)
        digits = sum(sum(map(str.isdigit, word.text)) for word in words)
        return digits > letters or count_letters(words) < 8 * len(lines)

    return is_figures(left) or is_figures(right)


def _is_prose(lines: list[Line]) -> bool:
    """Most lines of prose are long, and many go on with the sentence of the line before."""
    width = around(lines).width
    if len(lines) < 3 or width < NARROWEST_PROSE * lines[0].size:
        return False
    full = sum(line.width > 0.75 * width and len(line.words) >= 3 for line in lines)
    starts = [line.words[0].text[0] for line in lines[1:]]
    continuing = sum(start.isalpha() and not start.isupper() for start in starts)
    is_code = sum(line.share("monospaced") > 0.9 and len(line.phrases()) > 1 for line in lines)
    return full >= 0.55 * len(lines) and continuing >= 0.4 * len(starts) > is_code
