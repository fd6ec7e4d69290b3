"""However a picture was saved, it decodes to the plain upright copy."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from inferry import InvalidRequestError, Limits
from inferry.media.images import ImageFile, image_input
from tests.support import noise, saved

COLOUR = noise(12, 7)
GREY = COLOUR.convert("L")
INK = GREY.point(lambda level: 255 * (level > 128))  # Black and white.
# What a camera stores for each orientation of EXIF.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def decoded(source):
    pages = ImageFile.of(image_input(source), Limits())
    pictures = [pages.decode(page) for page in range(len(pages.sizes))]
    assert [picture.size for picture in pictures] == pages.sizes
    return [(picture.mode, picture.size, picture.tobytes()) for picture in pictures]


def plain(*images):
    return [("RGB", image.size, image.convert("RGB").tobytes()) for image in images]


def test_a_path_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    COLOUR.save(tmp_path / "~copy.png")
    assert decoded("~copy.png") == decoded("~/~copy.png") == plain(COLOUR)


def on_nothing(mode):
    """Black ink, on black that is transparent."""
    image = Image.new(mode, INK.size)
    image.putalpha(INK.point(lambda level: 255 - level))
    return image


def palette():
    image = Image.frombytes("P", INK.size, INK.point(lambda level: level > 0).tobytes())
    image.putpalette([0] * 6)
    return image


def sixteen_bits(order):
    return Image.fromarray((np.asarray(GREY).astype(int) * 257).astype(f"{order}u2"))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientations(kind, orientation):
    upright = INK.resize((96, 56), Image.Resampling.NEAREST)  # JPEG keeps flat blocks exactly.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright.transpose(STORED[orientation]) if orientation > 1 else upright
    quality = {"quality": 100} if kind == "JPEG" else {}
    assert decoded(saved(stored, kind, exif=exif, lossless=True, **quality)) == plain(upright)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (saved(on_nothing("RGB")), INK),
        (saved(on_nothing("L")), INK),
        (on_nothing("RGB"), INK),
        (saved(palette(), transparency=1), INK),
        (saved(palette(), "GIF", transparency=1, optimize=False), INK),
        (saved(sixteen_bits("<")), GREY),
        (saved(sixteen_bits(">"), "TIFF"), GREY),
        (saved(COLOUR.convert("CMYK"), "TIFF"), COLOUR),
        (saved(INK.convert("1"), "TIFF", compression="group4"), INK),
        (saved(COLOUR, "WEBP", lossless=True), COLOUR),
        (saved(GREY, "GIF", save_all=True, append_images=[INK]), GREY),
        (saved(COLOUR, "BMP"), COLOUR),
    ],
    ids=range(12),
)
def test_modes_and_formats(source, expected):
    assert decoded(source) == plain(expected)


def test_every_page_of_a_tiff():
    pages = [COLOUR, INK.convert("1"), noise(5, 9)]
    assert decoded(saved(pages[0], "TIFF", save_all=True, append_images=pages[1:])) == plain(*pages)


@pytest.mark.parametrize(
    "data", [b"", b"words", saved(noise(99, 99))[:999], saved(COLOUR, "PPM")], ids=range(4)
)
def test_what_is_no_whole_image_is_named(tmp_path, data):
    (tmp_path / "scan.png").write_bytes(data)
    with pytest.raises(InvalidRequestError, match=r"scan\.png is"):
        decoded(tmp_path / "scan.png")
