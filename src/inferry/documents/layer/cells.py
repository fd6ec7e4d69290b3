"""Tables from the layer: a grid of rules gives the cells, or else the white between them does."""

import bisect
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product

from inferry.documents import tables
from inferry.documents.layer import latex, prose
from inferry.documents.layer.lines import Line, Span, gaps, make_lines, narrow
from inferry.documents.layer.markers import LEADER, MARKER
from inferry.documents.layer.records import Part
from inferry.documents.layer.words import Inset, Rectangle, Word, around, inset
from inferry.documents.records import Block, Merge, Table

SAME_RULE = 3.5  # Points. Rules that are closer are the two strokes of a double one.
MOST_CELLS = 20_000


@dataclass
class _Cell:
    row: int
    column: int
    rows: int = 1
    columns: int = 1
    words: list[Word] = field(default_factory=list)


def _make_part(cells: list[_Cell], known: Container[str], is_sure: bool) -> Part:
    """Rows and columns in which no text begins are left out."""
    cells = [cell for cell in cells if cell.words]
    tops, lefts = sorted({cell.row for cell in cells}), sorted({cell.column for cell in cells})
    rows = [[""] * len(lefts) for _ in tops]
    merges, formulas = [], []
    for cell in cells:
        row, column = bisect.bisect_left(tops, cell.row), bisect.bisect_left(lefts, cell.column)
        text, found = prose.write(make_lines(cell.words), known)
        rows[row][column] = f"{rows[row][column]} {text}".strip()
        formulas += found
        down = bisect.bisect_left(tops, cell.row + cell.rows) - row
        across = bisect.bisect_left(lefts, cell.column + cell.columns) - column
        if down * across > 1:
            merges.append(Merge(row, column, down, across))
    # Under a heading that spans columns, the next row names them.
    is_deep = len(rows) > 2 and any(merge.row == 0 and merge.columns > 1 for merge in merges)
    table = Table(rows, 2 if is_deep else 1, merges)
    block = Block(label="table", table=table, text=tables.table_text(table), origin="layer")
    block.maths = list(dict.fromkeys(formulas))
    return Part(block, None if is_sure else "table")


def _positions(values: list[float]) -> list[float]:
    ordered = sorted(values)
    return ordered[:1] + [b for a, b in pairwise(ordered) if b - a > SAME_RULE]


def ruled_table(
    level: list[Rectangle], upright: list[Rectangle], words: list[Word], known: Container[str]
) -> Inset | None:
    """The table that these connected rules draw around these words, if they draw one."""
    area = around(level + upright)
    xs = _positions([area.left, area.right, *(rule.x for rule in upright)])
    ys = _positions([area.top, area.bottom, *(rule.y for rule in level)])
    if len(xs) < 3 or len(ys) < 2 or len(xs) * len(ys) > MOST_CELLS:
        return None
    places = _grid(level, upright, xs, ys)
    for word in words:
        row = min(max(bisect.bisect(ys, word.y) - 1, 0), len(ys) - 2)
        column = min(max(bisect.bisect(xs, word.x) - 1, 0), len(xs) - 2)
        places[row, column].words.append(word)
    cells = list({id(cell): cell for cell in places.values()}.values())
    filled = [cell for cell in cells if cell.words]
    if len({cell.column for cell in filled}) < 2:
        return None
    # Rules around groups of columns, or around a page's columns, do not show the cells.
    if any(_has_columns(cell.words) or _is_column_of_prose(cell.words) for cell in filled):
        return None
    cells = _split_rows(filled, len(ys) - 1)
    if len({cell.row for cell in cells}) < 2:
        return None
    return inset(area, _make_part(cells, known, is_sure=True))


def _grid(
    level: list[Rectangle], upright: list[Rectangle], xs: list[float], ys: list[float]
) -> dict[tuple[int, int], _Cell]:
    """The cell that covers each place. Places with no rule between them are one cell."""
    across = [(a + b) / 2 for a, b in pairwise(xs)]
    down = [(a + b) / 2 for a, b in pairwise(ys)]
    has_top = {
        (bisect.bisect(down, rule.y), column)
        for rule in level
        for column in range(bisect.bisect(across, rule.left), bisect.bisect(across, rule.right))
    }
    has_left = {
        (row, bisect.bisect(across, rule.x))
        for rule in upright
        for row in range(bisect.bisect(down, rule.top), bisect.bisect(down, rule.bottom))
    }
    places: dict[tuple[int, int], _Cell] = {}
    for row, column in product(range(len(down)), range(len(across))):
        if (row, column) in places:
            continue
        cell = _Cell(row, column)
        while (place := (row, column + cell.columns))[1] < len(across):
            if place in has_left or place in places:
                break
            cell.columns += 1
        columns = range(column, column + cell.columns)
        while row + cell.rows < len(down):
            if any((row + cell.rows, each) in has_top for each in columns):
                break
            cell.rows += 1
        places.update(dict.fromkeys(product(range(row, row + cell.rows), columns), cell))
    return places


