"""Passwords, the text layer's switch, pictures, and the kinds of file that OCR takes or names."""

import base64
import io
import json
import os
import sys
import zipfile

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

import inferry as library
from inferry import InvalidRequestError, Limits
from inferry.batch import Client
from inferry.media.images import ImageFile, image_input
from inferry.ocr import Ocr
from tests.support import noise, pages, saved
from tests.support.scripted import ScriptedServer
from tests.support.server import inferry

RED, BLUE = (200, 0, 0), (0, 0, 200)
WITH_PICTURE = (
    "<doctag><page_header><loc_0><loc_0><loc_500><loc_20>Running head</page_header>"
    "<text><loc_0><loc_25><loc_500><loc_250>Above it.</text>"
    "<picture><loc_100><loc_250><loc_400><loc_450></picture></doctag>"
)


def halves():
    image = Image.new("RGB", (128, 64), RED)
    image.paste(BLUE, (64, 0, 128, 64))
    return image


def archive(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as opened:
        for name in names:
            opened.writestr(name, "")
    return file.getvalue()


def heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), **options)
    return file.getvalue()


def decoded(source):
    file = ImageFile.of(image_input(source), Limits())
    picture = file.decode(0)
    assert [picture.size] == file.sizes
    return picture


def says(text):
    return ScriptedServer(lambda handler: handler.say(text))


@pytest.mark.parametrize("save", [heic, lambda image, **more: saved(image, "AVIF", **more)])
def test_avif_and_heic_come_out_upright(save, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "photo").write_bytes(
        save(halves().transpose(Image.Transpose.ROTATE_90), exif=exif.tobytes(), quality=95)
    )
    with says("Words") as server:
        Ocr(Client(server.url, grid=1, min_pixels=1)).convert(tmp_path, tmp_path / "out")
    for picture in (decoded(tmp_path / "photo"), server.asked[0].image.convert("RGB")):
        assert picture.width == 2 * picture.height
        assert np.abs(np.asarray(picture.resize((128, 64)), float) - halves()).mean() < 6
    assert "HEIF" not in Image.OPEN  # The caller's Pillow is as it was.


def test_heic_names_its_extra(monkeypatch):
    data = heic(halves())
    with pytest.raises(InvalidRequestError, match="is damaged"):
        decoded(data[:200])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InvalidRequestError, match=r"is a HEIC image.*inferry\[heic\]"):
        decoded(data)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            archive("[Content_Types].xml", "word/document.xml"),
            "a Word document, and no PNG",
        ),
        (archive("xl/workbook.xml"), "an Excel workbook"),
        (archive("mimetype", "content.xml"), "an OpenDocument file"),
        (archive("a.pdf"), "a ZIP archive; unpack"),
        (archive("word/document.xml")[:30], "a ZIP archive"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b'<?xml version="1.0"?>\n<svg xmlns="">', "an SVG drawing"),
        (b"%PDF-1.7\n", "a PDF, and not an image"),
        (b"\0\0\0\x18ftypmp42", "a video"),
        (saved(halves(), "JPEG2000"), "a JPEG 2000 image"),
        ("Grüße aus Köln".encode(), "a text file"),
    ],
    ids=range(11),
)
def test_another_kind_of_file_is_named_by_its_bytes(data, words):
    with pytest.raises(InvalidRequestError, match=f"the image is {words}"):
        decoded(data)


def test_a_word_document_fails_if_it_is_named_and_is_mentioned_if_it_is_found(tmp_path, caplog):
    (tmp_path / "note.docx").write_bytes(archive("word/document.xml"))
    noise(40, 30).save(tmp_path / "scan.png")
    with says("Words") as server:
        reader = Ocr(Client(server.url))
        (named,) = reader.convert(tmp_path / "note.docx", tmp_path / "out")
        (found,) = reader.convert(tmp_path, tmp_path / "out")
    assert named.error.endswith("note.docx is a Word document; export it as a PDF")
    assert found.error is None
    assert "note.docx is left out, since it is a Word document" in caplog.text


def test_pictures_are_saved_and_linked_without_reading_again(tmp_path):
    page = noise(200, 200)
    page.paste(RED, (40, 100, 160, 180))
    page.save(source := tmp_path / "my scan.png")
    with says(WITH_PICTURE) as server:
        reader = Ocr(Client(server.url, profile="doctags"))
        reader.convert(source, tmp_path)
        assert (tmp_path / "my scan.md").read_text().endswith("Above it.\n\n<!-- picture -->\n")
        asked = len(server.asked)
        for _ in range(2):  # The second run finds no input among the first's pictures.
            (outcome,) = reader.convert(
                tmp_path, tmp_path, pictures=True, boxes=True, keep_headers=True
            )
            assert (outcome.resumed, len(server.asked)) == (1, asked)
        embedded = reader.read(source, pictures=True)
    assert (
        (tmp_path / "my scan.md")
        .read_text()
        .endswith("Running head\n\nAbove it.\n\n![picture](my%20scan.pictures/page-1-1.png)\n")
    )
    block = json.loads((tmp_path / "my scan.json").read_text())["pages"][0]["blocks"][-1]
    file = tmp_path / block["image"]
    assert Image.open(file).getcolors() == [(120 * 80, RED)]
    uri = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()
    assert embedded.markdown.endswith(f"Above it.\n\n![picture]({uri})\n")


def test_a_password_opens_a_pdf_and_is_kept_nowhere(tmp_path):
    data, (drawn,) = pages.make_pdf(pages.prose, encrypt="bootshäuser")
    (source := tmp_path / "locked.pdf").write_bytes(data)
    environment = os.environ | {"INFERRY_PDF_PASSWORD": "bootshäuser", "HF_HUB_OFFLINE": "1"}
    done = inferry(
        "ocr", source, "-o", tmp_path, "-m", "no/model", "--timings", "--json", env=environment
    )
    assert done.returncode == 0, done.stderr
    assert drawn[-1].text in (tmp_path / "locked.md").read_text()
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"bootsh" in each for each in [*written, (done.stdout + done.stderr).encode()])
    with library.Session() as session:
        for wrong in (None, "guess", "guess\0", 7):
            with pytest.raises(InvalidRequestError, match="password") as refusal:
                session.ocr().read(source, password=wrong)
            assert "guess" not in str(refusal.value)


def test_prose_loads_no_model_and_resumes_under_any(tmp_path, seeing, session):
    data, _ = pages.make_pdf(pages.prose, pages.blank)
    (source := tmp_path / "a.pdf").write_bytes(data)
    noise(40, 30).save(tmp_path / "b.png")
    reader = session.ocr(seeing, settings={"max_tokens": 2}, threads=1)
    assert reader.convert(source, tmp_path)[0].resumed == 0
    assert {block.origin for block in reader.read(data).pages[0].blocks} == {"layer"}
    assert not session.status().workers
    with says("Words") as server:
        remote = Ocr(Client(server.url))
        assert remote.convert(source, tmp_path)[0].resumed == 2
        assert not server.asked
        assert remote.convert(source, tmp_path, text_layer="never")[0].resumed == 0
        assert "Words" in (tmp_path / "a.md").read_text()
        assert remote.convert(source, tmp_path)[0].resumed == 2
        assert "Words" not in (tmp_path / "a.md").read_text()
        with pytest.raises(InvalidRequestError, match=r"text_layer.*auto, never, only"):
            remote.read(source, text_layer="always")
