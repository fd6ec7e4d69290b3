"""A page's pictures, cut out of its rendering, so that the Markdown can show them."""

import base64
import io
import math
from collections.abc import Iterator
from pathlib import Path

import msgspec
from PIL import Image

from inferry.documents.records import PICTURE_LABELS, Block, Page
from inferry.system.files import storing, write_atomically


def embed_pictures(page: Page, rendering: Image.Image) -> None:
    """Gives each picture block its image, as a data URI."""
    for _, block in _pictures(page):
        png = _cut_out(block, page, rendering)
        block.image = "data:image/png;base64," + base64.b64encode(png).decode()


class PictureFolder:
    """One document's `NAME.pictures/`, which has a file `page-P-N.png` for each picture."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def lacks_any(self, page: Page) -> bool:
        return not all(self._file(page, place).exists() for place, _ in _pictures(page))

    def save(self, page: Page, rendering: Image.Image) -> None:
        for place, block in _pictures(page):
            with storing(f"the pictures of page {page.number}"):
                self._path.mkdir(exist_ok=True)
            write_atomically(self._file(page, place), _cut_out(block, page, rendering))

    def remove(self, page: Page) -> None:
        for place, _ in _pictures(page):
            self._file(page, place).unlink(missing_ok=True)

    def linked(self, page: Page) -> Page:
        """A copy of the page, whose picture blocks name those of their files that exist."""
        blocks = [msgspec.structs.replace(block) for block in page.blocks]
        page = msgspec.structs.replace(page, blocks=blocks)
        for place, block in _pictures(page):
            file = self._file(page, place)
            if file.exists():
                block.image = f"{self._path.name}/{file.name}"
        return page

    def _file(self, page: Page, place: int) -> Path:
        return self._path / f"page-{page.number}-{place}.png"


def _pictures(page: Page) -> Iterator[tuple[int, Block]]:
    """The pictures that have a box, numbered from 1."""
    return enumerate((each for each in page.blocks if each.label in PICTURE_LABELS and each.box), 1)


def _cut_out(block: Block, page: Page, rendering: Image.Image) -> bytes:
    assert block.box
    left, top, right, bottom = block.box
    left, right = _in_pixels(left / page.width, right / page.width, rendering.width)
    top, bottom = _in_pixels(top / page.height, bottom / page.height, rendering.height)
    file = io.BytesIO()
    rendering.crop((left, top, right, bottom)).save(file, "PNG")
    return file.getvalue()


def _in_pixels(start: float, end: float, size: int) -> tuple[int, int]:
    """From shares of a side to a span of at least one pixel within it."""
    first = min(max(math.floor(start * size), 0), size - 1)
    return first, min(max(math.ceil(end * size), first + 1), size)