def _has_columns(words: list[Word]) -> bool:
    lines = make_lines(words)
    divided = [line for line in lines if len(_cell_phrases(line)) > 1]
    return len(divided) >= 3 and bool(gaps(words, 1.5 * lines[0].size))


def _is_column_of_prose(words: list[Word]) -> bool:
    return len(words) > 200 and around(words).height > 300


def _split_rows(cells: list[_Cell], row_count: int) -> list[_Cell]:
    """Many tables have rules between their columns, and none between the rows of their body."""
    by_row: dict[int, list[_Cell]] = {}
    for cell in cells:
        by_row.setdefault(cell.row, []).append(cell)
    if any(cell.rows > 1 and len(make_lines(cell.words)) > 3 for cell in cells):
        return cells
    starts = {row: _row_starts(each, row_count) for row, each in by_row.items()}
    most = max(map(len, starts.values()))
    split = []
    for cell in cells:
        parts = [
            _Cell(cell.row * most + index, cell.column, 1, cell.columns)
            for index in range(len(starts[cell.row]))
        ]
        if len(parts) == 1 or cell.rows > 1:
            parts[0].rows, parts[0].words = cell.rows * most, cell.words
        else:
            for word in cell.words:
                parts[max(0, bisect.bisect(starts[cell.row], word.y) - 1)].words.append(word)
        split += [part for part in parts if part.words]
    return split


def _row_starts(cells: list[_Cell], row_count: int) -> list[float]:
    """Where the rows begin between two rules: at each line of the first cell, or only once."""
    first, *others = [make_lines(cell.words) for cell in cells]

    def is_level(lines: list[Line]) -> bool:
        matched = sum(any(abs(a.baseline - b.baseline) < 2 for b in lines) for a in first)
        return matched >= 0.8 * len(first)

    def is_figures(lines: list[Line]) -> bool:
        return len(lines) == len(first) and not re.search(
            r"[^\W\d]", "".join(x.text for x in lines)
        )

    is_long = len(first) >= (2 if row_count <= 2 else 4)
    if len(first) > 1 and any(is_level(each) and (is_long or is_figures(each)) for each in others):
        return [line.top for line in first]
    return [0]


def _cell_phrases(line: Line) -> list[Line]:
    """A line's phrases, where a list's marker or a currency sign goes with what follows it."""
    phrases: list[Line] = []
    for phrase in line.phrases():
        last = phrases[-1].text if phrases else ""
        if last in ("$", "€", "£") or (len(phrases) == 1 and MARKER.fullmatch(last + " ")):
            phrases[-1] = Line.of(phrases[-1].words + phrase.words)
        else:
            phrases.append(phrase)
    return phrases


def aligned_tables(
    lines: Sequence[Line], known: Container[str], is_typewritten: bool
) -> Iterator[Line | Inset]:
    """The lines of a column, with each run of them that is a table replaced by that table."""
    rows = [_cell_phrases(line) for line in lines]
    index = 0
    while index < len(lines):
        stop = _table_end(lines, rows, index)
        if _is_table(lines[index:stop], rows[index:stop], is_typewritten):
            yield inset(around(lines[index:stop]), _aligned_table(rows[index:stop], known))
            index = stop
        else:
            yield lines[index]
            index += 1


