"""Tables as models write them: OTSL, Markdown or HTML."""

import re
from html.parser import HTMLParser
from itertools import product
from typing import NamedTuple

from inferry.documents.records import Merge, Table

OTSL_CELLS = ("fcel", "ecel", "ched", "rhed", "srow", "lcel", "ucel", "xcel")
_CONTINUING = ("lcel", "ucel", "xcel")
_OTSL = re.compile(f"<({'|'.join(OTSL_CELLS)}|nl)>")
_RULE = re.compile(r"\s*\|?\s*:?-+:?\s*(\|\s*:?-+:?\s*)*\|?\s*")
_LARGEST_SPAN = 100


class GridCell(NamedTuple):
    """One place in a table's grid. Every format is read into OTSL's kinds of cell.

    `fcel` is a cell with text, `ecel` an empty one, and `ched` a column's header. `lcel` continues
    the cell to its left, `ucel` the one above, and `xcel` both.
    """

    kind: str
    text: str = ""


_EMPTY = GridCell("ecel")


def read_table(text: str) -> Table | None:
    """The table in a reply, in whichever of the three formats it has."""
    if _OTSL.search(text):
        return from_otsl(re.sub(r"</?(otsl|doctag|loc_\d+)>", "", text))
    return _from_html(text) if "<tr" in text.lower() else from_markdown(text)


def table_text(table: Table) -> str:
    """A line for each row, with tabs between its cells."""
    return "\n".join("\t".join(" ".join(cell.split()) for cell in row) for row in table.rows)


def from_otsl(text: str) -> Table | None:
    """Text where OTSL allows none, as at the start of a row or in a merged place, gets a cell."""
    grid: list[list[GridCell]] = []
    pieces = ["nl", *_OTSL.split(text)]
    for kind, content in zip(pieces[::2], map(str.strip, pieces[1::2]), strict=True):
        if kind == "nl":
            grid.append([])
        if content and kind in ("nl", *_CONTINUING):
            grid[-1].append(GridCell("fcel", content))
        elif kind != "nl":
            grid[-1].append(GridCell(kind, content))
    return _from_grid(grid)


def from_markdown(text: str) -> Table | None:
    """None unless all of the text is one table."""
    lines = [line.strip() for line in text.strip().splitlines() if not line.startswith("```")]
    if len(lines) < 2 or not _RULE.fullmatch(lines[1]) or not all("|" in line for line in lines):
        return None
    del lines[1]
    grid = []
    for index, line in enumerate(lines):
        kind = "ched" if index == 0 else "fcel"
        inner = re.sub(r"^\||(?<!\\)\|$", "", line)
        cells = re.split(r"(?<!\\)\|", inner)
        grid.append([GridCell(kind, cell.strip().replace(r"\|", "|")) for cell in cells])
    return _from_grid(grid)


def _from_grid(grid: list[list[GridCell]]) -> Table | None:
    grid = [row for row in grid if row]
    if not grid:
        return None
    width = max(map(len, grid))
    grid = [row + [_EMPTY] * (width - len(row)) for row in grid]
    header_rows = 0
    for row in grid:
        if not any(cell.kind == "ched" for cell in row):
            break
        header_rows += 1
    return Table([[cell.text for cell in row] for row in grid], header_rows, _merges(grid))


def _merges(grid: list[list[GridCell]]) -> list[Merge]:
    """Each is a whole rectangle of continuing places, so that it hides no other cell."""
    merges = []
    taken: set[tuple[int, int]] = set()

    def continues(y: int, x: int, kinds: tuple[str, ...]) -> bool:
        is_inside = y < len(grid) and x < len(grid[y])
        return is_inside and grid[y][x].kind in kinds and (y, x) not in taken

    for y, row in enumerate(grid):
        for x, cell in enumerate(row):
            if cell.kind in _CONTINUING:
                continue
            rows = columns = 1
            while continues(y, x + columns, ("lcel",)):
                columns += 1
            while continues(y + rows, x, ("ucel",)) and all(
                continues(y + rows, x + step, _CONTINUING) for step in range(columns)
            ):
                rows += 1
            if rows > 1 or columns > 1:
                merges.append(Merge(y, x, rows, columns))
                taken.update(product(range(y, y + rows), range(x, x + columns)))
    return merges


class _HtmlTable(HTMLParser):
    """Lays the cells of an HTML table out on a grid."""

    def __init__(self) -> None:
        super().__init__()
        self.cells: dict[tuple[int, int], GridCell] = {}  # By row and column.
        self._row = -1
        self._column = -1
        self._in_cell = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._row += 1
            self._column = 0
            self._in_cell = False
        elif tag == "br":
            self.handle_data("\n")
        elif tag in ("td", "th") and self._row >= 0:
            self._begin_cell("ched" if tag == "th" else "fcel", dict(attrs))

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th", "table"):
            self._in_cell = False

    def handle_data(self, data: str) -> None:
        if self._in_cell:
            kind, text = self.cells[self._row, self._column]
            self.cells[self._row, self._column] = GridCell(kind, text + data)

    def _begin_cell(self, kind: str, attributes: dict[str, str | None]) -> None:
        while (self._row, self._column) in self.cells:
            self._column += 1
        columns = _span(attributes.get("colspan"))
        for y in range(_span(attributes.get("rowspan"))):
            first, rest = (kind, "lcel") if y == 0 else ("ucel", "xcel")
            for x in range(columns):
                self.cells[self._row + y, self._column + x] = GridCell(first if x == 0 else rest)
        self._in_cell = True


def _span(attribute: str | None) -> int:
    digits = re.match(r"\d{1,3}", attribute or "")
    return min(_LARGEST_SPAN, max(1, int(digits[0]))) if digits else 1


def _from_html(text: str) -> Table | None:
    parser = _HtmlTable()
    parser.feed(text)
    parser.close()
    rows: dict[int, list[GridCell]] = {}
    for (y, x), cell in sorted(parser.cells.items()):
        row = rows.setdefault(y, [])
        row += [_EMPTY] * (x - len(row))
        row.append(GridCell(cell.kind, cell.text.strip()))
    return _from_grid(list(rows.values()))
