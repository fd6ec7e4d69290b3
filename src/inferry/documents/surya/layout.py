"""The replies that are JSON lists of boxes: a page's layout, and a table's rows and columns.

An entry is `{"label": "Text", "bbox": "1 2 3 4", "count": 50}`. The count is the model's estimate
of the region's tokens. A table's entries have none, and their labels are `Row` and `Col`.
"""

import re

import msgspec

from inferry.documents.confidence import Confidence
from inferry.documents.records import Block
from inferry.documents.surya.labels import read_box, read_label

_ENTRY = r"\{[^{}]*\}"
# A reply that reached its limit ends anywhere, even within an entry.
_LIST = re.compile(rf"\s*\[(?:\s*{_ENTRY}\s*,?)*+\s*(?:\]\s*|\{{[^{{}}]*)?")
# On a page, a region's tags tell what these hold. Here it has none.
_LABELS = {"Table": "table", "List-Group": "list_item", "Row": "row", "Col": "column"}
_NO_REGION = "Blank-Page"


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    """One with any other field is not Surya's, and may have text that must not be lost."""

    label: str
    bbox: str | list[float]
    count: int | None = None


def is_layout(text: str, start: int, end: int) -> bool:
    """Whether this part of a reply is such a list, and nothing else."""
    if not _LIST.fullmatch(text, start, end):
        return False
    try:
        _entries(text)
    except msgspec.DecodeError:
        return False
    return True


def read_layout(text: str, confidence: Confidence) -> list[Block]:
    """A block with no text for each whole entry."""
    return [
        Block(
            label=_LABELS.get(entry.label) or read_label(entry.label),
            box=read_box(str(entry.bbox)),
            confidence=confidence.of([span]),
        )
        for entry, span in _entries(text)
        if entry.label != _NO_REGION
    ]


def _entries(text: str) -> list[tuple[_Entry, tuple[int, int]]]:
    return [
        (msgspec.json.decode(found[0].encode(errors="replace"), type=_Entry), found.span())
        for found in re.finditer(_ENTRY, text)
    ]
