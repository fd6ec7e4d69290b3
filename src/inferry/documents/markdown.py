"""Blocks as Markdown. What was read stays text: it cannot become markup, a link or HTML."""

import re

from inferry.documents.records import Block, Page, Table

# A character that would be markup anywhere in a line.
_INLINE = re.compile(
    r"[`*~]"  # Code, emphasis and strikethrough.
    r"|\\(?=[^\w\s]|_|$)"  # A backslash that would escape something.
    r"|<(?=[A-Za-z/!?])"  # An HTML tag.
    r"|&(?=#?\w+;)"  # An HTML entity.
    r"|\](?=[(\[:])"  # A link.
    r"|(?<!\w)_|_(?!\w)",  # Emphasis, which an underscore within a word is not.
    re.M,
)
# At the start of a line, what comes before a character that would open a block.
_OPENS_A_BLOCK = re.compile(
    r"^("
    r"\d{1,9}(?=[.)](?:\s|$))"  # An item of a numbered list.
    r"|(?=#{1,6}(?:\s|$)|>|[-+](?:\s|$)|[-=]+\s*$|\|)"  # A heading, quote, bullet, rule or table.
    r")",
    re.M,
)
# A list item's printed number, if it has one, and its text without that number or a bullet.
_MARKER = re.compile(r"(?:[-–•·●▪◦*]\s+|(\d{1,9}[.)])\s+)?(.*)")
_CHECKBOXES = {"checkbox_selected": "- [x] ", "checkbox_unselected": "- [ ] "}


def render(pages: list[Page], *, keep_headers: bool = False) -> str:
    parts = []
    for page in pages:
        if page.flags:
            parts.append(f"<!-- page {page.number} is flagged: {', '.join(page.flags)} -->")
        previous = None
        for block in page.blocks:
            if block.label in ("page_header", "page_footer") and not keep_headers:
                continue
            if not (text := _block(block)):
                continue
            if block.label == previous == "list_item":
                parts[-1] += "\n" + text
            else:
                parts.append(text)
            previous = block.label
    return "\n\n".join(parts) + "\n" if parts else ""


def _escape_inline(text: str) -> str:
    return _INLINE.sub(r"\\\g<0>", text)


def _escape_lines(text: str) -> str:
    stripped = "\n".join(line.strip() for line in text.splitlines())
    return _OPENS_A_BLOCK.sub(r"\1\\", _escape_inline(stripped))


def _escape_cell(text: str) -> str:
    return _escape_inline(" ".join(text.split())).replace("|", r"\|")


def _block(block: Block) -> str:
    text = block.text
    one_line = " ".join(text.split())
    if block.table:
        return _table(block.table)
    if not text:
        return f"<!-- {block.label} -->" if block.label in ("picture", "chart") else ""
    match block.label:
        case "title" | "section_header":
            depth = 1 if block.label == "title" else min(6, 1 + (block.level or 1))
            return f"{'#' * depth} {_escape_inline(one_line)}"
        case "list_item":
            printed, rest = _MARKER.findall(one_line)[0]
            marker = printed or (f"{block.number}." if block.number else "-")
            indent = "    " * ((block.level or 1) - 1)
            return f"{indent}{marker} {_escape_lines(rest)}"
        case "code":
            longest_run = max(map(len, re.findall("`+", text)), default=0)
            fence = "`" * max(3, longest_run + 1)
            return f"{fence}{block.language or ''}\n{text}\n{fence}"
        case "formula":
            # LaTeX ignores a space, which breaks up an HTML tag, a link or a closing `$$`.
            return "$$" + re.sub(r"<(?=\S)|\](?=\()|\$(?=\$)", r"\g<0> ", one_line) + "$$"
    return _CHECKBOXES.get(block.label, "") + _escape_lines(text)


def _table(table: Table) -> str:
    rows = [[_escape_cell(cell) for cell in row] for row in table.rows]
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
