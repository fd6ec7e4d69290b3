"""What Surya says of a region, in our own terms: its label and its box."""

import re

from inferry.documents.records import Box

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


def read_label(spelled: str) -> str:
    return _LABELS.get(spelled, "text")


def read_box(spelled: str) -> Box | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", spelled)
    if len(numbers) != 4:
        return None
    left, top, right, bottom = map(float, numbers)
    return left, top, right, bottom
