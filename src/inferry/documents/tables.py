"""Tables as models write them: OTSL, Markdown or HTML."""

import re
from html.parser import HTMLParser

from inferry.documents.records import Merge, Table

OTSL_CELLS = ("fcel", "ecel", "ched", "rhed", "srow", "lcel", "ucel", "xcel")
_OTSL = re.compile(f"<({'|'.join(OTSL_CELLS)}|nl)>")
_RULE = re.compile(r"\s*\|?\s*:?-+:?\s*(\|\s*:?-+:?\s*)*\|?\s*")
_LARGEST_SPAN = 100

# A place in the grid: an OTSL kind, and its text. `lcel` continues the cell to its left, `ucel` the
# one above, and `xcel` both.
Place = tuple[str, str]


def read_table(text: str) -> Table | None:
    if _OTSL.search(text):
        return from_otsl(re.sub(r"</?(otsl|doctag|loc_\d+)>", "", text))
    return _from_html(text) if "<tr" in text.lower() else from_markdown(text)


def table_text(table: Table) -> str:
    return "\n".join("\t".join(" ".join(cell.split()) for cell in row) for row in table.rows)


def from_otsl(text: str) -> Table | None:
    grid: list[list[Place]] = [[]]
    pieces = _OTSL.split(text)
    for kind, content in zip(pieces[1::2], pieces[2::2], strict=True):
        if kind == "nl":
            grid.append([])
        else:
            grid[-1].append((kind, content.strip()))
    return _from_grid(grid)


def from_markdown(text: str) -> Table | None:
    """None unless all of the text is one table."""
    lines = [line.strip() for line in text.strip().splitlines() if not line.startswith("```")]
    if len(lines) < 2 or not _RULE.fullmatch(lines[1]) or not all("|" in line for line in lines):
        return None
    del lines[1]
    rows = (re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", line)) for line in lines)
    kinds = ["ched"] + ["fcel"] * (len(lines) - 1)
    return _from_grid(
        [
            [(kind, cell.strip().replace(r"\|", "|")) for cell in row]
            for kind, row in zip(kinds, rows, strict=True)
        ]
    )


def _from_grid(grid: list[list[Place]]) -> Table | None:
    if not (grid := [row for row in grid if row]):
        return None
    width = max(map(len, grid))
    grid = [row + [("ecel", "")] * (width - len(row)) for row in grid]

    def run(places: list[Place], kind: str) -> int:
        return next((count for count, place in enumerate(places) if place[0] != kind), len(places))

    merges = []
    for y, row in enumerate(grid):
        for x, (kind, _) in enumerate(row):
            if kind not in ("lcel", "ucel", "xcel"):
                down = run([below[x] for below in grid[y + 1 : y + _LARGEST_SPAN]], "ucel")
                across = run(row[x + 1 :], "lcel")
                merges += [Merge(y, x, down + 1, across + 1)] if down or across else []
    headers = next(
        (y for y, row in enumerate(grid) if all(kind != "ched" for kind, _ in row)), len(grid)
    )
    return Table([[text for _, text in row] for row in grid], headers, merges)


class _HtmlTable(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.places: dict[tuple[int, int], Place] = {}
        self._row = self._column = -1
        self._open = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._row, self._column, self._open = self._row + 1, 0, False
        elif tag == "br":
            self.handle_data("\n")
        elif tag in ("td", "th") and self._row >= 0:
            while (self._row, self._column) in self.places:
                self._column += 1
            spans = (
                re.match(r"\d{1,3}", dict(attrs).get(name) or "") for name in ("rowspan", "colspan")
            )
            down, across = (
                min(_LARGEST_SPAN, max(1, int(span[0]))) if span else 1 for span in spans
            )
            kinds = [["ched" if tag == "th" else "fcel", "lcel"], ["ucel", "xcel"]]
            for y in range(down):
                for x in range(across):
                    self.places[self._row + y, self._column + x] = (kinds[y > 0][x > 0], "")
            self._open = True

    def handle_endtag(self, tag: str) -> None:
        self._open &= tag not in ("td", "th", "table")

    def handle_data(self, data: str) -> None:
        if self._open:
            kind, text = self.places[self._row, self._column]
            self.places[self._row, self._column] = (kind, text + data)


def _from_html(text: str) -> Table | None:
    parser = _HtmlTable()
    parser.feed(text)
    parser.close()
    rows: dict[int, list[Place]] = {}
    for (y, x), (kind, content) in sorted(parser.places.items()):
        row = rows.setdefault(y, [])
        row += [("ecel", "")] * (x - len(row)) + [(kind, content.strip())]
    return _from_grid(list(rows.values()))
