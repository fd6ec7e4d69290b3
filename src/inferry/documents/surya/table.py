"""Surya's tables. Surya 2 merges cells with HTML's `colspan` and `rowspan`.

Surya 2.5 writes a cell for every place. A merged one has `data-kind="parent"`, and may give its
size in `data-cs` and `data-rs`. The other places that it covers have `data-kind="ghost"`.
"""

import html
from dataclasses import dataclass
from itertools import takewhile

from inferry.documents import tables
from inferry.documents.records import Table

LARGEST_SPAN = 100


@dataclass
class Cell:
    """A `td` or a `th`, as it was written."""

    attributes: dict[str, str]
    is_header: bool
    text: str = ""
    is_covered: bool = False  # A ghost whose parent has been found.

    def is_ghost_of(self, parent: "Cell") -> bool:
        """One with words of its own stays a cell."""
        is_free = self.attributes.get("data-kind") == "ghost" and not self.is_covered
        return is_free and self.text in ("", parent.text)


def lay_out(rows: list[list[Cell]]) -> Table | None:
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            if cell.attributes.get("data-kind") == "parent":
                _cover_ghosts(rows, y, x)
    return tables.read_table("".join(map(_as_html, rows))) if any(rows) else None


def _cover_ghosts(rows: list[list[Cell]], y: int, x: int) -> None:
    """Gives a parent HTML's spans: over the ghosts that are there, up to the size that it gives."""
    parent = rows[y][x]
    beside = rows[y][x + 1 : x + _declared(parent, "data-cs")]
    ghosts = list(takewhile(lambda cell: cell.is_ghost_of(parent), beside))
    columns = 1 + len(ghosts)
    height = 1
    for row in rows[y + 1 : y + _declared(parent, "data-rs")]:
        below = row[x : x + columns]
        if len(below) < columns or not all(cell.is_ghost_of(parent) for cell in below):
            break
        ghosts += below
        height += 1
    for ghost in ghosts:
        ghost.is_covered = True
    parent.attributes |= {"colspan": str(columns), "rowspan": str(height)}


def _declared(parent: Cell, name: str) -> int:
    if not parent.attributes.keys() & {"data-cs", "data-rs"}:
        return LARGEST_SPAN
    size = parent.attributes.get(name, "")
    return int(size) if size.isdecimal() and len(size) < 3 else 1


def _as_html(row: list[Cell]) -> str:
    """A header for its own row alone does not make the row a header."""
    is_header = all(cell.is_header or not cell.text for cell in row)
    parts = ["<tr>"]
    for cell in row:
        if not cell.is_covered:
            tag = "th" if is_header and cell.is_header else "td"
            spans = (
                f'{name}="{html.escape(cell.attributes.get(name, "1"))}"'
                for name in ("colspan", "rowspan")
            )
            parts.append(f"<{tag} {' '.join(spans)}>{html.escape(cell.text)}</{tag}>")
    return "".join(parts)
