"""The words inside a picture, such as a poster's or a diagram's."""

import asyncio

from PIL import Image

from inferry.batch.runner import Runner
from inferry.documents import reading
from inferry.documents.records import Block, Page
from inferry.documents.scan.coverage import uncovered_regions
from inferry.documents.scan.ink import Ink
from inferry.documents.scan.mending import Mender


async def read_words_in(runner: Runner, page: Page, picture: Image.Image, block: Block) -> None:
    """Gives a picture's block its text, on a page that is otherwise read without its ink.

    `picture` is of the whole page. The model is asked only if there are lines of print in the box.
    """
    assert block.box
    across, down = picture.width / page.width, picture.height / page.height
    box = reading.clip(reading.scale_box(block.box, across, down), (0, 0, *picture.size))
    corners = (int(box[0]), int(box[1]), int(box[2]), int(box[3]))
    alone = Image.new("RGB", picture.size, "white")
    alone.paste(picture.crop(corners), corners[:2])
    ink = await asyncio.to_thread(Ink, alone)
    part = Page(number=page.number, width=picture.width, height=picture.height)
    part.blocks = [Block(label="picture", box=box)]
    regions = await asyncio.to_thread(uncovered_regions, part.blocks, ink)
    await Mender(runner, part, ink).mend(regions)
    read = next(each for each in part.blocks if each.label == "picture")
    block.text, block.maths, block.confidence = read.text, read.maths, read.confidence
    reading.add_cost(page, part)
    for reason in part.flags:
        reading.flag(page, reason)
