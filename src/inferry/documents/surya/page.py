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
from inferry.documents.surya.labels import read_box, read_label

_OPENING = re.compile(
    r"<\|(?P<label>[A-Z][A-Za-z-]{1,30})\|>(?P<box>(?:<\|\d{1,4}\|>){0,4})"
    r"|<div\b(?P<attributes>[^<>]{0,200}\bdata-label\b[^<>]{0,200})>"
)


class _Region(NamedTuple):
    label: str
    box: Box | None
    start: int  # Of its content, in the reply.
    end: int


def has_markup(text: str) -> bool:
    """A reply about a part of a page may be HTML alone."""
    return bool(_OPENING.search(text) or TAG.search(text))


def read_page(text: str, start: int, end: int, confidence: Confidence) -> list[Block]:
    """The blocks in this part of a reply. Those of one region, such as a list, share its box."""
    blocks = []
    for region in _regions(text, start, end):
        probability = confidence.of([(region.start, region.end)])
        for block in read_content(text[region.start : region.end], region.label):
            block.box = region.box
            block.confidence = probability
            blocks.append(block)
    return blocks


def _regions(text: str, start: int, end: int) -> Iterator[_Region]:
    """Each runs to the next one's opening, so no text is lost where end tags are missing."""
    label, box = "text", None
    for opening in _OPENING.finditer(text, start, end):
        yield _Region(label, box, start, opening.start())
        attributes = attributes_of(opening["attributes"] or "")
        label = read_label(opening["label"] or attributes.get("data-label", ""))
        box = read_box(opening["box"] or attributes.get("data-bbox", ""))
        start = opening.end()
    yield _Region(label, box, start, end)
