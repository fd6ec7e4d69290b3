"""Completes a page's layer with the model, where the layer alone is not enough."""

from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageStat

from inferry.batch.runner import Runner
from inferry.documents.layer import checking
from inferry.documents.layer.records import PageLayer, Part
from inferry.documents.layer.words import Rectangle, overlap_across, overlap_down
from inferry.documents.reading import PageReader, add_cost, clip, flag, scale_box
from inferry.documents.records import Block, Box, Page
from inferry.documents.scan.pictures import read_words_in

CROP_MARGIN = 5  # Points.


def take_layer(page: Page, layer: PageLayer) -> None:
    """Fills in the page without a model, and flags what a model would have had to read."""
    page.blocks = [part.block for part in layer.parts]
    needs = {part.need for part in layer.parts}
    if layer.verdict in ("scan", "garbled") or needs & {"picture", "text"}:
        flag(page, "uncovered")
    if layer.verdict == "invisible" or needs & {"table", "formula"}:
        flag(page, "low_confidence")


def printed_parts(layer: PageLayer) -> list[Part]:
    """Those whose box holds them and nothing else, so that they can be painted out."""
    return [part for part in layer.parts if not part.is_overlay]


def without(picture: Image.Image, boxes: Iterable[Box | None], page_width: float) -> Image.Image:
    """The picture with these boxes painted out, so that the model spends no tokens on them."""
    painted = picture.copy()
    draw = ImageDraw.Draw(painted)
    scale = picture.width / page_width
    for box in filter(None, boxes):
        left, top, right, bottom = scale_box(box, scale, scale)
        grown = clip((left - 2, top - 2, right + 2, bottom + 2), (0, 0, *picture.size))
        if grown[0] < grown[2] - 1 and grown[1] < grown[3] - 1:
            paper = ImageStat.Stat(picture.crop(grown)).median
            draw.rectangle(grown, tuple(paper))
    return painted


def add_stamps(page: Page, layer: PageLayer) -> None:
    """Adds the few words that were printed on a scan to what the model read of it."""
    blocks = [part.block for part in layer.parts]
    if page.rotation:  # Their boxes are those of the page before it was turned.
        for block in blocks:
            block.box = None
    above = [block for block in blocks if block.box and block.box[3] < page.height / 2]
    page.blocks = above + page.blocks + [block for block in blocks if block not in above]
    page.rotation = (page.rotation + layer.rotation) % 360


async def complete_layer(
    runner: Runner, page: Page, layer: PageLayer, picture: Image.Image
) -> None:
    """Fills in the page from a trusted layer. The model sees only the blocks that need it."""
    page.blocks = [part.block for part in layer.parts]
    # Formulas and paragraphs share one request, since a crop costs nearly as much as a page.
    together = [
        part for part in layer.parts if part.need in ("formula", "text") and not part.block.table
    ]
    if together:
        others = (part.block.box for part in printed_parts(layer) if part not in together)
        asked = _blank_copy(page)
        await PageReader(runner, asked, without(picture, others, page.width)).read()
        _account(page, asked)
        for part in together:
            check = checking.check_formula if part.need == "formula" else checking.check_text
            if not check(part.block, _within(part, asked.blocks)):
                flag(page, "mismatch")
    for part in layer.parts:
        if part.need == "picture":
            await _read_picture(runner, page, layer, part, picture)
        elif part.need and part.block.table:
            await _read_table(runner, page, part.block, picture)


async def _read_table(runner: Runner, page: Page, block: Block, picture: Image.Image) -> None:
    assert block.box
    left, top, right, bottom = block.box
    box = (left - CROP_MARGIN, top - CROP_MARGIN, right + CROP_MARGIN, bottom + CROP_MARGIN)
    asked = _blank_copy(page)
    reader = PageReader(runner, asked, picture)
    replies = await reader.read_box(clip(box, (0, 0, page.width, page.height)), "table")
    _account(page, asked)
    if not checking.check_table(block, replies):
        flag(page, "mismatch")


async def _read_picture(
    runner: Runner, page: Page, layer: PageLayer, part: Part, picture: Image.Image
) -> None:
    """Adds the words that are only pixels to those that the layer has in the picture."""
    block = part.block
    printed = [each.block.box for each in printed_parts(layer) if each.block.label != "picture"]
    read = Block(label="picture", box=block.box)
    await read_words_in(runner, page, without(picture, printed + part.labels, page.width), read)
    if read.text:
        block.text = f"{block.text}\n{read.text}".strip()
        block.maths = block.maths + read.maths
        block.origin, block.confidence = "model", read.confidence


def _blank_copy(page: Page) -> Page:
    return Page(number=page.number, width=page.width, height=page.height, unit=page.unit)


def _account(page: Page, asked: Page) -> None:
    """Adds a request's cost to the page's. The check against the layer replaces its doubts."""
    add_cost(page, asked)
    if "error" in asked.flags:
        flag(page, "error")


def _within(part: Part, replies: list[Block]) -> list[Block]:
    """The model's blocks that share most of their area with the part, or most of the part's."""
    assert part.block.box
    area = Rectangle(*part.block.box)
    found = []
    for reply in replies:
        other = Rectangle(*reply.box) if reply.box else area
        shared = max(0, overlap_across(area, other)) * max(0, overlap_down(area, other))
        if shared > 0.4 * min(area.width * area.height, other.width * other.height):
            found.append(reply)
    return found
