"""A picture as a classifier or a detector takes it, by its preprocessor_config.json."""

from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from inferry.core.errors import CheckpointError, InvalidRequestError, UnsupportedModelError

Side = Annotated[int, msgspec.Meta(gt=0, le=8192)]
Channels = float | tuple[float, float, float]
BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
CROPPED = {"do_center_crop": True, "crop_size": 224}
DETR = IMAGENET | {"size": {"shortest_edge": 800, "longest_edge": 1333}}
# What each of transformers' processors assumes where the file is silent. `square` is whether a
# lone number is both sides, or the shorter.
FAMILIES: dict[str, dict[str, Any]] = {
    "ViT": {"square": True},
    "Siglip": {"square": True, "resample": BICUBIC},
    "DeiT": {"square": True, "size": 256, "resample": BICUBIC} | CROPPED,
    "Beit": {"square": True, "resample": BICUBIC, "crop_size": 224},
    "ConvNext": {"size": 384, "resample": BICUBIC, "crop_pct": 224 / 256},
    "MobileNetV1": {"size": 256} | CROPPED,
    "MobileNetV2": {"size": 256} | CROPPED,
    "Detr": DETR,
    "ConditionalDetr": DETR,
    "DeformableDetr": DETR,
    "RTDetr": {"square": True, "size": 640, "do_normalize": False},
}
UNCROPPED_FROM = 384  # ConvNeXt squeezes a picture whole into a square this large.
MOST_PIXELS = 2**25  # Of a resized picture, which grows with its aspect ratio.


class Size(msgspec.Struct, frozen=True):
    """A target size: either both sides, or bounds on the shorter and the longer."""

    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None


class Preprocessor(msgspec.Struct, frozen=True, kw_only=True):
    """Resizes, crops and normalizes a picture. The fields are those of the file, and `square`."""

    square: bool = False
    do_resize: bool = True
    size: Side | Size = 224
    max_size: Side | None = None
    resample: Image.Resampling = BILINEAR
    crop_pct: Annotated[float, msgspec.Meta(ge=0.1, le=1)] | None = None
    do_center_crop: bool = False
    crop_size: Side | Size = 224
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Preprocessor":
        kind = str(
            config.get("image_processor_type") or config.get("feature_extractor_type") or "ViT"
        )
        family = kind.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
        if family not in FAMILIES:
            raise UnsupportedModelError(
                f"the image processor {kind} needs the torch backend; "
                f"without it, those of {', '.join(FAMILIES)} are supported"
            )
        given = {name: value for name, value in config.items() if value is not None}
        try:
            return msgspec.convert(FAMILIES[family] | given, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"preprocessor_config.json is damaged: {error}") from None

    def apply(self, image: Image.Image) -> NDArray[np.float32]:
        """The model's input, as [channel][row][column]."""
        if self.do_resize:
            image = self._resize(image)
        if self.do_center_crop:
            crop = self.crop_size
            sides = (crop, crop) if isinstance(crop, int) else (crop.width or 1, crop.height or 1)
            image = _crop_centre(image, *sides)
        pixels = np.array(image, np.float32)
        if self.do_rescale:
            pixels *= np.float32(self.rescale_factor)
        if self.do_normalize:
            pixels -= np.array(self.image_mean, np.float32)
            pixels /= np.array(self.image_std, np.float32)
        return np.ascontiguousarray(pixels.transpose(2, 0, 1))

    def _resize(self, image: Image.Image) -> Image.Image:
        size = self.size
        if isinstance(size, int):
            if self.square:
                size = Size(height=size, width=size)
            else:
                size = Size(shortest_edge=size, longest_edge=self.max_size)
        if size.width and size.height:
            return image.resize((size.width, size.height), self.resample)
        side = size.shortest_edge
        if not side:
            raise CheckpointError("preprocessor_config.json has a size with no sides")
        if self.crop_pct is None:
            return self._fit(image, side, size.longest_edge)
        if side >= UNCROPPED_FROM:
            return image.resize((side, side), self.resample)
        return _crop_centre(self._fit(image, int(side / self.crop_pct), None), side, side)

    def _fit(self, image: Image.Image, shortest: int, longest: int | None) -> Image.Image:
        """Makes the short side `shortest`, or less if the long one would then pass `longest`."""
        short, long = sorted(image.size)
        exact_short: float = shortest
        if longest and long / short * shortest > longest:
            exact_short = longest * short / long
        # Both are rounded as transformers rounds them.
        new_short = max(1, round(exact_short))
        new_long = long if round(exact_short) == short else int(exact_short * long / short)
        if new_short * new_long > MOST_PIXELS:
            raise InvalidRequestError(
                f"an image of {image.width}×{image.height} is too narrow: resized for the model, "
                f"it would have more than {MOST_PIXELS:,} pixels"
            )
        size = (new_short, new_long) if image.width < image.height else (new_long, new_short)
        return image.resize(size, self.resample)


def _crop_centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
