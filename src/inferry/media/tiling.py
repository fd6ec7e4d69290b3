"""Idefics3's preprocessing: a picture becomes a grid of square tiles, and one tile of the whole."""

import math
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from inferry.core.chat import Detail

Pixels = NDArray[np.uint8]  # [height][width][3]
LARGEST_SIDE = 4096
FRAME = "<fake_token_around_image>"
WHOLE = "<global-img>"
IMAGE = "<image>"


class Edge(msgspec.Struct, frozen=True):
    longest_edge: Annotated[int, msgspec.Meta(gt=0, le=2**16)]


class TilePlan(NamedTuple):
    """The sizes through which a picture is resized, and the grid that the last is cut into."""

    sizes: list[tuple[int, int]]
    rows: int = 0  # None at all where one tile holds the picture.
    columns: int = 0

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + 1

    def markup(self, tokens_per_tile: int) -> str:
        """The text that stands for the picture in a prompt."""
        tile = IMAGE * tokens_per_tile
        text = ""
        for row in range(1, self.rows + 1):
            for column in range(1, self.columns + 1):
                text += f"{FRAME}<row_{row}_col_{column}>{tile}"
            text += "\n"
        if self.rows:
            text += "\n"
        return f"{text}{FRAME}{WHOLE}{tile}{FRAME}"


class Tiling(msgspec.Struct, frozen=True, kw_only=True):
    """How a model cuts pictures into tiles. The fields are those of preprocessor_config.json."""

    size: Edge = Edge(1456)
    max_image_size: Edge = Edge(364)
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] = Image.Resampling.LANCZOS.value
    do_resize: bool = True
    do_image_splitting: bool = True
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5

    @property
    def side(self) -> int:
        return self.max_image_size.longest_edge

    def plan(self, size: tuple[int, int], detail: Detail) -> TilePlan:
        """How a picture of this size will be cut, which is known before it is decoded."""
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

    def tiles(self, picture: Image.Image, cut: TilePlan) -> list[Pixels]:
        """The grid's tiles, row by row, and then the tile of the whole picture."""
        side = self.side
        for size in cut.sizes:
            picture = picture.resize(size, self.resample)
        corners = [(x * side, y * side) for y in range(cut.rows) for x in range(cut.columns)]
        parts = [picture.crop((x, y, x + side, y + side)) for x, y in corners]
        return [np.asarray(part) for part in (*parts, picture.resize((side, side), self.resample))]

    def normalize(self, tile: Pixels) -> NDArray[np.float32]:
        values = (tile * (self.rescale_factor if self.do_rescale else 1.0)).astype(np.float32)
        if self.do_normalize:
            values -= np.array(self.image_mean, np.float32)
            values /= np.array(self.image_std, np.float32)
        return values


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
