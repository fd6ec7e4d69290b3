"""From a page's picture to its blocks, by the profile's parser."""

import asyncio
import bisect
import json
import re
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

from PIL import Image

from inferry.batch.profile import Profile
from inferry.batch.records import Item, Result
from inferry.batch.runner import CheckedItem, Runner
from inferry.core import errors
from inferry.documents import doctags, maths, surya, tables
from inferry.documents.confidence import Confidence
from inferry.documents.records import Block, Box, Flag, Page, Table
from inferry.system.concurrency import for_each
from inferry.system.spans import span

# Ink is this many grey levels from the paper's: on a clean page, and on the noisiest.
INK_CONTRAST_CLEAN = 8
INK_CONTRAST_NOISY = 32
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
EQUAL_BLOCKS = 5  # So many in a row are too few to stop a reply, and enough to flag it as a loop.
MOST_BLOCKS = 200
BLOCKS_AT_ONCE = 8
CROP_MARGIN = 0.005  # Of the page, since a box is seldom exact.
# These end the whole run, since no other page would fare better.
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
# By a profile's parser, the module that reads its markup, with `recognizes` and `read_blocks`.
_MARKUPS = {"doctags": doctags, "surya": surya}
_FLAGS: dict[str, Flag] = {"loop": "loop", "length": "cut", "error": "error"}


def is_blank(picture: Image.Image) -> bool:
    """Whether no colour band has more than a few pixels that stand out from the paper."""
    for band in picture.split():
        counts = band.histogram()
        paper = counts.index(max(counts))
        by_distance = [0] * 256  # How many pixels lie so many levels from the paper's.
        for level, count in enumerate(counts):
            by_distance[abs(level - paper)] += count
        # Three pixels in four lie within this distance.
        noise = bisect.bisect_left(list(accumulate(by_distance)), 0.75 * sum(by_distance))
        contrast = min(INK_CONTRAST_CLEAN + 4 * noise, INK_CONTRAST_NOISY)
        if sum(by_distance[contrast + 1 :]) >= LEAST_INK:
            return False
    return True


def layout_schema(scale: int) -> dict[str, Any]:
    """The JSON schema of a first pass's reply: a list of labels with boxes."""
    coordinate = {"type": "integer", "minimum": 0, "maximum": scale}
    box = {"type": "array", "items": coordinate, "minItems": 4, "maxItems": 4}
    block = {
        "type": "object",
        "properties": {"label": {"enum": LABELS}, "box": box},
        "required": ["label", "box"],
        "additionalProperties": False,
    }
    return {"type": "array", "items": block, "maxItems": MOST_BLOCKS}


async def read_part(
    runner: Runner,
    picture: Image.Image,
    box: Box,
    prompt_type: str = "page",
    max_tokens: int | None = None,
) -> Page:
    """Reads a picture that stands for one box of a page. The blocks' boxes are in that page."""
    left, top, right, bottom = box
    part = Page(number=0, width=right - left, height=bottom - top)
    await PageReader(runner, part, picture, max_tokens).read(prompt_type)
    for block in part.blocks:
        if block.box:
            x0, y0, x1, y1 = block.box
            block.box = (x0 + left, y0 + top, x1 + left, y1 + top)
    return part


def flag(page: Page, reason: Flag) -> None:
    if reason not in page.flags:
        page.flags.append(reason)


def add_cost(page: Page, part: Page) -> None:
    """Counts the requests about a part as the page's. If one failed, so has the page."""
    page.tokens += part.tokens
    page.tries += part.tries
    if part.error:
        page.error = page.error or part.error
        flag(page, "error")


def rate(page: Page, profile: Profile) -> None:
    """Gives the page its blocks' confidence, and a flag if that is low."""
    page.confidence = _mean_confidence(page.blocks)
    if page.confidence is not None and page.confidence < profile.min_confidence:
        flag(page, "low_confidence")


