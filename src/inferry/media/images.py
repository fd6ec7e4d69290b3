"""Any ordinary image file, as the upright 8-bit RGB picture that a viewer would show."""

import contextlib
import io
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from inferry.core.chat import Detail, ImageInput
from inferry.core.errors import InferryError, InvalidRequestError, LimitError
from inferry.core.limits import Limits
from inferry.core.paths import expand_home
from inferry.system.files import printable

# Pillow knows many more, some of which start other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP")
_TURNED_ON_ITS_SIDE = (5, 6, 7, 8)
_SUBFILE_TYPE, _THUMBNAIL = 254, 1

_loading = threading.Lock()  # A caller's image loads lazily, and may be in several requests.

ImageSource = str | os.PathLike[str] | bytes | Image.Image


def trust_our_own_limit() -> None:
    """For our own processes, where `image_pixels` stands in for Pillow's global limit."""
    Image.MAX_IMAGE_PIXELS = None
    warnings.filterwarnings("ignore", module="PIL")  # Whatever matters also raises.


def image_input(source: object, detail: Detail = "auto", name: str = "the image") -> ImageInput:
    """From a path, a file's bytes or a PIL image."""
    if isinstance(source, Image.Image):
        with _reading(name):
            with _loading:
                source.load()
            picture = to_rgb(source)
        return ImageInput(picture.tobytes(), picture.size, detail, name)
    if isinstance(source, bytes | bytearray | memoryview):
        return ImageInput(bytes(source), None, detail, name)
    if not isinstance(source, str | os.PathLike):
        raise InvalidRequestError(f"{name} must be a path, bytes or a PIL image", param="image")
    try:
        return ImageInput(expand_home(source).read_bytes(), None, detail, printable(source))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequestError(f"cannot read {printable(source)[:300]}: {cause}") from None


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (InferryError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidRequestError(
            f"{name} is no {', '.join(FORMATS)} image, or is damaged"
        ) from None
    except Image.DecompressionBombError as error:
        raise LimitError(
            f"{name} is past the limit image_pixels, or Pillow's own: {error}"
        ) from None
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise InvalidRequestError(f"{name} is damaged: {error}") from None


class Pages:
    """The pictures in one file: every page of a TIFF, and the first frame of anything else.

    Opening reads only headers.
    """

    def __init__(
        self, file: io.BytesIO | Path | Image.Image, name: str, limits: Limits, most: str
    ) -> None:
        """`most` names the limit on the number of pages."""
        self._name = name
        self.sizes: list[tuple[int, int]] = []  # Upright.
        self._frames: list[int] = []
        with _reading(name):
            self._image = image = (
                file if isinstance(file, Image.Image) else Image.open(file, formats=FORMATS)
            )
            self._add(0, limits)
            for frame in range(1, getattr(limits, most) * 2 + 2) if image.format == "TIFF" else ():
                try:
                    image.seek(frame)
                except EOFError:
                    break
                if not image.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL:
                    self._add(frame, limits)
                    limits.enforce(most, len(self.sizes), name, "pages or more")

    @classmethod
    def of(cls, image: ImageInput, limits: Limits) -> "Pages":
        with _reading(image.name):
            file = (
                Image.frombytes("RGB", image.size, image.data)
                if image.size
                else io.BytesIO(image.data)
            )
        return cls(file, image.name, limits, "images")

    def _add(self, frame: int, limits: Limits) -> None:
        image = self._image
        width, height = image.size
        limits.enforce("image_pixels", width * height, self._name, "pixels")
        if not width * height:
            raise InvalidRequestError(f"{self._name} has no pixels")
        # A PNG's own method would decode the whole picture, and a TIFF's size is upright already.
        turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        turned = turn in _TURNED_ON_ITS_SIDE and image.format != "TIFF"
        self.sizes.append((height, width) if turned else (width, height))
        self._frames.append(frame)

    def pixel_shape(self) -> float:
        """A pixel's height over its width, on the page that was last decoded. A fax's is 2."""
        try:
            across, down = map(float, self._image.info["dpi"])
            return across / down if 0.2 < across / down < 5 else 1
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return 1

    def decode(self, page: int) -> Image.Image:
        with _reading(self._name):
            if self._image.format == "TIFF":
                self._image.seek(self._frames[page])
            return to_rgb(self._image)


def to_rgb(image: Image.Image) -> Image.Image:
    """A new image. What is transparent lies on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if not image.has_transparency_data:
        picture = image if image.mode == "RGB" else image.convert("RGB")
    else:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        picture = Image.new("RGB", image.size, "white")
        picture.paste(layer, mask=layer)
    picture.info = {}
    return picture


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image).astype(np.float32))
    top = float(values.max())
    # No mode says what white is: scanners put 12 bits into 16. Take the least range that fits.
    white = next((x for x in (1, 255, 1023, 4095, 65535) if top <= x), top)
    if isinstance(clear := image.info.get("transparency"), int):
        values[values == clear] = white
    values *= 255 / white
    return Image.fromarray(np.rint(values.clip(0, 255, out=values)).astype(np.uint8))
