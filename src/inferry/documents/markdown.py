"""Pages as one Markdown text. All of its markup is ours: see `escaping` for what was read."""

import re
from itertools import groupby, product
from urllib.parse import quote

from inferry.documents import escaping
from inferry.documents.flow import join_paragraphs
from inferry.documents.records import PICTURE_LABELS, Block, Merge, Page, Table
from inferry.documents.running import without_running_text

# A list item's printed number, if it has one, and its text without that number or a bullet.
_MARKER = re.compile(r"(?:[-–•·●▪■◦*]\s+|([0-9]{1,9}[.)])\s+)?(.*)")
_CHECKBOXES = {"checkbox_selected": "[x] ", "checkbox_unselected": "[ ] "}
_LIST_LABELS = ("list_item", *_CHECKBOXES)
_LEAST_INDENT = 4
_LEADER = re.compile(r" ?(?:\. ?){6,}")  # The dots that lead to a page's number.
_EMBEDDED_IMAGE = re.compile(r"data:image/png;base64,[A-Za-z0-9+/=]+")


def render(pages: list[Page], *, keep_headers: bool = False) -> str:
    if not keep_headers:
        pages = without_running_text(pages)
    items: list[Block | str] = []  # A string is Markdown already.
    for page in join_paragraphs(pages):
        if page.flags:
            items.append(f"<!-- page {page.number} is flagged: {', '.join(page.flags)} -->")
        items += [block if _is_list_item(block) else _block(block) for block in page.blocks]
    parts = []
    for are_list_items, group in groupby(filter(None, items), lambda item: isinstance(item, Block)):
        if are_list_items:
            parts.append(_list([item for item in group if isinstance(item, Block)]))
        else:
            parts += [item for item in group if isinstance(item, str)]
    return "\n\n".join(parts) + "\n" if parts else ""


def _is_list_item(block: Block) -> bool:
    return block.label in _LIST_LABELS and not block.table and bool(block.text.strip())


def _block(block: Block) -> str:
    content = _table(block.table, set(block.maths)) if block.table else _text(block)
    if block.label not in PICTURE_LABELS or (block.table and not block.image):
        return content
    return f"{_picture(block)}\n\n{content}" if content else _picture(block)


def _text(block: Block) -> str:
    text = block.text
    if not escaping.one_line(text):
        return ""
    match block.label:
        case "title" | "section_header":
            depth = 1 if block.label == "title" else min(6, 1 + max(block.level or 1, 1))
            return f"{'#' * depth} {escaping.heading(text, block.maths)}"
        case "code":
            code = escaping.without_controls(text)
            longest_run = max(map(len, re.findall("`+", code)), default=0)
            fence = "`" * max(3, longest_run + 1)
            language = re.sub(r"[^\w#+-]", "", block.language or "")
            return f"{fence}{language}\n{code}\n{fence}"
        case "formula":
            return escaping.display_formula(text)
        case "comment":  # A reader's note, which is not printed on the page.
            return "> " + escaping.paragraph(escaping.one_line(text), block.maths)
    return escaping.paragraph(_LEADER.sub(" … ", text), block.maths)


def _picture(block: Block) -> str:
    if not block.image:
        return f"<!-- {block.label} -->"
    is_embedded = _EMBEDDED_IMAGE.fullmatch(block.image)
    target = block.image if is_embedded else quote(block.image.lstrip("/"))
    return f"![{block.label}]({target})"


def _list(items: list[Block]) -> str:
    """An item is at most one level below the last, since Markdown would take it for code."""
    lines: list[str] = []
    indents: list[int] = []  # For each open item, that of the items within it.
    for item in items:
        marker, text = _marker_and_text(item)
        depth = min(max((item.level or 1) - 1, 0), len(indents))
        opens_inner_list = depth == len(indents) > 0
        if opens_inner_list and marker not in ("-", "1.", "1)"):
            lines.append("")  # Or it would go on with the outer item's text.
        del indents[depth:]
        indent = indents[-1] if indents else 0
        checkbox = _CHECKBOXES.get(item.label, "")
        lines.append(f"{' ' * indent}{marker} {checkbox}{escaping.paragraph(text, item.maths)}")
        indents.append(indent + max(_LEAST_INDENT, len(marker) + 1))
    return "\n".join(lines)


def _marker_and_text(item: Block) -> tuple[str, str]:
    text = escaping.one_line(item.text)
    if item.label in _CHECKBOXES:
        return "-", text
    printed, rest = _MARKER.findall(text)[0]
    return printed or (f"{item.number}." if item.number else "-"), rest


def _table(table: Table, maths: set[str]) -> str:
    """Markdown's own tables cannot merge cells, so one that does is written in HTML."""
    if not any(table.rows):
        return ""
    if table.merges:
        return _html_table(table, maths)
    width = max(map(len, table.rows))  # A viewer drops the cells that the first row lacks.
    rows = [
        [escaping.markdown_cell(cell, maths) for cell in row] + [""] * (width - len(row))
        for row in table.rows
    ]
    rows.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _html_table(table: Table, maths: set[str]) -> str:
    merges = {(merge.row, merge.column): merge for merge in table.merges}
    covered: set[tuple[int, int]] = set()
    lines = ["<table>"]
    for y, row in enumerate(table.rows):
        tag = "th" if y < table.header_rows else "td"
        cells = []
        for x, text in enumerate(row):
            if (y, x) in covered:
                continue
            spans = ""
            merge = merges.get((y, x))
            if merge and (places := _places_under(merge, table, covered)):
                covered.update(places)
                spans += f' rowspan="{merge.rows}"' if merge.rows > 1 else ""
                spans += f' colspan="{merge.columns}"' if merge.columns > 1 else ""
            cells.append(f"<{tag}{spans}>{escaping.html_cell(text, maths)}</{tag}>")
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return "\n".join([*lines, "</table>"])


def _places_under(
    merge: Merge, table: Table, covered: set[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Those besides its first. None, if it would hide any text or does not fit in the table."""
    bottom, right = merge.row + merge.rows, merge.column + merge.columns
    if bottom > len(table.rows) or right > len(table.rows[merge.row]):
        return []
    places = []
    for y, x in product(range(merge.row, bottom), range(merge.column, right)):
        if (y, x) == (merge.row, merge.column):
            continue
        if x >= len(table.rows[y]) or table.rows[y][x].strip() or (y, x) in covered:
            return []
        places.append((y, x))
    return places
