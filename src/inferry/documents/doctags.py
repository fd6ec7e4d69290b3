"""DocTags, the markup of granite-docling: an element is a tag, four locations and its content."""

import re
from dataclasses import dataclass, field

from inferry.documents import tables
from inferry.documents.confidence import Confidence
from inferry.documents.records import Block

_ELEMENTS = (
    "title|section_header_level_\\d|text|paragraph|list_item|caption|footnote|formula|code|picture|"
    "chart|otsl|page_header|page_footer|checkbox_selected|checkbox_unselected|document_index|"
    "references?|smiles|handwritten_text|key_value_region|form|inline"
)
_CELLS = "|".join(tables.OTSL_CELLS)
_GROUPS = "doctag|ordered_list|unordered_list|group|page_break"
# Any other text between angle brackets was on the page.
_TAG = re.compile(
    rf"<(?P<closing>/?)(?P<tag>{_ELEMENTS}|{_GROUPS})>"
    rf"|<(?P<cell>{_CELLS}|nl)>"
    r"|<loc_(?P<location>\d{1,9})>"
    r"|<_(?P<language>[\w#+-]{1,40})_>"
    r"|(?P<field></?(?:key|value|link)_\d+>)"
    # The chat template's tokens, and a tag that the end of the reply has cut.
    r"|<\|\w{1,40}\|>|<end_of_utterance>|<fake_token_around_image>|<global-img>"
    r"|<row_\d+_col_\d+>|<rec_\d+>|<(?:loc_\d*|/\w*)\Z"
)
_PICTURE_CLASS = re.compile(rf"^\s*(<(?!(?:{_CELLS})>)[a-z_]+>\s*)+")
# The model puts a space between a letter and its exponent, as it does around italics.
_SPACE_BEFORE_SCRIPT = re.compile(r"(?<=\b[A-Za-z]) (?=\$[_^]\{)")
_HOLDS_OTHERS = ("otsl", "picture", "chart", "code", "document_index")
_HELD = ("caption", "footnote")
_LABELS = {"otsl": "table", "paragraph": "text", "inline": "text"}


@dataclass
class _Element:
    """An element of the reply, and the block that it is becoming."""

    tag: str
    block: Block
    locations: list[int] = field(default_factory=list)
    content: list[str] = field(default_factory=list)  # With a table's cell tags, and no others.
    spans: list[tuple[int, int]] = field(default_factory=list)  # Of its text in the reply.
    last_cell: str | None = None  # The latest of a table's tags, if it has had any.
    location_spans: list[tuple[int, int]] = field(default_factory=list)

    def takes_in(self, tag: str) -> bool:
        """Whether an element that begins here is only a part of this one's line or table cell."""
        if self.tag == "inline":
            return tag not in ("inline", "doctag", "otsl", "picture", "page_break")
        return self.last_cell not in (None, "nl") and tag not in (self.tag, "doctag", *_HELD)


class _Reader:
    """Splits a reply into elements. It loses no text, even where tags are missing or cut off."""

    def __init__(self, text: str) -> None:
        self.elements: list[_Element] = []
        self._text = text
        self._open: list[_Element] = []
        self._lists: list[int | None] = []  # For a numbered one, its items so far.
        position = 0
        for match in _TAG.finditer(text):
            self._content(position, match.start())
            self._markup(match)
            position = match.end()
        self._content(position, len(text))

    def _markup(self, match: re.Match[str]) -> None:
        if match["location"]:
            self._current().locations.append(int(match["location"]))
            self._current().location_spans.append(match.span())
        elif language := match["language"]:
            self._current().block.language = None if language == "unknown" else language.lower()
        elif match["cell"]:
            self._current().content.append(match[0])
            self._current().last_cell = match["cell"]
        elif match["field"]:
            self._current().content.append(" ")
        elif match["tag"] and self._open and self._open[-1].takes_in(match["tag"]):
            edge = ("\\) " if match["closing"] else " \\(") if match["tag"] == "formula" else " "
            self._open[-1].content.append(edge)
        elif match["closing"]:
            self._close(match["tag"])
        elif match["tag"]:
            self._begin(match["tag"])

    def _current(self) -> _Element:
        """The innermost open element. Whatever stands outside all of them begins a text."""
        if not self._open:
            self._begin("text")
        return self._open[-1]

    def _content(self, start: int, end: int) -> None:
        if self._open or self._text[start:end].strip():
            self._current().content.append(self._text[start:end])
            self._current().spans.append((start, end))

    def _begin(self, tag: str) -> None:
        while self._open and not _may_hold(self._open[-1].tag, tag):
            self._open.pop()
        if tag.endswith("_list"):
            self._lists.append(0 if tag == "ordered_list" else None)
        if tag in _GROUPS.split("|"):
            return
        name, _, level = tag.partition("_level_")
        block = Block(label=_LABELS.get(name, name), level=int(level) if level else None)
        if tag == "list_item":
            block.level = max(1, len(self._lists))
            if self._lists and (count := self._lists[-1]) is not None:
                block.number = count + 1
                self._lists[-1] = block.number
        self.elements.append(_Element(tag, block))
        self._open.append(self.elements[-1])

    def _close(self, tag: str) -> None:
        if tag.endswith("_list") and self._lists:
            self._lists.pop()
        while self._open:
            closed = self._open.pop()
            if closed.tag == tag:
                break


def _may_hold(outer: str, inner: str) -> bool:
    return outer in _HOLDS_OTHERS and inner in _HELD


def recognizes(text: str) -> bool:
    return any(each["tag"] or each["location"] or each["cell"] for each in _TAG.finditer(text))


def read_blocks(text: str, confidence: Confidence) -> list[Block]:
    """The blocks of a reply, with their boxes in the model's own scale."""
    blocks = []
    for element in _Reader(text).elements:
        block = element.block
        _fill_in(element)
        if len(element.locations) >= 4:
            left, top, right, bottom = element.locations[:4]
            block.box = (left, top, right, bottom)
        # Neighbouring locations are all about as likely, so they say little about the text.
        block.confidence = confidence.of(element.spans if block.text else element.location_spans)
        if block.text or block.box:
            blocks.append(block)
    return blocks


def _fill_in(element: _Element) -> None:
    """Gives the block its text, and its table if it has cells, whatever its tag."""
    block, tag, content = element.block, element.tag, "".join(element.content)
    if tag in ("picture", "chart"):
        content = _PICTURE_CLASS.sub("", content)
    if tag not in ("code", "formula"):
        content = _SPACE_BEFORE_SCRIPT.sub("", content)
    if re.search(f"<({_CELLS})>", content):
        block.table = tables.from_otsl(content)
    content = content.replace("<nl>", "\n")
    if block.table:
        block.label = block.label if tag in ("chart", "document_index") else "table"
        block.text = tables.table_text(block.table).strip("\n")
    elif tag == "code":
        block.text = content.strip("\n")
    elif tag in ("key_value_region", "form", "inline"):
        block.text = " ".join(content.split())
    else:
        block.text = content.strip()
