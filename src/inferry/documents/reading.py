"""From a page's picture to its blocks, by the profile's parser."""

import asyncio
import bisect
import json
import re
from itertools import accumulate, groupby
from typing import Any

from PIL import Image

from inferry.batch.records import Item, Result
from inferry.batch.runner import Order, Runner
from inferry.core import errors
from inferry.core.spans import span
from inferry.documents import doctags, tables
from inferry.documents.confidence import Confidence
from inferry.documents.records import Block, Box, Flag, Page, Table
from inferry.system.concurrency import for_each

# Ink is this many grey levels from the paper's: on a clean page, and on the noisiest.
INK_CONTRAST = (8, 32)
LEAST_INK = 8  # Pixels. A full stop has about as many.
LABELS = [
    "title",
    "section_header",
    "text",
    "list_item",
    "table",
    "picture",
    "caption",
    "formula",
    "code",
    "footnote",
    "page_header",
    "page_footer",
]
EQUAL_BLOCKS = 5  # In a row, they are too few to stop a reply, and enough to doubt it.
MOST_BLOCKS = 200
BLOCKS_AT_ONCE = 8
CROP_MARGIN = 0.005  # Of the page, since a box is seldom exact.
# No other page would fare better.
FATAL = (
    errors.ModelNotFoundError,
    errors.DownloadError,
    errors.CheckpointError,
    errors.UnsupportedModelError,
    errors.MemoryBudgetError,
    errors.ShutdownError,
)
FATAL_CODES = ("connection_failed", "unsupported_model")
# A run of lines that are a table's, or of other lines.
_PARAGRAPH = r"\|.*(?:\n *\|.*)*|\S.*(?:\n(?! *\|).*\S.*)*"
_FLAGS: dict[str, Flag] = {"loop": "loop", "length": "cut", "error": "error"}


def is_blank(picture: Image.Image) -> bool:
    for band in picture.split():
        counts = band.histogram()
        paper, away = counts.index(max(counts)), [0] * 256
        for level, count in enumerate(counts):
            away[abs(level - paper)] += count
        noise = bisect.bisect_left(list(accumulate(away)), 0.75 * sum(away))
        if sum(away[min(INK_CONTRAST[0] + 4 * noise, INK_CONTRAST[1]) + 1 :]) >= LEAST_INK:
            return False
    return True


def layout_schema(scale: int) -> dict[str, Any]:
    place = {"type": "integer", "minimum": 0, "maximum": scale}
    box = {"type": "array", "items": place, "minItems": 4, "maxItems": 4}
    block = {
        "type": "object",
        "properties": {"label": {"enum": LABELS}, "box": box},
        "required": ["label", "box"],
        "additionalProperties": False,
    }
    return {"type": "array", "items": block, "maxItems": MOST_BLOCKS}


class PageReader:
    """Fills in one page."""

    def __init__(self, runner: Runner, page: Page, picture: Image.Image) -> None:
        self._runner, self._profile, self._page, self._picture = (
            runner,
            runner.profile,
            page,
            picture,
        )

    async def read(self) -> None:
        page, scale = self._page, self._profile.box_scale
        if await asyncio.to_thread(is_blank, self._picture):
            return
        if self._profile.parser == "layout":
            page.blocks = await self._read_layout()
        else:
            page.blocks = self._parse(await self._ask(self._picture, "page"), (0, 0, scale, scale))
        for block in page.blocks:
            block.box = block.box and _rescale(
                block.box, page.width / scale, page.height / scale, scale
            )
        rated = [
            (block.confidence, len(block.text))
            for block in page.blocks
            if block.confidence is not None
        ]
        if letters := sum(length for _, length in rated):
            page.confidence = round(sum(rating * length for rating, length in rated) / letters, 4)
            if page.confidence < self._profile.min_confidence:
                self._flag("low_confidence")
        runs = groupby(block.text for block in page.blocks)
        if any(len(text.split()) >= 3 and len(list(run)) >= EQUAL_BLOCKS for text, run in runs):
            self._flag("loop")
        if not page.flags and not any(block.text for block in page.blocks):
            self._flag("empty")

    def _flag(self, flag: Flag) -> None:
        if flag not in self._page.flags:
            self._page.flags.append(flag)

    async def _ask(self, picture: Image.Image, prompt_type: str, schema: Any = None) -> Result:
        item = Item(picture, prompt_type=prompt_type, json_schema=schema)
        result = await self._runner.run(Order.of(item, self._profile))
        if (error := result.error) and isinstance(error.cause, FATAL):
            raise error.cause
        if error and (error.status in (401, 403, 404) or error.code in FATAL_CODES):
            raise errors.InferryError(error.message)
        self._page.tokens += result.token_count
        self._page.tries += result.tries
        self._page.error = self._page.error or (error.message if error else None)
        if flag := _FLAGS.get(result.finish_reason):
            self._flag(flag)
        return result

    def _parse(self, result: Result, whole: Box) -> list[Block]:
        with span("parse"):
            text, confidence = result.text, Confidence(result)
            if self._profile.parser == "doctags":
                if doctags.is_doctags(text):
                    return doctags.read_blocks(text, confidence)
                if text.strip():
                    self._flag("unparsed")
            blocks = []
            for paragraph in re.finditer(_PARAGRAPH, text):
                block = Block(label="text", box=whole, text=paragraph[0].strip())
                block.confidence = confidence.of([paragraph.span()])
                _take_table(block, tables.from_markdown(block.text))
                blocks.append(block)
            return blocks

    async def _read_layout(self) -> list[Block]:
        scale = self._profile.box_scale
        layout = await self._ask(self._picture, "layout", layout_schema(scale))
        found = json.loads(layout.text) if layout.finish_reason in ("stop", "length") else []
        blocks = [
            Block(label=each["label"], box=_rescale(each["box"], 1, 1, scale)) for each in found
        ]
        # With no layout, the page is one block: its text is still worth having.
        blocks = blocks or [Block(label="text", box=(0, 0, scale, scale))]
        await for_each(
            (each for each in blocks if each.label != "picture"), self._read_block, BLOCKS_AT_ONCE
        )
        return blocks

    async def _read_block(self, block: Block) -> None:
        assert block.box
        scale, (width, height) = self._profile.box_scale, self._picture.size
        margins = [CROP_MARGIN * scale * sign for sign in (-1, -1, 1, 1)]
        grown = [side + margin for side, margin in zip(block.box, margins, strict=True)]
        left, top, right, bottom = _rescale(grown, width / scale, height / scale, scale)
        crop = self._picture.crop(
            (int(left), int(top), int(right) + (right < width), int(bottom) + (bottom < height))
        )
        if not min(crop.size) or is_blank(crop):
            return
        result = await self._ask(
            crop, block.label if block.label in self._profile.prompts else "block"
        )
        block.text = result.text.strip()
        block.confidence = Confidence(result).of([(0, len(result.text))])
        if not block.text and result.finish_reason == "stop":
            self._flag("empty")
        elif block.label == "table":
            _take_table(block, tables.read_table(block.text))
            if not block.table:
                self._flag("unparsed")


def _take_table(block: Block, table: Table | None) -> None:
    if table:
        block.label, block.table, block.text = "table", table, tables.table_text(table)


def _rescale(box: Any, across: float, down: float, scale: int) -> Box:
    """Kept within the page, and with its corners in order."""
    left, right = sorted(round(min(max(x, 0), scale) * across, 1) for x in box[::2])
    top, bottom = sorted(round(min(max(y, 0), scale) * down, 1) for y in box[1::2])
    return left, top, right, bottom
