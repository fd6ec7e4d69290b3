"""A page is a row of regions, each with a label, a box from 0 to 1000, and HTML for its content.

Surya 2 opens a region with `<div data-bbox="1 2 3 4" data-label="Text">`. Surya 2.5 opens it with
five tokens, `<|Text|><|1|><|2|><|3|><|4|>`, and leaves out the end tags that HTML can do without.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from inferry.documents.confidence import Confidence
from inferry.documents.records import Block, Box
from inferry.documents.surya.content import TAG, attributes_of, read_content

_OPENING = re.compile(
    r"<\|(?P<label>[A-Z][A-Za-z-]{1,30})\|>(?P<box>(?:<\|\d{1,4}\|>){0,4})"
    r"|<div\b(?P<attributes>[^<>]{0,200}\bdata-label\b[^<>]{0,200})>"
)
# Any other label is text, whose tags say whether it is a list or a table.
_LABELS = {
    "Caption": "caption",
    "Footnote": "footnote",
    "Equation-Block": "formula",
    "Page-Header": "page_header",
    "Page-Footer": "page_footer",
    "Section-Header": "section_header",
    "Code-Block": "code",
    "Image": "picture",
    "Picture": "picture",
    "Figure": "picture",
    "Diagram": "picture",
}


class _Region(NamedTuple):
    label: str
    box: Box | None
    start: int  # Of its content, in the reply.
    end: int


def recognizes(text: str) -> bool:
    """A reply about a part of a page may be HTML alone."""
    return bool(_OPENING.search(text) or TAG.search(text))


def read_blocks(text: str, confidence: Confidence) -> list[Block]:
    """The blocks of a reply. Those of one region, such as a list's items, share its box."""
    blocks = []
    for region in _regions(text):
        probability = confidence.of([(region.start, region.end)])
        for block in read_content(text[region.start : region.end], region.label):
            block.box = region.box
            block.confidence = probability
            blocks.append(block)
    return blocks


def _regions(text: str) -> Iterator[_Region]:
    """Each runs to the next one's opening, so no text is lost where end tags are missing."""
    fence = re.match(r"\s*```\w*\n", text)
    start = fence.end() if fence else 0
    end = len(text.rstrip().removesuffix("```")) if fence else len(text)
    label, box = "text", None
    for opening in _OPENING.finditer(text, start, end):
        yield _Region(label, box, start, opening.start())
        attributes = attributes_of(opening["attributes"] or "")
        label = _LABELS.get(opening["label"] or attributes.get("data-label", ""), "text")
        box = _box(opening["box"] or attributes.get("data-bbox", ""))
        start = opening.end()
    yield _Region(label, box, start, end)


def _box(spelled: str) -> Box | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", spelled)
    if len(numbers) != 4:
        return None
    left, top, right, bottom = map(float, numbers)
    return left, top, right, bottom
