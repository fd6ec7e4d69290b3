"""What the renderer's process says about a page's text layer."""

from typing import Literal

import msgspec

from inferry.documents.records import Block, Box

UNKNOWN = "\ufffd"  # Stands for a glyph whose character the PDF does not tell.

# Why a block needs the model: its cells are a guess, it has stacked maths or unknown glyphs, or it
# is ink that is not text of the layer.
Need = Literal["table", "formula", "text", "picture"]
# "trusted": the layer is what the page shows. "scan": the page is mostly a picture, with little or
# no text of its own. "invisible": all of its text is hidden, as another program's OCR is.
# "garbled": the characters are not those of the glyphs, or cannot be put in order.
Verdict = Literal["trusted", "scan", "invisible", "garbled"]


class Part(msgspec.Struct):
    """A block as the layer gives it, and what the model might add to it."""

    block: Block
    need: Need | None = None
    labels: list[Box] = []  # Of a picture: where the layer's words are in it.
    is_overlay: bool = (
        False  # It lies over or under other blocks, as a comment or a watermark does.
    )


class PageLayer(msgspec.Struct, frozen=True, tag=True):
    """A page as its text layer gives it, turned so that most of its text is upright."""

    verdict: Verdict
    parts: list[Part]  # In reading order.
    width: float
    height: float
    rotation: int  # Degrees clockwise.


NO_LAYER = PageLayer("scan", [], 0, 0, 0)  # That of an image.
