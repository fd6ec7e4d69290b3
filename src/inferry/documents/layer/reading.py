"""Completes a page's layer with the model, where the layer alone is not enough."""

from collections.abc import Iterable

from PIL import Image, ImageDraw

from inferry.batch.runner import Runner
from inferry.documents.layer import checking
from inferry.documents.layer.records import PageLayer, Part
from inferry.documents.layer.words import Rectangle, overlap_across, overlap_down
from inferry.documents.reading import PageReader
from inferry.documents.records import PICTURE_LABELS, Block, Flag, Page

MOST_CROPS = 3  # With more pictures than this, one request reads them all.
_CHECKS = {
    "table": checking.check_table,
    "formula": checking.check_formula,
    "text": checking.check_text,
}


def take_layer(page: Page, layer: PageLayer) -> None:
    """Fills in the page without a model, and flags what a model would have had to read."""
    page.blocks = [part.block for part in layer.parts]
    needs = {part.need for part in layer.parts}
    if layer.verdict in ("scan", "garbled") or needs & {"picture", "text"}:
        _flag(page, "uncovered")
    if layer.verdict == "invisible" or needs & {"table", "formula"}:
        _flag(page, "low_confidence")


def without(picture: Image.Image, blocks: Iterable[Block], page_width: float) -> Image.Image:
    """The picture with these blocks painted out, so that the model spends no tokens on them."""
    painted = picture.copy()
    draw = ImageDraw.Draw(painted)
    scale = picture.width / page_width
    for block in blocks:
        if block.box and block.label != "comment":
            left, top, right, bottom = (side * scale for side in block.box)
            corner = (
                min(max(left - 3, 0), picture.width - 1),
                min(max(top, 0), picture.height - 1),
            )
            paper = picture.getpixel((int(corner[0]), int(corner[1])))
            draw.rectangle((left - 2, top - 2, right + 2, bottom + 2), paper)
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
    pictures = [part for part in layer.parts if part.need == "picture"]
    cropped = pictures if len(pictures) <= MOST_CROPS else []
    together = [part for part in layer.parts if part.need and part not in cropped]
    replies: list[Block] = []
    if together:
        others = (part.block for part in layer.parts if part not in together)
        asked = _blank_copy(page)
        await PageReader(runner, asked, without(picture, others, page.width)).read()
        _account(page, asked, is_checked=bool(cropped) or not pictures)
        replies = asked.blocks
    for part in layer.parts:
        if not part.need:
            page.blocks.append(part.block)
        elif part.need == "picture":
            if part in cropped:
                read = await _read_picture(runner, page, layer, part, picture)
            else:
                read = _within(part, replies)
            page.blocks += _with_picture(part.block, read)
        else:
            if not _CHECKS[part.need](part.block, _within(part, replies)):
                _flag(page, "mismatch")
            page.blocks.append(part.block)


async def _read_picture(
    runner: Runner, page: Page, layer: PageLayer, part: Part, picture: Image.Image
) -> list[Block]:
    assert part.block.box
    printed = (each.block for each in layer.parts if each.block.label != "picture")
    asked = _blank_copy(page)
    reader = PageReader(runner, asked, without(picture, printed, page.width))
    blocks = await reader.read_box(part.block.box)
    _account(page, asked, is_checked=False)
    return blocks


def _blank_copy(page: Page) -> Page:
    return Page(number=page.number, width=page.width, height=page.height, unit=page.unit)


def _account(page: Page, asked: Page, is_checked: bool) -> None:
    """Adds a request's cost and doubts to the page's. The layer settles the doubts that it can."""
    page.tokens += asked.tokens
    page.tries += asked.tries
    page.error = page.error or asked.error
    for flag in asked.flags:
        # A photograph has ink and no text.
        if flag == "error" or not (is_checked or flag == "empty"):
            _flag(page, flag)


def _flag(page: Page, flag: Flag) -> None:
    if flag not in page.flags:
        page.flags.append(flag)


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


def _with_picture(picture: Block, read: list[Block]) -> list[Block]:
    """The picture, and what the model read in it that its own labels do not already say."""
    labels = set(picture.text.split())
    new = [block for block in read if not labels.issuperset(block.text.split())]
    for block in new:
        if block.label in ("page_header", "page_footer", "title", *PICTURE_LABELS):
            block.label = "text"  # The model took the picture for a page.
    return [picture, *new]
