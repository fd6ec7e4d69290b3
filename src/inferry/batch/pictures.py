"""Scaling and encoding an item's image."""

import base64
import io
import math

from PIL import Image

from inferry.batch.profile import Settings
from inferry.core.errors import InvalidRequestError
from inferry.core.limits import Limits
from inferry.media import images
from inferry.system.spans import span

LARGEST_JPEG_SIDE = 65500


def fitted_size(size: tuple[int, int], settings: Settings) -> tuple[int, int]:
    """The nearest size on the grid whose area is within bounds."""
    grid = settings.grid
    # From here on, sides and areas are counted in squares of the grid.
    least_area = math.ceil(settings.min_pixels / grid**2)
    most_area = settings.max_pixels // grid**2
    short = max(1, round(min(size) / grid))
    long = max(1, round(max(size) / grid))
    ratio = max(size) / min(size)
    if short * long > most_area:
        short = max(1, math.floor(math.sqrt(most_area / ratio)))
        long = min(most_area // short, math.floor(math.sqrt(most_area * ratio)))
    elif short * long < least_area:
        short = math.ceil(math.sqrt(least_area / ratio))
        long = min(max(1, most_area // short), math.ceil(math.sqrt(least_area * ratio)))
    width, height = size
    return (long * grid, short * grid) if width >= height else (short * grid, long * grid)


def scale(source: images.ImageSource, settings: Settings) -> Image.Image:
    with span("scale") as attributes:
        image = images.image_input(source)
        pages = images.ImageFile.of(image, Limits())
        if len(pages.sizes) > 1:
            raise InvalidRequestError(
                f"{image.name} has {len(pages.sizes)} pages; make each an item"
            )
        picture = pages.decode(0)
        size = fitted_size(picture.size, settings)
        attributes["size"] = size
        return picture.resize(size, Image.Resampling.LANCZOS)


def data_uri(picture: Image.Image, settings: Settings) -> str:
    kind = settings.image_format if max(picture.size) <= LARGEST_JPEG_SIDE else "png"
    with span("encode", format=kind) as attributes:
        options = {"quality": settings.jpeg_quality, "subsampling": 0} if kind == "jpeg" else {}
        file = io.BytesIO()
        picture.save(file, kind, **options)
        attributes["bytes"] = file.tell()
        return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
