"""DocTags, the markup of granite-docling: an element is a tag, four locations and its content."""

import re
from dataclasses import dataclass, field

from inferry.documents import tables
from inferry.documents.confidence import Confidence
from inferry.documents.records import Block

_ELEMENTS = (
    "title|section_header_level_\\d|text|paragraph|list_item|caption|footnote|formula|code|picture|"
    "chart|otsl|page_header|page_footer|checkbox_selected|checkbox_unselected|document_index|"
    "references?|smiles|handwritten_text|key_value_region|form"
)
_GROUPS = "doctag|ordered_list|unordered_list|inline|group|page_break"
# Any other text between angle brackets was on the page.
_TAG = re.compile(
    rf"<(?P<closing>/?)(?P<tag>{_ELEMENTS}|{_GROUPS})>"
    r"|<loc_(?P<location>\d{1,4})>"
    r"|<_(?P<language>[\w#+]+)_>"
    r"|<\|end_of_text\|>|<end_of_utterance>"
)
_PICTURE_CLASS = re.compile(r"^\s*(<[a-z_]+>\s*)+")
_FIELD_MARK = re.compile(r"</?(key|value|link)_\d+>")
_HOLDS_OTHERS = ("otsl", "picture", "chart", "code", "document_index")
_LABELS = {"otsl": "table", "paragraph": "text"}


@dataclass
class _Element:
    """An element of the reply, and the block that it is becoming."""

    tag: str
    block: Block
    locations: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)  # Of its content.
    location_spans: list[tuple[int, int]] = field(default_factory=list)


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
    return outer in _HOLDS_OTHERS and inner in ("caption", "footnote")


def is_doctags(text: str) -> bool:
    return any(match["tag"] or match["location"] for match in _TAG.finditer(text))


def read_blocks(text: str, confidence: Confidence) -> list[Block]:
    """The blocks of a reply, with their boxes in the model's own scale."""
    blocks = []
    for element in _Reader(text).elements:
        block = element.block
        _fill_in(block, element.tag, "".join(text[start:end] for start, end in element.spans))
        if len(element.locations) >= 4:
            left, top, right, bottom = element.locations[:4]
            block.box = (left, top, right, bottom)
        # Neighbouring locations are all about as likely, so they say little about the text.
        block.confidence = confidence.of(element.spans if block.text else element.location_spans)
        if block.text or block.box:
            blocks.append(block)
    return blocks


def _fill_in(block: Block, tag: str, content: str) -> None:
    """Gives the block its text, and its table if it has one."""
    if tag in ("otsl", "chart", "document_index"):
        block.table = tables.from_otsl(content)
    if block.table:
        block.text = tables.table_text(block.table).strip("\n")
    elif tag == "code":
        block.text = content.strip("\n")
    elif tag in ("picture", "chart"):
        block.text = _PICTURE_CLASS.sub("", content).strip()
    elif tag in ("key_value_region", "form"):
        block.text = " ".join(_FIELD_MARK.sub(" ", content).split())
    else:
        block.text = content.strip()
