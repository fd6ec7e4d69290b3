"""Blocks as Markdown. What was read stays text: it cannot become markup, a link or HTML."""

import re

from inferry.documents.records import Block, Page, Table

_INLINE = re.compile(
    r"[`*~]|\\(?=[^\w\s]|_|$)|<(?=[A-Za-z/!?])|&(?=#?\w+;)|\](?=[(\[:])|(?<!\w)_|_(?!\w)", re.M
)
_OPENS_A_BLOCK = re.compile(
    r"^(\d{1,9}(?=[.)](?:\s|$))|(?=#{1,6}(?:\s|$)|>|[-+](?:\s|$)|[-=]+\s*$|\|))", re.M
)
_MARKER = re.compile(r"(?:[-–•·●▪◦*]\s+|(\d{1,9}[.)])\s+)?(.*)")
_CHECKBOXES = {"checkbox_selected": "- [x] ", "checkbox_unselected": "- [ ] "}


def render(pages: list[Page]) -> str:
    parts = []
    for page in pages:
        if page.flags:
            parts.append(f"<!-- page {page.number} is flagged: {', '.join(page.flags)} -->")
        previous = None
        for block in page.blocks:
            if not (text := _block(block)):
                continue
            if block.label == previous == "list_item":
                parts[-1] += "\n" + text
            else:
                parts.append(text)
            previous = block.label
    return "\n\n".join(parts) + "\n" if parts else ""


def _inline(text: str) -> str:
    return _INLINE.sub(r"\\\g<0>", text)


def _lines(text: str) -> str:
    return _OPENS_A_BLOCK.sub(r"\1\\", _inline("\n".join(map(str.strip, text.splitlines()))))


def _block(block: Block) -> str:
    text, one_line = block.text, " ".join(block.text.split())
    if block.table:
        return _table(block.table)
    if not text:
        return f"<!-- {block.label} -->" if block.label in ("picture", "chart") else ""
    match block.label:
        case "title" | "section_header":
            depth = 1 if block.label == "title" else min(6, 1 + (block.level or 1))
            return f"{'#' * depth} {_inline(one_line)}"
        case "list_item":
            printed, rest = _MARKER.findall(one_line)[0]
            marker = printed or (f"{block.number}." if block.number else "-")
            return f"{'    ' * ((block.level or 1) - 1)}{marker} {_lines(rest)}"
        case "code":
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
            return f"{fence}{block.language or ''}\n{text}\n{fence}"
        case "formula":
            return "$$" + re.sub(r"<(?=\S)|\](?=\()|\$(?=\$)", r"\g<0> ", one_line) + "$$"
    return _CHECKBOXES.get(block.label, "") + _lines(text)


def _table(table: Table) -> str:
    rows = [
        [_inline(" ".join(cell.split())).replace("|", r"\|") for cell in row] for row in table.rows
    ]
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
