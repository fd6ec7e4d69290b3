"""Qwen's preprocessing: a picture keeps its shape, and becomes one tile of whole tokens."""

import math
from typing import TYPE_CHECKING, Annotated

import msgspec
import numpy as np

from inferry.core.chat import Detail
from inferry.core.errors import InvalidRequestError
from inferry.media.pixels import BICUBIC, Channels, Pixels, Preparation, Resampling, TilePlan

if TYPE_CHECKING:
    from PIL.Image import Image

Area = Annotated[int, msgspec.Meta(gt=0, le=2**30)]  # In pixels.
Side = Annotated[int, msgspec.Meta(gt=0, le=2**10)]

LOW_DETAIL_AREA = 512 * 512
LONGEST_RATIO = 200  # Of one side to the other, as in transformers.


class AreaRange(msgspec.Struct, frozen=True):
    """The file calls both areas edges."""

    least: Area = msgspec.field(name="shortest_edge", default=56 * 56)
    most: Area = msgspec.field(name="longest_edge", default=28 * 28 * 1280)


class Resizing(Preparation, frozen=True, kw_only=True):
    """Resizes a picture as little as it can: to multiples of a token's side, within an area.

    A tower takes no other size, so the file's `do_resize` is not followed.
    """

    size: AreaRange | None = None
    min_pixels: Area | None = None  # These older keys overrule `size`.
    max_pixels: Area | None = None
    patch_size: Side = 14
    merge_size: Side = 2
    resample: Resampling = BICUBIC
    image_mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels = (0.26862954, 0.26130258, 0.27577711)

    @property
    def placeholder(self) -> str:
        return "<|image_pad|>"

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def most_tile_pixels(self) -> int:
        return self.max_pixels or (self.size or AreaRange()).most

    def plan(self, size: tuple[int, int], detail: Detail) -> TilePlan:
        if max(size) > LONGEST_RATIO * min(size):
            raise InvalidRequestError(
                f"an image of {size[0]}×{size[1]} is too narrow for this model, which takes one "
                f"that is at most {LONGEST_RATIO} times as long as it is wide; cut it into parts",
                param="messages",
            )
        step = self.token_side
        most = self.most_tile_pixels
        least = self.min_pixels or (self.size or AreaRange()).least
        if detail == "low":
            most = min(most, LOW_DETAIL_AREA)
        if detail in ("low", "original"):
            least = 0

        # Each step is rounded as transformers rounds it.
        area = size[0] * size[1]
        columns, rows = (round(side / step) for side in size)
        if columns * rows * step**2 > most:
            shrinking = math.sqrt(area / most)
            columns, rows = (math.floor(side / shrinking / step) for side in size)
        elif columns * rows * step**2 < least:
            growth = math.sqrt(least / area)
            columns, rows = (math.ceil(side * growth / step) for side in size)
        return TilePlan([(max(1, columns) * step, max(1, rows) * step)])

    def markup(self, cut: TilePlan, token_side: int) -> str:
        """The chat template writes the tokens that open and close it."""
        width, height = cut.sizes[-1]
        return self.placeholder * (width * height // token_side**2)

    def tiles(self, picture: "Image", cut: TilePlan) -> list[Pixels]:
        return [np.asarray(picture.resize(cut.sizes[-1], self.resample))]