def _table_end(lines: Sequence[Line], rows: list[list[Line]], start: int) -> int:
    """The end of the lines that keep a gap of the first one's white."""
    size = lines[start].size
    open_gaps = gaps(rows[start], 0.7 * size)
    stop = start + 1
    for index in range(start + 1, len(lines)):
        line, phrases = lines[index], rows[index]
        space = line.top - lines[index - 1].bottom
        if not open_gaps or space > 2.5 * size or not 0.75 < line.size / size < 1.15:
            break
        narrowed = [each for gap in open_gaps if (each := narrow(gap, phrases, 0.7 * size))]
        if not narrowed or (len(phrases) == 1 and len(narrowed) < len(open_gaps)):
            break
        is_wrapped_cell = line.left > open_gaps[0][0] and space < 0.6 * size and stop == index
        if len(phrases) > 1 or is_wrapped_cell:
            stop = index + 1
        elif index - stop >= 2:
            break
        # A heading that spans columns hides their gaps.
        is_finer = index <= start + 2 and len(phrases) > len(narrowed) + 1
        open_gaps = gaps(phrases, 0.7 * size) if is_finer else narrowed
    return stop


def _is_table(lines: Sequence[Line], rows: list[list[Line]], is_typewritten: bool) -> bool:
    divided = [row for row in rows if len(row) > 1]
    if len(divided) < 2 or (len(divided) == 2 and min(map(len, divided)) < 3):
        return False
    if any(LEADER.search(line.text) for line in lines) or not _is_aligned(divided):
        return False
    for phrase in (phrase for row in rows for phrase in row):
        kinds = {word.kind for word in phrase.words}
        if "text" in kinds and kinds & {"field", "tick"}:  # A form, with its labels.
            return False
    is_code = sum(
        line.words[0].font.monospaced and line.share("monospaced") > 0.8 for line in lines
    )
    if is_code > 0.8 * len(lines) and not is_typewritten:
        return False
    is_maths = sum(latex.maths_share(line) > 0.6 for line in lines) > 0.6 * len(lines)
    return not (is_maths and any(latex.RELATION.search(line.text) for line in lines))


def _is_aligned(rows: list[list[Line]]) -> bool:
    """Whether most cells share an edge or a centre, as the words of loosely set prose do not."""

    def anchors(phrase: Line) -> list[tuple[int, int]]:
        return [(kind, round(x)) for kind, x in enumerate((phrase.left, phrase.x, phrase.right))]

    phrases = [phrase for row in rows for phrase in row[1:]]
    counts = Counter(anchor for phrase in phrases for anchor in anchors(phrase))
    aligned = sum(
        any(sum(counts[kind, x + step] for step in (-1, 0, 1)) > 1 for kind, x in anchors(phrase))
        or not any(map(str.isalpha, phrase.text))  # Figures may be aligned on their points.
        for phrase in phrases
    )
    return aligned >= 0.6 * len(phrases)


def _aligned_table(rows: list[list[Line]], known: Container[str]) -> Part:
    columns = _columns(rows)
    steps = [below[0].baseline - above[0].baseline for above, below in pairwise(rows)]
    # Where rows are further apart than lines, the closer lines are those of one cell.
    row_step = sorted(steps)[-2] if len(steps) > 2 else 0
    cells: dict[tuple[int, int], _Cell] = {}
    row = -1
    for phrases, step in zip(rows, [float("inf"), *steps], strict=True):
        places = [_covered(columns, phrase) for phrase in phrases]
        size = phrases[0].size
        is_close = step < 1.4 * size and len(phrases) < len(columns)
        goes_on = phrases[0].text[0].islower() or (len(phrases) == 1 and places[0][0] > 0)
        if not (is_close and (step < row_step - 0.15 * size or (places[0][0] > 0 and goes_on))):
            row += 1
        for phrase, covered in zip(phrases, places, strict=True):
            cell = cells.setdefault((row, covered[0]), _Cell(row, covered[0], 1, len(covered)))
            cell.words += phrase.words
    has_spans = any(cell.columns > 1 for cell in cells.values())
    is_sparse = len(cells) < 0.7 * (row + 1) * len(columns)
    return _make_part(list(cells.values()), known, is_sure=not (has_spans or is_sparse))


def _columns(rows: list[list[Line]]) -> list[Span]:
    """The fullest rows say where the columns are, and the others only widen them."""
    columns: list[Span] = []
    for phrase in (phrase for row in sorted(rows, key=len, reverse=True) for phrase in row):
        covered = _covered(columns, phrase)
        if not covered:
            bisect.insort(columns, (phrase.left, phrase.right))
        elif len(covered) == 1:
            left, right = columns[covered[0]]
            columns[covered[0]] = (min(left, phrase.left), max(right, phrase.right))
    return columns


def _covered(columns: list[Span], phrase: Line) -> list[int]:
    return [
        index
        for index, (left, right) in enumerate(columns)
        if left <= phrase.right and phrase.left <= right
    ]
