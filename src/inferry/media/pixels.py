"""What the ways of preparing a picture for a vision tower have in common."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.core.chat import Detail

if TYPE_CHECKING:  # A model that only reads text should not wait for Pillow.
    from PIL.Image import Image

Pixels = NDArray[np.uint8]  # [height][width][3]
Channels = float | tuple[float, float, float]
Resampling = Annotated[int, msgspec.Meta(ge=0, le=5)]  # By Pillow's number.
LANCZOS, BICUBIC = 1, 3


class TilePlan(NamedTuple):
    """The sizes through which a picture is resized, and the grid that the last is cut into."""

    sizes: list[tuple[int, int]]
    rows: int = 0  # None at all where one tile holds the picture.
    columns: int = 0


class Preparation(msgspec.Struct, frozen=True, kw_only=True):
    """How a model turns a picture into tiles, each of which its tower encodes alone.

    The fields are those of preprocessor_config.json.
    """

    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    def __post_init__(self) -> None:
        if self.do_normalize and not np.all(self.image_std):
            raise ValueError("image_std must not be zero")

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for a picture, and that a tower's rows replace."""
        raise NotImplementedError

    @property
    def markers(self) -> tuple[str, ...]:
        """The tokens that a tokenizer must have."""
        return (self.placeholder,)

    @property
    def most_tile_pixels(self) -> int:
        raise NotImplementedError

    def plan(self, size: tuple[int, int], detail: Detail) -> TilePlan:
        """How a picture of this size will be cut, which is known before it is decoded."""
        raise NotImplementedError

    def markup(self, cut: TilePlan, token_side: int) -> str:
        """The text that stands for the picture in a prompt, if a token has a square this wide."""
        raise NotImplementedError

    def tiles(self, picture: "Image", cut: TilePlan) -> list[Pixels]:
        raise NotImplementedError

    def normalize(self, pixels: Pixels) -> NDArray[np.float32]:
        """The last axis must be the colour."""
        values = (pixels * (self.rescale_factor if self.do_rescale else 1.0)).astype(np.float32)
        if self.do_normalize:
            values -= np.array(self.image_mean, np.float32)
            values /= np.array(self.image_std, np.float32)
        return values
