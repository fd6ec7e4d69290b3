"""Single lines of Markdown, and tables, as styled text.

Models lay their text out in lines, so each stays a line here. Nothing that a model wrote is
hidden: HTML is shown as it is, and a link is followed by its address.
"""

import re
from typing import Literal, NamedTuple

from markdown_it import MarkdownIt
from rich import box
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from inferry.cli.terminal import harmless

# Only the terminal's own colours are used, since they suit both light and dark backgrounds.
INLINE_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}
CODE_STYLE = "cyan"
CODE_THEME = Syntax.get_theme("ansi_dark")
LONGEST_CODE_CONTEXT = 3000  # Characters of an unfinished string or comment.

HEADING = re.compile(r" {0,3}#{1,6} +")
RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
QUOTE = re.compile(r" {0,3}(?:> ?)+")
ITEM = re.compile(r"( *)(?:([-*+])|(\d{1,9}[.)])) +")
CELL_BORDER = re.compile(r"(?<!\\)\|")
ALIGNMENT = re.compile(r":?-+:?")
NARROWEST_COLUMN = 8

_parser = MarkdownIt("commonmark", {"html": False}).enable("strikethrough").disable("image")


class Line(NamedTuple):
    """A styled line, and what stands before its first row and before its others."""

    text: Text
    first_margin: Text
    margin: Text
    is_code: bool = False


def inline(source: str, style: str = "") -> Text:
    """Emphasis, code spans and links."""
    text = Text(style=style)
    styles: list[str] = []
    address = ""
    link_start = 0
    for token in _parser.parseInline(source)[0].children or []:
        kind, _, side = token.type.partition("_")
        if side == "open":
            styles.append(INLINE_STYLES[kind])
            if kind == "link":
                address = str(token.attrs["href"])
                link_start = len(text)
        elif side == "close":
            styles.pop()
            if kind == "link" and text.plain[link_start:] != address.removeprefix("mailto:"):
                text.append(f" ({harmless(address)})", "dim")
        else:
            own = [CODE_STYLE] if kind == "code" else []
            # The parser has decoded entities and percent signs, which may hide control characters.
            text.append(harmless(token.content), " ".join(styles + own))
    return text


def prose_line(source: str, width: int) -> Line:
    """A heading, a rule, or text within any quotation and list item."""
    source = source.expandtabs(4)
    if RULE.fullmatch(source):
        return Line(Text("─" * width, "dim"), Text(), Text())
    margin = Text()
    if quote := QUOTE.match(source):
        margin.append("▌ " * quote[0].count(">"), "dim")
        source = source[quote.end() :]
    if heading := HEADING.match(source):
        return Line(inline(source[heading.end() :], "bold magenta"), margin, margin)
    if item := ITEM.match(source):
        opening = f"{item[1]}{item[3] or '•'} "
        source = source[item.end() :]
    else:
        rest = source.lstrip(" ")
        opening = " " * (len(source) - len(rest))
        source = rest
    return Line(inline(source), margin + opening, margin + " " * len(opening))


class CodeHighlighter:
    """Colours a block of code line by line.

    A line is lexed together with the earlier lines of any string or comment that it continues.
    """

    def __init__(self, language: str) -> None:
        self._lexer = Syntax("", language or "text", tab_size=0).lexer
        self._context = ""

    def line(self, source: str, *, is_final: bool) -> Line:
        text = Text(source)
        if self._lexer is None:
            return Line(text, Text(), Text(), is_code=True)
        code = f"{self._context}{source}\n"
        start = -len(self._context)
        kind = None
        for kind, value in self._lexer.get_tokens(code):
            end = start + len(value)
            if end > 0:
                text.stylize(CODE_THEME.get_style_for_token(kind), max(start, 0), end)
            start = end
        if is_final:
            is_open = str(kind).startswith(("Token.Literal.String", "Token.Comment.Multiline"))
            self._context = code if is_open and len(code) < LONGEST_CODE_CONTEXT else ""
        return Line(text, Text(), Text(), is_code=True)


def table(lines: list[str], width: int) -> Table | None:
    """None if the lines are no table, or have too many columns to be read as one."""
    rows = list(map(_cells, lines))
    if len(rows) < 2 or not all(map(ALIGNMENT.fullmatch, rows[1])):
        return None
    header, alignments, *body = rows
    count = max(map(len, rows))
    if count * NARROWEST_COLUMN > width:
        return None
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for index in range(count):
        title = header[index] if index < len(header) else ""
        alignment = alignments[index] if index < len(alignments) else ""
        result.add_column(inline(title), justify=_justification(alignment), overflow="fold")
    for row in body:
        result.add_row(*map(inline, row))
    return result


def _cells(line: str) -> list[str]:
    cells = CELL_BORDER.split(line.strip().removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return [cell.strip().replace("\\|", "|") for cell in cells]


def _justification(alignment: str) -> Literal["left", "center", "right"]:
    if not alignment.endswith(":"):
        return "left"
    return "center" if alignment.startswith(":") else "right"
