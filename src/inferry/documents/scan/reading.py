"""Reads a page of which there are only pixels."""

from collections.abc import Awaitable, Callable

from PIL import Image

from inferry.batch.runner import Runner
from inferry.documents.reading import PageReader
from inferry.documents.records import Page

RenderAt = Callable[[float], Awaitable[Image.Image]]  # The same page, at so many dots an inch.


async def read_scan(
    runner: Runner, page: Page, picture: Image.Image, render_at: RenderAt
) -> Image.Image:
    """Fills in the page, and returns the upright picture that its boxes refer to.

    `picture` is the page at the profile's `dpi`.
    """
    await PageReader(runner, page, picture).read()
    return picture
