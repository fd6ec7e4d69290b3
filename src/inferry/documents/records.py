"""A page that has been read, and its blocks. These records are stored as JSON."""

from typing import Literal

import msgspec

Box = tuple[float, float, float, float]  # Left, top, right, bottom, in the page's unit.
# A page is doubtful when its reply looped, was cut, failed, had no text although the page has ink,
# was not in the profile's format, or was unsure; when it has ink or layer text that no block
# accounts for; or when the reply disagrees with the PDF's text layer.
Flag = Literal[
    "loop", "cut", "error", "empty", "unparsed", "low_confidence", "uncovered", "mismatch"
]
# Where a block's text came from: the model, the PDF's text layer, or the model with its characters
# checked against that layer.
Origin = Literal["model", "layer", "checked"]
PICTURE_LABELS = ("picture", "chart")


class Merge(msgspec.Struct, frozen=True):
    """A cell that covers more than one place."""

    row: int
    column: int
    rows: int
    columns: int


class Table(msgspec.Struct, frozen=True):
    """A table's cells as text, row by row."""

    rows: list[list[str]]  # All of one length. A merged cell's text stands at its top left.
    header_rows: int = 0
    merges: list[Merge] = []


class Block(msgspec.Struct, kw_only=True):
    """One part of a page, such as a paragraph, a heading, a table or a picture."""

    label: str
    box: Box | None = None
    text: str = ""  # A table's has tabs between cells, and line breaks between rows.
    confidence: float | None = None  # The mean probability of its tokens.
    table: Table | None = None
    level: int | None = None  # Of a heading, or of a list item's nesting, from 1.
    number: int | None = None  # Of an item in a numbered list.
    language: str | None = None  # Of code.
    origin: Origin = "model"
    # The LaTeX of each inline formula, which stands between dollar signs in the text and in the
    # table's cells. Every other dollar sign was printed on the page.
    maths: list[str] = []
    image: str | None = None  # Of a picture that was kept: its file's relative path, or a data URI.


class Page(msgspec.Struct, kw_only=True):
    """One page: its size, its blocks, and any reasons to doubt them."""

    number: int  # From 1.
    width: float = 0
    height: float = 0
    unit: Literal["pixel", "point"] = "pixel"
    blocks: list[Block] = []  # In reading order.
    flags: list[Flag] = []
    error: str | None = None
    confidence: float | None = None
    tokens: int = 0
    tries: int = 0  # Requests to the model. With none, the page is the same whatever the model.
    rotation: float = 0.0  # Degrees clockwise that made it upright, as its size and boxes are.
