"""Checks a page's blocks against its ink, and reads again the regions that they do not cover."""

import asyncio

import msgspec
import numpy as np

from inferry.batch.runner import Runner
from inferry.documents import reading
from inferry.documents.records import Block, Box, Page
from inferry.documents.scan import order, repeats, sheets
from inferry.documents.scan.coverage import Region, uncovered_regions
from inferry.documents.scan.ink import Ink, around
from inferry.documents.scan.sheets import Sheet
from inferry.system.spans import span

MOST_READINGS = 4  # Of regions, for one page.
# A reply about a region is cut where it is sure to be a loop: tables take the most for a letter.
TOKENS_A_LETTER = 2
SPARE_TOKENS = 256
# Mixed or unusual fonts can give a misfit of this share. Two readings that agree outweigh it.
ODD_TYPE = 0.12


class Mender:
    """Mends one page, whose size and boxes are in the pixels of its ink."""

    def __init__(self, runner: Runner, page: Page, ink: Ink) -> None:
        self._runner = runner
        self._page = page
        self._ink = ink
        self._tried: list[Box] = []  # Of the sheets that have been read.
        self._confirmed: set[str] = set()  # The spellings that a second reading gave again.

    async def check(self) -> list[Region]:
        with span("check"):
            return await asyncio.to_thread(uncovered_regions, self._page.blocks, self._ink)

    async def mend(self, regions: list[Region]) -> None:
        """Takes the result of `check`, and flags the page if it cannot be mended."""
        page = self._page
        if not regions and self._ink.type_height and "loop" in page.flags:
            page.flags.remove("loop")  # The page itself repeats.
        if await asyncio.to_thread(self._drop_repeats, regions):
            reading.flag(page, "loop")
            regions = await self.check()
        # With no boxes from the model, all that could be read again is the same whole page.
        has_boxes = self._runner.profile.parser != "text" and "unparsed" not in page.flags
        while regions and has_boxes and await self._read_again(regions):
            regions = await self.check()
        if "empty" in page.flags and any(block.text for block in page.blocks):
            page.flags.remove("empty")
        is_in_doubt = any(region.spelling not in self._confirmed for region in regions)
        if is_in_doubt and "empty" not in page.flags:
            reading.flag(page, "uncovered")

    def _drop_repeats(self, regions: list[Region]) -> bool:
        """Returns whether there were any."""
        in_doubt = {id(block) for region in regions for block in region.blocks}
        covered = [block for block in self._page.blocks if id(block) not in in_doubt]
        found = False
        for region in regions:
            if region.is_picture:
                continue
            if mended := repeats.without_repeats(region, covered):
                self._replace(region, mended.blocks)
                found = True
        return found

    async def _read_again(self, regions: list[Region]) -> bool:
        """Reads the worst regions first, and returns whether any came out better."""
        has_improved = False
        for region in sorted(regions, key=lambda region: -region.misfit):
            if len(self._tried) >= MOST_READINGS or self._page.error:
                break
            if not region.lines:
                continue
            sheet, prompt_type = await asyncio.to_thread(self._sheet_for, region)
            if sheet.box in self._tried:
                continue
            self._tried.append(sheet.box)
            blocks = await self._read(region, sheet, prompt_type)
            again = Region(region.lines, blocks)
            if await asyncio.to_thread(_is_better, again, region):
                self._replace(region, blocks)
                has_improved = True
            elif again.spelling == region.spelling and _may_be_odd_type(region):
                self._confirmed.add(region.spelling)
        return has_improved

    def _sheet_for(self, region: Region) -> tuple[Sheet, str]:
        """What to show the model, and the type of prompt."""
        height = float(np.median([line.height for line in region.lines for _ in line.words]))
        if region.is_picture:
            return sheets.on_sheet(sheets.lift(self._ink, region.lines), height), "block"
        own = {(word, line.top) for line in region.lines for word in line.words}
        others: list[Box] = [
            (word[0], line.top, word[1], line.bottom)
            for line in self._ink.lines
            for word in line.words
            if line.is_print and (word, line.top) not in own
        ]
        inked = around(line.box for line in region.lines)
        if _is_one_table(region, 2 * height):
            return sheets.cut_out(self._ink, region.box, height, others), "table"
        return sheets.on_sheet(sheets.cut_out(self._ink, inked, height, others), height), "block"

    async def _read(self, region: Region, sheet: Sheet, prompt_type: str) -> list[Block]:
        """The blocks to put in place of the region's. A reply that went wrong gives none."""
        most_tokens = (
            SPARE_TOKENS + round(TOKENS_A_LETTER * region.letters) + 16 * len(region.lines)
        )
        part = await reading.read_part(self._runner, *sheet, prompt_type, most_tokens)
        reading.add_cost(self._page, part)
        if {"loop", "cut", "error"} & set(part.flags):
            return []
        if region.is_picture:
            text = "\n".join(block.text for block in part.blocks if block.text)
            formulas = [latex for block in part.blocks for latex in block.maths]
            picture = region.blocks[0]
            return [
                msgspec.structs.replace(
                    picture, text=text, maths=formulas, confidence=part.confidence
                )
            ]
        for block in part.blocks:
            block.box = reading.clip(block.box or region.box, region.box)
        if len(part.blocks) == len(region.blocks) == 1 and not part.blocks[0].table:
            return [_with_role_of(region.blocks[0], part.blocks[0])]
        for block in part.blocks:  # The top and foot of a sheet are not those of the page.
            if block.label in ("page_header", "page_footer") and not self._is_in_margin(block):
                block.label = "text"
        return part.blocks

    def _is_in_margin(self, block: Block) -> bool:
        assert block.box
        return block.box[3] < 0.1 * self._page.height or block.box[1] > 0.9 * self._page.height

    def _replace(self, region: Region, blocks: list[Block]) -> None:
        old = set(map(id, region.blocks))
        kept = [block for block in self._page.blocks if id(block) not in old]
        places = [index for index, block in enumerate(self._page.blocks) if id(block) in old]
        place = places[0] if places else order.place_of(region.box, kept)
        self._page.blocks = kept[:place] + blocks + kept[place:]


def _is_better(again: Region, first: Region) -> bool:
    """A table that was found with no cells is a gain too, since it can be asked for as a table."""
    if any(block.text for block in again.blocks):
        return again.misfit < first.misfit and (again.is_covered or again.misfit < first.misfit / 2)
    return not first.blocks and any(block.label == "table" for block in again.blocks)


def _may_be_odd_type(region: Region) -> bool:
    return region.misfit < ODD_TYPE * region.letters and not region.has_wrong_line


def _is_one_table(region: Region, margin: float) -> bool:
    if [block.label for block in region.blocks] != ["table"] or not region.blocks[0].box:
        return False
    return bool(np.abs(np.subtract(region.blocks[0].box, region.box)).max() <= margin)


def _with_role_of(first: Block, again: Block) -> Block:
    """The whole page showed better whether a block is a heading, a caption or a list's item."""
    if first.label == "table":
        return again
    return msgspec.structs.replace(
        first, box=again.box, text=again.text, maths=again.maths, confidence=again.confidence
    )
