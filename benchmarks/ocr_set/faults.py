"""Whether a scan is flagged when the reply about it has one wrong line. No model is needed.

A born-digital page is scanned, and its text layer stands in for a model's right reply. One printed
line is then dropped from that reply, doubled, or replaced by other words. The stand-in is stubborn:
asked about a region again, it says the same again.
"""

import asyncio
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import pypdfium2
from PIL import Image

from benchmarks.ocr_set import pages
from inferry.batch import Profile, Result
from inferry.documents.layer.layout import LayerReader
from inferry.documents.layer.records import PageLayer
from inferry.documents.records import PICTURE_LABELS, Block, Page
from inferry.documents.scan.coverage import Region
from inferry.documents.scan.ink import Ink
from inferry.documents.scan.mending import Mender
from inferry.documents.scan.preparation import prepare
from tests.support.replies import finished_reply

PROFILE = Profile.load("doctags")
SHORTEST_LINE = 20  # Characters. To lose a shorter line is to lose a word or two.
_MARKUP = r"[\s$_^{}]*"  # What a reply may have between the characters of a printed line.


def _other_words(line: str, rng: random.Random) -> str:
    """The start of other sentences, with as many whole words as come nearest the line's length."""
    text = " ".join(rng.sample(pages.sentences(), 8))
    ends = (space.start() for space in re.finditer(" ", text))
    return text[: min(ends, key=lambda end: abs(end - len(line)))]


FAULTS: dict[str, Callable[[str, random.Random], str]] = {
    "dropped": lambda line, rng: "",
    "doubled": lambda line, rng: f"{line} {line}",
    "replaced": _other_words,
}


class Trial(NamedTuple):
    fault: str  # A name in `FAULTS`, or "none".
    line: str
    is_flagged: bool


class _StubbornModel:
    """Stands in for a `Runner`. Regions are asked about in the order of their misfit."""

    profile = PROFILE

    def __init__(self, regions: list[Region]) -> None:
        inked = [region for region in regions if region.lines]
        self._regions = iter(sorted(inked, key=lambda region: -region.misfit))

    async def run(self, item: object) -> Result:
        blocks = next(self._regions, Region([], [])).blocks
        text = "".join(f"<text>{block.text}</text>" for block in blocks)
        return finished_reply(f"<doctag>{text}</doctag>")


async def is_flagged(blocks: list[Block], ink: Ink) -> bool:
    page = Page(number=1, width=ink.picture.width, height=ink.picture.height, blocks=list(blocks))
    regions = await Mender(_StubbornModel([]), page, ink).check()
    await Mender(_StubbornModel(regions), page, ink).mend(regions)
    return bool(page.flags)


def _layer_of(pdf: bytes | Path, number: int) -> PageLayer:
    document = pypdfium2.PdfDocument(pdf)
    document.init_forms()
    return LayerReader(lambda each: document[each - 1], len(document)).read(number, False)


async def _right_reply(layer: PageLayer, scan: bytes) -> tuple[list[Block], Ink]:
    """The layer's blocks, with boxes as coarse as a model's, and the ink of the prepared scan."""
    scanned = pypdfium2.PdfDocument(scan)[0]

    async def render_at(dpi: float) -> Image.Image:
        return scanned.render(scale=dpi / 72).to_pil().convert("RGB")

    page = Page(number=1, unit="point")
    prepared = await prepare(page, await render_at(PROFILE.dpi), PROFILE, render_at)
    assert prepared
    scale = prepared.rendered.width / scanned.get_width()

    def placed(edge: float, page_side: float, side: int) -> float:
        pixels = (edge - page_side / 2) * scale + side / 2  # A page is turned about its centre.
        return round(pixels / side * PROFILE.box_scale) * side / PROFILE.box_scale

    sides = (layer.width, layer.height) * 2, prepared.ink.picture.size * 2
    blocks = [
        msgspec.structs.replace(part.block, box=tuple(map(placed, part.block.box, *sides)))
        for part in layer.parts
    ]
    return blocks, prepared.ink


def _places(blocks: list[Block], lines: list[str]) -> Iterator[tuple[int, re.Match[str]]]:
    """For each printed line that is long enough, its block's index and its place in that block."""
    for line in lines:
        letters = re.sub(_MARKUP, "", line).removesuffix("-")
        if len(line) < SHORTEST_LINE or not letters:
            continue
        pattern = re.compile(_MARKUP.join(map(re.escape, letters)))
        for index, block in enumerate(blocks):
            if block.label not in PICTURE_LABELS and (match := pattern.search(block.text)):
                yield index, match
                break


def replies(
    blocks: list[Block], lines: list[str], count: int, rng: random.Random
) -> Iterator[tuple[str, str, list[Block]]]:
    """The right reply, and `count` with each fault: the fault's name, its line, and the blocks."""
    yield "none", "", blocks
    places = list(_places(blocks, lines))
    for name, fault in FAULTS.items():
        for index, line in rng.sample(places, min(count, len(places))):
            text = line.string[: line.start()] + fault(line[0], rng) + line.string[line.end() :]
            changed = [msgspec.structs.replace(blocks[index], text=text)] if text.strip() else []
            yield name, line[0], blocks[:index] + changed + blocks[index + 1 :]


def trials(
    pdf: bytes | Path, number: int, scan: bytes, lines: list[str], count: int, seed: int
) -> list[Trial]:
    """There are none for a page whose layer does not give all of its text."""
    layer = _layer_of(pdf, number)
    if layer.verdict != "trusted" or not layer.parts or any(part.need for part in layer.parts):
        return []

    async def run() -> list[Trial]:
        blocks, ink = await _right_reply(layer, scan)
        return [
            Trial(fault, line, await is_flagged(reply, ink))
            for fault, line, reply in replies(blocks, lines, count, random.Random(seed))
        ]

    return asyncio.run(run())
