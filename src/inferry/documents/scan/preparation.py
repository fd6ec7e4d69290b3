"""Gets a scan ready for the model: sharp enough for its type, level, and the right way up."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from PIL import Image

from inferry.batch.profile import Profile
from inferry.core.errors import InvalidRequestError
from inferry.documents.reading import is_blank
from inferry.documents.records import Page
from inferry.documents.scan import upright
from inferry.documents.scan.blank import is_bare_paper
from inferry.documents.scan.ink import Ink
from inferry.documents.scan.sheets import paper_colour
from inferry.system.spans import span

RenderAt = Callable[[float], Awaitable[Image.Image]]  # The same page, at so many dots an inch.

# In pixels. At 144 dpi, the small letters of 10-point type are 9 or 10 high.
SMALLEST_TYPE = 9
WANTED_TYPE = 13
SMALL_PAGE = 800  # Its longer side. Such a page may have type that is too small to be found.
HIGHEST_DPI = 600
UPSIDE_DOWN = -1.5  # With less evidence than this, a page stays as it is.


class Scan(NamedTuple):
    """A page's picture as it was rendered, and its ink once it has been turned."""

    rendered: Image.Image
    rotation: float  # Degrees clockwise.
    ink: Ink
    uprightness: float  # The evidence that this is the right way up.

    @classmethod
    def of(cls, rendered: Image.Image, rotation: float, ink: Ink | None = None) -> "Scan":
        """`ink` is that of the picture as it was rendered, if it is known."""
        rotation = round(rotation % 360.0, 2)
        if rotation:
            paper = paper_colour(rendered)
            ink = Ink(rendered.rotate(-rotation, Image.Resampling.BICUBIC, True, fillcolor=paper))
        ink = ink or Ink(rendered)
        return cls(rendered, rotation, ink, upright.uprightness(ink))

    def turned_over(self) -> "Scan":
        return Scan.of(self.rendered, self.rotation + 180)


async def prepare(
    page: Page, picture: Image.Image, profile: Profile, render_at: RenderAt
) -> Scan | None:
    """None is a blank page."""
    with span("prepare"):
        scan = await asyncio.to_thread(_examine, picture)
    if scan is None or page.unit != "point" or not profile.leaves_dpi_open():
        return scan
    scale = _wanted_scale(scan.ink)
    has_room = picture.width * picture.height < 0.9 * profile.settings.max_pixels
    if scale == 1 or not has_room:
        return scan
    try:
        sharper = await render_at(min(profile.dpi * scale, HIGHEST_DPI))
    except InvalidRequestError:  # The page that did render is still worth reading.
        return scan
    with span("prepare"):
        return await asyncio.to_thread(_examine, sharper)


def _examine(picture: Image.Image) -> Scan | None:
    if is_blank(picture):
        return None
    ink = Ink(picture)
    rotation = upright.levelling_turn(ink)
    if not rotation and is_bare_paper(ink):
        return None
    scan = Scan.of(picture, rotation, ink)
    if scan.ink.type_height is None:  # A photograph or a drawing stays as it was given.
        return None if rotation and is_bare_paper(ink) else Scan.of(picture, 0, ink)
    # A page that lay on its side is as likely to be upside down now as not.
    was_sideways = round(rotation / 90) % 2
    return scan.turned_over() if scan.uprightness < (0 if was_sideways else UPSIDE_DOWN) else scan


def _wanted_scale(ink: Ink) -> float:
    """By how much to raise the resolution. It follows the smallest type that has a few lines."""
    heights = sorted(line.height for line in ink.lines if line.is_print for _ in line.words)
    if not heights:
        return max(1, SMALL_PAGE / max(ink.picture.size))
    small = heights[len(heights) // 5]
    return WANTED_TYPE / small if small < SMALLEST_TYPE else 1