class PageReader:
    """Asks the model about one page's picture, and fills in the page's blocks and flags.

    It takes the picture as it is, and the reply on trust. `scan.reading` does neither.
    """

    def __init__(
        self, runner: Runner, page: Page, picture: Image.Image, max_tokens: int | None = None
    ) -> None:
        self._runner = runner
        self._profile = runner.profile
        self._page = page
        self._picture = picture
        most = self._profile.settings.max_tokens
        self._max_tokens = min(max_tokens or most, most)

    async def read(self, prompt_type: str = "page") -> None:
        """A picture of less than a page may be known to be a "block" or a "table"."""
        page, scale = self._page, self._profile.box_scale
        if await asyncio.to_thread(is_blank, self._picture):
            return
        page.blocks = await self._read_blocks(prompt_type)
        for block in page.blocks:
            if self._profile.parser != "surya":  # It has a tag for maths.
                maths.mark(block)
            if block.box:
                block.box = _rescale(block.box, page.width / scale, page.height / scale, scale)
        rate(page, self._profile)
        if _repeats_a_block(page.blocks):
            self._flag("loop")
        if not page.flags and not any(block.text for block in page.blocks):
            self._flag("empty")

    async def read_box(self, box: Box, prompt_type: str = "page") -> list[Block]:
        """The blocks in one part of the page. Their boxes, like `box`, are in the page's unit.

        The request's tokens, tries and flags are added to the page's, and its blocks are not.
        """
        across = self._picture.width / self._page.width
        down = self._picture.height / self._page.height
        crop = self._picture.crop(scale_box(box, across, down))
        part = await read_part(self._runner, crop, box, prompt_type)
        add_cost(self._page, part)
        for reason in part.flags:
            self._flag(reason)
        for block in part.blocks:
            block.box = scale_box(block.box or box, 1, 1)
        return part.blocks

    async def _read_blocks(self, prompt_type: str) -> list[Block]:
        whole = (0, 0, self._profile.box_scale, self._profile.box_scale)
        if self._profile.parser == "layout":
            if prompt_type == "page":
                return await self._read_layout()
            block = Block(label="table" if prompt_type == "table" else "text", box=whole)
            await self._read_block(block)
            return [block]
        if (self._profile.parser, prompt_type) != ("doctags", "table"):
            prompt_type = "page"  # Only its reply is sure to be in the parser's format.
        return self._parse(await self._ask(self._picture, prompt_type), whole)

    def _flag(self, reason: Flag) -> None:
        flag(self._page, reason)

    async def _ask(self, picture: Image.Image, prompt_type: str, schema: Any = None) -> Result:
        """Runs one request, and adds its tokens, tries, error and flag to the page's."""
        item = Item(
            picture, prompt_type=prompt_type, json_schema=schema, max_tokens=self._max_tokens
        )
        result = await self._runner.run(CheckedItem.of(item, self._profile))
        error = result.error
        if error and isinstance(error.cause, FATAL):
            raise error.cause
        if error and (error.status in (401, 403, 404) or error.code in FATAL_CODES):
            raise errors.InferryError(error.message)
        self._page.tokens += result.token_count
        self._page.tries += result.tries
        if error and not self._page.error:
            self._page.error = error.message
        if reason := _FLAGS.get(result.finish_reason):
            self._flag(reason)
        return result

    def _parse(self, result: Result, whole: Box) -> list[Block]:
        """The blocks of a reply about the whole page. Plain paragraphs get the box `whole`."""
        with span("parse"):
            text = result.text
            confidence = Confidence(result)
            if markup := _MARKUPS.get(self._profile.parser):
                if markup.recognizes(text):
                    found: list[Block] = markup.read_blocks(text, confidence)
                    return found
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
        """Two passes: one request for the boxes, and then one for the text in each."""
        scale = self._profile.box_scale
        layout = await self._ask(self._picture, "layout", layout_schema(scale))
        found = json.loads(layout.text) if layout.finish_reason in ("stop", "length") else []
        blocks = [
            Block(label=each["label"], box=_rescale(each["box"], 1, 1, scale)) for each in found
        ]
        # With no layout, the page is one block: its text is still worth having.
        blocks = blocks or [Block(label="text", box=(0, 0, scale, scale))]
        with_text = [block for block in blocks if block.label != "picture"]
        await for_each(with_text, self._read_block, BLOCKS_AT_ONCE)
        return blocks

    def _crop(self, box: Box) -> Image.Image:
        """The part of the picture in and just around a box that is in the model's scale."""
        scale = self._profile.box_scale
        width, height = self._picture.size
        margin = CROP_MARGIN * scale
        left, top, right, bottom = box
        grown = (left - margin, top - margin, right + margin, bottom + margin)
        left, top, right, bottom = _rescale(grown, width / scale, height / scale, scale)
        return self._picture.crop(
            (int(left), int(top), min(int(right) + 1, width), min(int(bottom) + 1, height))
        )

    async def _read_block(self, block: Block) -> None:
        assert block.box
        crop = self._crop(block.box)
        if not min(crop.size) or is_blank(crop):
            return
        prompt_type = block.label if block.label in self._profile.prompts else "block"
        result = await self._ask(crop, prompt_type)
        block.text = result.text.strip()
        block.confidence = Confidence(result).of([(0, len(result.text))])
        if not block.text and result.finish_reason == "stop":
            self._flag("empty")
        elif block.label == "table":
            _take_table(block, tables.read_table(block.text))
            if not block.table:
                self._flag("unparsed")


def _mean_confidence(blocks: list[Block]) -> float | None:
    """Each block counts by the length of its text."""
    rated = [(each.confidence, len(each.text)) for each in blocks if each.confidence is not None]
    letters = sum(length for _, length in rated)
    if not letters:
        return None
    return round(sum(confidence * length for confidence, length in rated) / letters, 4)


def _repeats_a_block(blocks: list[Block]) -> bool:
    """Blocks of one or two words may well repeat, as in a form."""
    for text, equal in groupby(block.text for block in blocks):
        if len(text.split()) >= 3 and len(list(equal)) >= EQUAL_BLOCKS:
            return True
    return False


def _take_table(block: Block, table: Table | None) -> None:
    if table:
        block.label = "table"
        block.table = table
        block.text = tables.table_text(table)


def clip(box: Sequence[float], bounds: Box) -> Box:
    """Keeps a box within `bounds`, and puts its corners in order."""
    left, right = sorted(min(max(x, bounds[0]), bounds[2]) for x in box[::2])
    top, bottom = sorted(min(max(y, bounds[1]), bounds[3]) for y in box[1::2])
    return left, top, right, bottom


def scale_box(box: Box, across: float, down: float) -> Box:
    left, right = (round(x * across, 1) for x in box[::2])
    top, bottom = (round(y * down, 1) for y in box[1::2])
    return left, top, right, bottom


def _rescale(box: Sequence[float], across: float, down: float, scale: int) -> Box:
    """From the model's scale, within which the box is first kept."""
    return scale_box(clip(box, (0, 0, scale, scale)), across, down)
