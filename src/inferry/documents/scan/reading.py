"""Reads a page that is only pixels: prepares it, asks the model, and checks the reply."""

import asyncio
from typing import NamedTuple

from PIL import Image

from inferry.batch.runner import Runner
from inferry.documents import reading
from inferry.documents.records import Page
from inferry.documents.scan import sheets
from inferry.documents.scan.coverage import Region
from inferry.documents.scan.mending import Mender
from inferry.documents.scan.preparation import RenderAt, Scan, prepare
from inferry.documents.scan.sheets import Sheet

# A page whose reading fails is tried the other way up, unless it came upright with this evidence.
SURELY_UPRIGHT = 3
FAILED_SHARE = 0.4  # Of the page's letters.
SLIP_IN_LETTERS = (
    80  # A page whose longer side is less, in heights of a letter, is a slip or a card.
)


class _Attempt(NamedTuple):
    """A reading of a scan one way up. The page's size and boxes are in pixels."""

    scan: Scan
    page: Page
    mender: Mender
    regions: list[Region]

    @property
    def misfit_share(self) -> float:
        letters = sum(line.letters for line in self.scan.ink.lines if line.is_print)
        # A table or a picture that was found and left empty says nothing about which way is up.
        misread = [region for region in self.regions if region.spelling or not region.blocks]
        return sum(region.misfit for region in misread) / max(1, letters)


async def read_scan(
    runner: Runner, page: Page, picture: Image.Image, render_at: RenderAt
) -> Image.Image:
    """Fills in the page, and returns the upright picture that its boxes refer to.

    `picture` is the page at the profile's `dpi`.
    """
    scan = await prepare(page, picture, runner.profile, render_at)
    if scan is None:
        return picture
    best = await _attempt(runner, scan)
    is_turned = 45 < scan.rotation < 315
    if (is_turned or scan.uprightness < SURELY_UPRIGHT) and best.misfit_share > FAILED_SHARE:
        other = await _attempt(runner, await asyncio.to_thread(scan.turned_over))
        if not other.page.error and other.misfit_share < best.misfit_share / 2:
            best, other = other, best
        reading.add_cost(best.page, other.page)
    if not best.page.error:
        await best.mender.mend(best.regions)
    _fill_in(page, best.page, best.scan)
    reading.rate(page, runner.profile)
    return best.scan.ink.picture


async def _attempt(runner: Runner, scan: Scan) -> _Attempt:
    ink = scan.ink
    width, height = ink.picture.size
    sheet = Sheet(ink.picture, (0, 0, width, height))
    if ink.type_height and max(width, height) < SLIP_IN_LETTERS * ink.type_height:
        sheet = await asyncio.to_thread(sheets.on_sheet, sheet, ink.type_height)
    page = await reading.read_part(runner, *sheet)
    page.width, page.height = width, height
    for block in page.blocks:
        block.box = block.box and reading.clip(block.box, (0, 0, width, height))
    mender = Mender(runner, page, ink)
    return _Attempt(scan, page, mender, [] if page.error else await mender.check())


def _fill_in(page: Page, read: Page, scan: Scan) -> None:
    """Gives the page what was read, in its own unit. A fax's pixels are not square."""
    across, down = page.width / scan.rendered.width, page.height / scan.rendered.height
    if round(scan.rotation / 90) % 2:
        across, down = down, across
    page.rotation = scan.rotation
    page.width, page.height = round(read.width * across, 2), round(read.height * down, 2)
    page.blocks = read.blocks
    for block in page.blocks:
        block.box = block.box and reading.scale_box(block.box, across, down)
    reading.add_cost(page, read)
    for flag in read.flags:
        if flag != "low_confidence":  # That is judged anew, from the blocks that were kept.
            reading.flag(page, flag)
