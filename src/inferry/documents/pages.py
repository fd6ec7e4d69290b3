"""One page, from its file to its record, and its picture with the boxes drawn."""

import io
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from inferry.core.errors import InvalidRequestError
from inferry.documents.layer.reading import (
    add_stamps,
    complete_layer,
    printed_parts,
    take_layer,
    without,
)
from inferry.documents.layer.records import NO_LAYER, PageLayer
from inferry.documents.lazy_runner import LazyRunner
from inferry.documents.options import ReadOptions
from inferry.documents.records import Page
from inferry.documents.renderer import Renderer, Rendering, Source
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
    """Reads a page by the best route: from its text layer, with the model, or with both."""

    renderer: Renderer
    runner: LazyRunner
    options: ReadOptions = ReadOptions()

    async def make(
        self, source: Source, number: int, known: Page | None = None, *, with_picture: bool = True
    ) -> tuple[Page, Image.Image | None]:
        """The page, and its upright picture if it rendered. A `known` page is not read again.

        Without `with_picture`, a page that its layer gives whole is not rendered.
        """
        with span("page", source=source.name, number=number):
            if known:
                return known, await self._picture_of(source, known)
            try:
                page, picture = await self._read(source, number)
            except _RenderError as error:
                return Page(number=number, flags=["error"], error=str(error)), None
            if with_picture and not picture:
                picture = await self._picture_of(source, page)
            return page, picture

    async def _read(self, source: Source, number: int) -> tuple[Page, Image.Image | None]:
        layer = await self._layer(source, number)
        page = Page(number=number, width=layer.width, height=layer.height, unit="point")
        is_whole = layer.verdict == "trusted" and not any(part.need for part in layer.parts)
        if is_whole or (self.options.text_layer == "only" and layer.width):
            page.rotation = layer.rotation
            take_layer(page, layer)
            return page, None
        if self.options.text_layer != "only":
            await self.runner.get()  # The model's own profile says how finely to render.
        rendering = await self._render(source, number)
        if layer.verdict == "trusted":
            page.rotation = layer.rotation
            picture = _upright(rendering.picture(), layer.rotation)
            await complete_layer(await self.runner.get(), page, layer, picture)
            return page, picture
        page.width, page.height, page.unit = rendering.width, rendering.height, rendering.unit
        picture = rendering.picture()
        del rendering
        if self.options.text_layer == "only":  # An image has no layer.
            page.flags.append("uncovered")
            return page, picture
        return page, await self._read_scan(source, page, layer, picture)

    async def _read_scan(
        self, source: Source, page: Page, layer: PageLayer, picture: Image.Image
    ) -> Image.Image:
        """The model reads the page, except for any words that were printed on top of the scan."""
        stamps = [part.block.box for part in printed_parts(layer)]

        def prepare(picture: Image.Image) -> Image.Image:
            if not layer.parts:
                return picture
            return without(_upright(picture, layer.rotation), stamps, layer.width)

        async def render_at(dpi: float) -> Image.Image:
            return prepare((await self._render(source, page.number, dpi)).picture())

        if not layer.parts:
            return await read_scan(await self.runner.get(), page, picture, render_at)
        page.width, page.height = layer.width, layer.height
        await read_scan(await self.runner.get(), page, prepare(picture), render_at)
        add_stamps(page, layer)
        return _upright(picture, page.rotation)

    async def _layer(self, source: Source, number: int) -> PageLayer:
        mode = self.options.text_layer
        if mode == "never":
            return NO_LAYER
        try:
            return await self.renderer.text_layer(source, number, use_hidden=mode == "only")
        except InvalidRequestError as error:
            if mode == "only":
                raise _RenderError(str(error)) from None
            return NO_LAYER  # The page may still render, and be read as a scan.

    async def _render(self, source: Source, number: int, dpi: float | None = None) -> Rendering:
        profile = self.runner.profile
        try:
            return await self.renderer.render(
                source, number, dpi or profile.dpi, profile.settings.max_pixels
            )
        except InvalidRequestError as error:
            raise _RenderError(str(error)) from None

    async def _picture_of(self, source: Source, page: Page) -> Image.Image | None:
        try:
            return _upright((await self._render(source, page.number)).picture(), page.rotation)
        except _RenderError:
            return None


class _RenderError(InvalidRequestError):
    """A page did not render, which costs only that page. Other errors end the run."""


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
