"""Idefics3's preprocessing: a picture becomes a grid of square tiles, and one tile of the whole."""

import math
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np

from inferry.core.chat import Detail
from inferry.media.pixels import LANCZOS, Pixels, Preparation, Resampling, TilePlan

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_SIDE = 4096
FRAME = "<fake_token_around_image>"
WHOLE = "<global-img>"
IMAGE = "<image>"


class Edge(msgspec.Struct, frozen=True):
    longest_edge: Annotated[int, msgspec.Meta(gt=0, le=2**16)]


class Tiling(Preparation, frozen=True, kw_only=True):
    """Cuts pictures into square tiles of one size."""

    size: Edge = Edge(1456)
    max_image_size: Edge = Edge(364)
    resample: Resampling = LANCZOS
    do_resize: bool = True
    do_image_splitting: bool = True

    @property
    def side(self) -> int:
        return self.max_image_size.longest_edge

    @property
    def placeholder(self) -> str:
        return IMAGE

    @property
    def markers(self) -> tuple[str, ...]:
        return (IMAGE, FRAME)

    @property
    def most_tile_pixels(self) -> int:
        return self.side**2

    def plan(self, size: tuple[int, int], detail: Detail) -> TilePlan:
        side = self.side
        sizes = []
        longest = min(self.size.longest_edge if self.do_resize else max(size), LARGEST_SIDE)
        if detail == "original":
            longest = min(longest, _round_up(max(size), side))
        if longest != max(size) or self.do_resize:
            size = _with_longest(size, longest, step=2, least=1)
            sizes.append(size)
        if detail == "low" or not self.do_image_splitting:
            return TilePlan([*sizes, (side, side)])
        size = _with_longest(size, _round_up(max(size), side), step=side, least=side)
        sizes.append(size)
        if max(size) <= side:
            return TilePlan(sizes)
        width, height = size
        return TilePlan(sizes, rows=height // side, columns=width // side)

    def markup(self, cut: TilePlan, token_side: int) -> str:
        tile = IMAGE * (self.side // token_side) ** 2
        text = ""
        for row in range(1, cut.rows + 1):
            for column in range(1, cut.columns + 1):
                text += f"{FRAME}<row_{row}_col_{column}>{tile}"
            text += "\n"
        if cut.rows:
            text += "\n"
        return f"{text}{FRAME}{WHOLE}{tile}{FRAME}"

    def tiles(self, picture: "Image", cut: TilePlan) -> list[Pixels]:
        """The grid's tiles, row by row, and then the tile of the whole picture."""
        side = self.side
        for size in cut.sizes:
            picture = picture.resize(size, self.resample)
        corners = [(x * side, y * side) for y in range(cut.rows) for x in range(cut.columns)]
        parts = [picture.crop((x, y, x + side, y + side)) for x, y in corners]
        return [np.asarray(part) for part in (*parts, picture.resize((side, side), self.resample))]


def _round_up(value: int, step: int) -> int:
    return math.ceil(value / step) * step


def _with_longest(size: tuple[int, int], longest: int, step: int, least: int) -> tuple[int, int]:
    """The size with its longer side made `longest`.

    The other side follows, rounded as transformers rounds it: down, and then up to a step.
    """
    ratio = size[0] / size[1]
    is_wide = ratio >= 1
    exact = longest / ratio if is_wide else longest * ratio
    other = max(least, _round_up(int(exact), step))
    return (longest, other) if is_wide else (other, longest)
