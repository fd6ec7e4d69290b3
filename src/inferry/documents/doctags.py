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
    f"<(/?)({_ELEMENTS}|{_GROUPS})>|<loc_(\\d{{1,4}})>|<_([\\w#+]+)_>|<\\|end_of_text\\|>|<end_of_utterance>"
)
_PICTURE_CLASS = re.compile(r"^\s*(<[a-z_]+>\s*)+")
_FIELD_MARK = re.compile(r"</?(key|value|link)_\d+>")
_HOLDS_OTHERS = ("otsl", "picture", "chart", "code", "document_index")
_LABELS = {"otsl": "table", "paragraph": "text"}


@dataclass
class _Element:
    tag: str
    block: Block
    locations: list[int] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)  # Of its content.
    location_spans: list[tuple[int, int]] = field(default_factory=list)


class _Reader:
    """It keeps every piece of text, also where tags are missing or the reply was cut."""

    def __init__(self, text: str) -> None:
        self.elements: list[_Element] = []
        self._text = text
        self._open: list[_Element] = []
        self._lists: list[int | None] = []  # For a numbered one, its items so far.
        at = 0
        for match in _TAG.finditer(text):
            self._content(at, match.start())
            at = match.end()
            closing, tag, location, language = match.groups()
            if location:
                self._current().locations.append(int(location))
                self._current().location_spans.append(match.span())
            elif language:
                self._current().block.language = None if language == "unknown" else language.lower()
            elif tag:
                self._close(tag) if closing else self._begin(tag)
        self._content(at, len(text))

    def _current(self) -> _Element:
        if not self._open:
            self._begin("text")
        return self._open[-1]

    def _content(self, start: int, end: int) -> None:
        if self._open or self._text[start:end].strip():
            self._current().spans.append((start, end))

    def _begin(self, tag: str) -> None:
        while self._open and not (
            self._open[-1].tag in _HOLDS_OTHERS and tag in ("caption", "footnote")
        ):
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
                block.number = self._lists[-1] = count + 1
        self.elements.append(_Element(tag, block))
        self._open.append(self.elements[-1])

    def _close(self, tag: str) -> None:
        if tag.endswith("_list") and self._lists:
            self._lists.pop()
        while self._open and self._open.pop().tag != tag:
            pass


def is_doctags(text: str) -> bool:
    return any(match[2] or match[3] for match in _TAG.finditer(text))


def read_blocks(text: str, confidence: Confidence) -> list[Block]:
    """Boxes are in the model's own scale."""
    blocks = []
    for element in _Reader(text).elements:
        block, places = element.block, element.locations
        content = "".join(text[start:end] for start, end in element.spans)
        if element.tag in ("otsl", "chart", "document_index"):
            block.table = tables.from_otsl(content)
        if block.table:
            content = tables.table_text(block.table)
        elif element.tag in ("picture", "chart"):
            content = _PICTURE_CLASS.sub("", content)
        elif element.tag in ("key_value_region", "form"):
            content = " ".join(_FIELD_MARK.sub(" ", content).split())
        block.text = (
            content.strip("\n") if element.tag == "code" or block.table else content.strip()
        )
        if len(places) >= 4:
            block.box = (places[0], places[1], places[2], places[3])
        # Neighbouring locations are all about as likely, so they say little about the text.
        block.confidence = confidence.of(element.spans if block.text else element.location_spans)
        if block.text or block.box:
            blocks.append(block)
    return blocks
