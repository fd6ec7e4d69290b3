"""One page, from its file to its record, and its picture with the boxes drawn."""

import io
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from inferry.core.errors import InvalidRequestError
from inferry.documents.lazy_runner import LazyRunner
from inferry.documents.options import ReadOptions
from inferry.documents.records import Page
from inferry.documents.renderer import Renderer, Source
from inferry.documents.scan.reading import read_scan
from inferry.system.spans import span

_COLOURS = {
    "table": "#009e73",
    "picture": "#cc79a7",
    "title": "#d55e00",
    "section_header": "#d55e00",
}
_OTHER_COLOUR = "#0072b2"


class PageMaker(NamedTuple):
    """Renders a page, and has the model read it."""

    renderer: Renderer
    runner: LazyRunner
    options: ReadOptions = ReadOptions()

    async def make(
        self, source: Source, number: int, known: Page | None = None
    ) -> tuple[Page, Image.Image | None]:
        """The page, and its picture if it rendered. A `known` page is not read again."""
        profile = self.runner.profile
        with span("page", source=source.name, number=number):
            try:
                rendering = await self.renderer.render(
                    source, number, profile.dpi, profile.settings.max_pixels
                )
            except InvalidRequestError as error:
                return known or Page(number=number, flags=["error"], error=str(error)), None
            page = Page(
                number=number, width=rendering.width, height=rendering.height, unit=rendering.unit
            )
            picture = rendering.picture()
            del rendering
            if known:
                return known, _upright(picture, known.rotation)

            async def render_at(dpi: float) -> Image.Image:
                again = await self.renderer.render(source, number, dpi, profile.settings.max_pixels)
                return again.picture()

            return page, await read_scan(await self.runner.get(), page, picture, render_at)


def _upright(picture: Image.Image, rotation: float) -> Image.Image:
    if not rotation:
        return picture
    return picture.rotate(-rotation, Image.Resampling.BICUBIC, expand=True, fillcolor="white")


def draw_boxes(page: Page, picture: Image.Image) -> bytes:
    """A PNG, with each block's place in the reading order and its label."""
    draw = ImageDraw.Draw(picture)
    x_scale, y_scale = picture.width / page.width, picture.height / page.height
    font = ImageFont.load_default(max(10, max(picture.size) // 100))
    for order, block in enumerate(page.blocks, 1):
        if not block.box:
            continue
        left, top, right, bottom = block.box
        left, right = left * x_scale, right * x_scale
        top, bottom = top * y_scale, bottom * y_scale
        colour = _COLOURS.get(block.label, _OTHER_COLOUR)
        draw.rectangle((left, top, right, bottom), outline=colour, width=2)
        anchor = "ld" if top > 20 else "la"  # Above the box where there is room, or else inside.
        draw.text((left, top), f"{order} {block.label}", colour, font, anchor)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
