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
from inferry.media import file_types
from inferry.system.files import printable

# Pillow knows many more, some of which start other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF")
ANY_IMAGE = f"{', '.join(FORMATS)} or HEIC image"
_TURNED_ON_ITS_SIDE = (5, 6, 7, 8)  # Values of the EXIF orientation.
_SUBFILE_TYPE = 254  # A TIFF tag,
_THUMBNAIL = 1  # and its bit for a frame that is a small copy of another.
_WHITES = (1, 255, 1023, 4095, 65535)

_loading = threading.Lock()  # A caller's image loads lazily, and may be in several requests.

ImageSource = str | os.PathLike[str] | bytes | Image.Image


def trust_our_own_limit() -> None:
    """Turns Pillow's global limit off. Only for our own processes, where `image_pixels` holds."""
    Image.MAX_IMAGE_PIXELS = None
    warnings.filterwarnings("ignore", module="PIL")  # Whatever matters also raises.


def image_input(source: object, detail: Detail = "auto", name: str = "the image") -> ImageInput:
    """An image for a request, from a path, a file's bytes or a PIL image."""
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
    """Turns Pillow's errors within the block into ours, with the image's name."""
    try:
        yield
    except (InferryError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(
            f"{name} is past the limit image_pixels, or Pillow's own: {error}"
        ) from None
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise InvalidRequestError(f"{name} is damaged: {error}") from None


def _open(file: io.BytesIO | Path, name: str, expected: str) -> Image.Image:
    """A file of another kind is refused as what it is."""
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(file, formats=FORMATS)
    with file.open("rb") if isinstance(file, Path) else contextlib.nullcontext(file) as stream:
        stream.seek(0)
        if not file_types.is_heic(stream.read(file_types.HEAD_BYTES)):
            kind = file_types.identify(stream)
            raise InvalidRequestError(f"{name} is {_describe(kind, expected)}")
        stream.seek(0)
    return _open_heic(file, name)


def _describe(kind: file_types.FileType | None, expected: str) -> str:
    if kind is None:
        return f"no {expected}, or is damaged"
    if kind.becomes_a_pdf and expected == ANY_IMAGE:
        return f"{kind.name}, and no {expected}"
    return str(kind)


def _open_heic(file: io.BytesIO | Path, name: str) -> Image.Image:
    """It registers no plugin, since Pillow's plugins are the whole program's."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise InvalidRequestError(
            f"{name} is a HEIC image; save it as a JPEG, or install the heic extra: "
            "pip install 'inferry[heic]'"
        ) from None
    image: Image.Image = HeifImageFile(file)
    return image


class ImageFile:
    """The pictures in one file: every page of a TIFF, and the first frame of anything else.

    Opening reads only headers.
    """

    def __init__(
        self,
        file: io.BytesIO | Path | Image.Image,
        name: str,
        limits: Limits,
        page_limit: str,
        expected: str = ANY_IMAGE,
    ) -> None:
        """`page_limit` names the limit on the number of pages.

        `expected` says what the caller takes, for the error about a file of an unknown kind.
        """
        self._name = name
        self.sizes: list[tuple[int, int]] = []  # Upright.
        self._frames: list[int] = []
        with _reading(name):
            if isinstance(file, Image.Image):
                self._image = file
            else:
                self._image = _open(file, name, expected)
            self._add(0, limits)
            if self._image.format == "TIFF":
                self._add_later_frames(limits, page_limit)

    @classmethod
    def of(cls, image: ImageInput, limits: Limits) -> "ImageFile":
        file: io.BytesIO | Image.Image
        if image.size:
            with _reading(image.name):
                file = Image.frombytes("RGB", image.size, image.data)
        else:
            file = io.BytesIO(image.data)
        return cls(file, image.name, limits, "images")

    def _add_later_frames(self, limits: Limits, page_limit: str) -> None:
        # Enough frames to find one page too many, even if every page has a thumbnail.
        for frame in range(1, getattr(limits, page_limit) * 2 + 2):
            try:
                self._image.seek(frame)
            except EOFError:
                break
            is_thumbnail = self._image.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL
            if not is_thumbnail:
                self._add(frame, limits)
                limits.enforce(page_limit, len(self.sizes), self._name, "pages or more")

    def _add(self, frame: int, limits: Limits) -> None:
        """Takes the image's current frame as a page."""
        image = self._image
        width, height = image.size
        limits.enforce("image_pixels", width * height, self._name, "pixels")
        if width == 0 or height == 0:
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
    """A new, upright 8-bit RGB image. What was transparent lies on white."""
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
    """Scales deep grey to 8 bits. Pillow's own conversion clips, which turns a scan white."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image).astype(np.float32))
    top = float(values.max())
    # No mode says what white is: scanners put 12 bits into 16. Take the least range that fits.
    white = min((level for level in _WHITES if top <= level), default=top)
    transparent = image.info.get("transparency")
    if isinstance(transparent, int):
        values[values == transparent] = white
    values *= 255 / white
    return Image.fromarray(np.rint(values.clip(0, 255, out=values)).astype(np.uint8))
