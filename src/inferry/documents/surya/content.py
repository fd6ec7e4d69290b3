"""The HTML within one region, as blocks.

An HTML parser would lose text here: formulas and code have a bare `<`, and whatever else looks like
a tag was printed on the page.
"""

import html
import re
from dataclasses import dataclass

from inferry.documents import maths, tables
from inferry.documents.records import Block
from inferry.documents.surya.table import Cell, lay_out

_BLOCK_TAGS = "p|div|h[1-6]|ul|ol|li|hr|pre|table|caption|comment"
_INNER_TAGS = "thead|tbody|tfoot|tr|td|th|br|img|input|math|chem|code|sup|sub"
_STYLE_TAGS = "a|b|i|u|em|strong|del|span|small|big"
_ATTRIBUTE = re.compile(r"""([a-z-]+)(?:=(?:"([^"]*)"|'([^']*)'|([^\s"'/<>]+)))?""")
# A picture's description may have "p < 0.05" in it, but no value runs on into another tag.
_VALUE = r"""(?:"(?:[^"<]|<(?![/a-z]))*+"|'(?:[^'<]|<(?![/a-z]))*+'|[^\s"'/<>]+)"""
TAG = re.compile(
    rf"<(?P<closing>/?)(?P<name>{_BLOCK_TAGS}|{_INNER_TAGS}|{_STYLE_TAGS})"
    rf"(?P<attributes>(?:\s+(?:[a-z-]+={_VALUE}|checked|disabled))*)\s*/?>"
)
# The boxes of single tags, the tokens that end a reply, and an opening that was cut short.
_STRAY_TOKEN = re.compile(
    r"<\|(?:box|\d{1,4}|im_end|endoftext)[|!]>|<div(?: data-[^<>]{0,200})?$|<\|[\w-]{0,30}$"
)
_ENTITY = re.compile(r"&#?\w{1,10};")
_SMALL_LETTERS = {
    "sup": str.maketrans("0123456789+-−=()", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾"),
    "sub": str.maketrans("0123456789+-−=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎"),
}
_MARGINS = ("page_header", "page_footer")
DEEPEST_LIST = 10


def attributes_of(spelled: str) -> dict[str, str]:
    return {name: _unescape("".join(values)) for name, *values in _ATTRIBUTE.findall(spelled)}


def read_content(content: str, label: str) -> list[Block]:
    """`label` is the region's, in our own terms."""
    blocks = _Reader(_STRAY_TOKEN.sub("", content), label).blocks
    if label != "picture":
        return blocks
    words = [block for block in blocks if block.label == "picture"]
    picture = Block(
        label="picture",
        text="\n".join(block.text for block in words),
        maths=[latex for block in words for latex in block.maths],
    )
    return [picture, *(block for block in blocks if block.label != "picture")]


def _unescape(text: str) -> str:
    """Only whole entities count, since `&not` may be a part of an address or a matrix."""
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


@dataclass
class _OpenList:
    last_number: int | None  # None where it has bullets.


class _Reader:
    """Gathers text, and ends a block or a cell at each tag that begins another."""

    def __init__(self, content: str, label: str) -> None:
        self.blocks: list[Block] = []
        self._content = content
        self._position = 0
        self._label = label
        self._block = Block(label=label)  # The one that the gathered text will go into.
        self._pieces: list[str] = []
        self._lists: list[_OpenList] = []
        self._rows: list[list[Cell]] = []  # Of the open table.
        self._cell: Cell | None = None
        self._maths: list[str] = []
        while tag := TAG.search(content, self._position):
            self._add_text(content[self._position : tag.start()])
            self._position = tag.end()
            if tag["closing"]:
                self._close(tag["name"])
            else:
                self._open(tag["name"], attributes_of(tag["attributes"]))
        self._add_text(content[self._position :])
        self._end_table()
        self._end_block()

    def _add_text(self, spelled: str) -> None:
        text = _unescape(spelled)
        self._pieces.append(text if self._label == "code" else re.sub(r"[ \t\r\n]+", " ", text))

    def _text_until_end_of(self, name: str) -> str:
        """Takes an element's content as it is, or all the rest if its end tag is missing."""
        end_tag = f"</{name}>"
        end = self._content.find(end_tag, self._position)
        start, end = self._position, len(self._content) if end < 0 else end
        self._position = min(end + len(end_tag), len(self._content))
        return self._content[start:end]

    def _open(self, name: str, attributes: dict[str, str]) -> None:
        match name:
            case "br":
                self._pieces.append("\n")
            case "math":
                latex = _unescape(self._text_until_end_of(name))
                self._add_formula(latex, is_displayed=attributes.get("display") == "block")
            case "sup" | "sub":
                self._add_small_letters(name)
            case "input":
                self._add_field(attributes)
            case "pre":
                self._add_code(self._text_until_end_of(name))
            case "tr" | "td" | "th":
                self._begin_place_in_table(name, attributes)
            case "p" if "img-desc" in attributes.get("class", ""):
                self._text_until_end_of(name)  # The model's own words about a picture.
            case _ if re.fullmatch(_BLOCK_TAGS, name):
                self._begin_block(name, attributes)

    def _close(self, name: str) -> None:
        if name == "table":
            self._end_table()
        elif name in ("td", "th", "tr"):
            self._end_cell()
        elif re.fullmatch(_BLOCK_TAGS, name) and not self._cell:
            self._end_block()
            if name in ("ul", "ol") and self._lists:
                self._lists.pop()

    def _begin_block(self, name: str, attributes: dict[str, str]) -> None:
        if self._cell:
            self._pieces.append("\n")
            return
        if name in ("p", "div") and not "".join(self._pieces).strip():
            return  # It holds the text of the item or the checkbox that has just begun.
        self._end_block()
        if name in ("ul", "ol"):
            start = attributes.get("start", "")
            first = int(start) if start.isdecimal() and len(start) < 10 else 1
            self._lists.append(_OpenList(first - 1 if name == "ol" else None))
        elif self._label in (*_MARGINS, "picture"):
            return
        elif name == "li":
            self._begin_item()
        elif name == "caption":
            self._block.label = "caption"
        elif name == "h1":
            self._block.label = "title"
        elif re.fullmatch(r"h\d", name):
            self._block = Block(label="section_header", level=int(name[1]) - 1)

    def _begin_item(self) -> None:
        self._block = Block(label="list_item", level=min(max(1, len(self._lists)), DEEPEST_LIST))
        if self._lists and (last := self._lists[-1].last_number) is not None:
            self._lists[-1].last_number = self._block.number = last + 1

    def _add_formula(self, latex: str, *, is_displayed: bool) -> None:
        stands_alone = (is_displayed or self._label == "formula") and not self._cell
        if not latex.strip():
            return
        if stands_alone:
            self._end_block()
            self.blocks.append(Block(label="formula", text=latex.strip()))
        else:
            self._maths.append(maths.formula(latex))
            self._pieces.append(f"${self._maths[-1]}$")

    def _add_small_letters(self, name: str) -> None:
        """Without its place, the 2 of a square would be one more digit."""
        text = _unescape(TAG.sub("", self._text_until_end_of(name)))
        if re.fullmatch(r"[0-9+\-−=()]+", text):
            self._pieces.append(text.translate(_SMALL_LETTERS[name]))
        elif re.fullmatch(r"[\w,+\-−=()]{1,12}", text) and text not in ("st", "nd", "rd", "th"):
            self._add_formula(f"{'^' if name == 'sup' else '_'}{{{text}}}", is_displayed=False)
        else:
            self._pieces.append(text)

    def _add_field(self, attributes: dict[str, str]) -> None:
        if attributes.get("type") not in ("checkbox", "radio"):
            self._pieces.append(attributes.get("value", ""))
            return
        is_ticked = "checked" in attributes
        begins_block = not self._cell and not any(map(str.strip, self._pieces))
        if begins_block and self._block.label in ("text", "list_item"):
            self._block.label = "checkbox_selected" if is_ticked else "checkbox_unselected"
        else:
            self._pieces.append("☑ " if is_ticked else "☐ ")

    def _add_code(self, spelled: str) -> None:
        lines = re.sub(r"<br\s*/?>", "\n", re.sub(r"</?code\b[^<>]*>", "", spelled))
        code = _unescape(lines).strip("\n")
        if self._cell:
            self._pieces.append(code)
        elif code:
            self._end_block()
            self.blocks.append(Block(label="code", text=code))

    def _begin_place_in_table(self, name: str, attributes: dict[str, str]) -> None:
        self._end_cell()
        if not self._rows:
            self._end_block()
        if name == "tr" or not self._rows:
            self._rows.append([])
        if name != "tr":
            self._cell = Cell(attributes, is_header=name == "th")
            self._rows[-1].append(self._cell)

    def _end_cell(self) -> None:
        if self._cell:
            self._cell.text = self._take_text()
            self._cell = None

    def _end_table(self) -> None:
        self._end_cell()
        if table := lay_out(self._rows):
            text = tables.table_text(table)
            self.blocks.append(Block(label="table", text=text, table=table, maths=self._maths))
            self._maths = []
        self._rows = []

    def _end_block(self) -> None:
        block = self._block
        block.text = self._take_text()
        if block.text or block.label.startswith("checkbox"):
            block.maths = list(self._maths)
            if block.label == "formula" and self.blocks:  # Such as the formula's number.
                block.label = "text"
            self.blocks.append(block)
        if not self._rows:  # Or they are the table's, too.
            self._maths = []
        self._block = Block(label=self._label)

    def _take_text(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        if self._label == "code":
            return text.strip("\n") if text.strip() else ""
        lines = (" ".join(line.split()) for line in text.split("\n"))
        return "\n".join(filter(None, lines))
