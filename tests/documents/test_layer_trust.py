"""When a PDF's own text is believed, what the model is asked, and how its reply is checked."""

import io
import json
import string
from pathlib import Path

import numpy as np
import pypdfium2
import pytest
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import ttfonts
from reportlab.pdfbase.pdfmetrics import registerFont

from inferry import InvalidRequestError
from inferry.batch import Client
from inferry.documents import tables
from inferry.documents.layer import checking
from inferry.documents.records import Block, Merge, Table
from inferry.ocr import Ocr
from tests.support import pages
from tests.support.layers import HEIGHT, WIDTH, blocks_of, draw, layer_of, outline
from tests.support.scripted import ScriptedServer
from tests.support.server import inferry

SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "pages"


def read(data, script, **options):
    """The pages, and the requests that the model got."""
    with ScriptedServer(script) as server:
        document = Ocr(Client(server.url, profile="doctags")).read(data, **options)
    return document.pages, server.asked


def scan(leaf):
    leaf.canvas.drawImage(ImageReader(pages.picture(pages.prose)[0]), 0, 0, WIDTH, HEIGHT)


def scan_with_old_ocr(leaf):
    scan(leaf)
    leaf.put("Quarterly Rep0rt", 72, 80, 18, mode=3)


def test_text_that_the_page_does_not_show_is_left_out():
    def page(leaf):
        canvas = leaf.canvas
        canvas.setCropBox((50, 50, 560, 750))
        text = leaf.prose(100)
        leaf.put("invisible", 72, 110, mode=3)
        leaf.put("cropped", 72, 20)
        leaf.put("beyond", 700, 300)
        leaf.put("redacted", 72, 300)
        canvas.rect(70, HEIGHT - 304, 60, 16, stroke=0, fill=1)
        canvas.setFillGray(1)
        leaf.put("white", 200, 110)
        canvas.setFillGray(0)
        path = canvas.beginPath()
        path.rect(0, 0, 10, 10)
        canvas.clipPath(path, stroke=0)
        leaf.put("clipped", 72, 400)
        return text

    (block,), text = blocks_of(page)
    assert block.text == text
    assert block.box[:2] == pytest.approx((22, 59), abs=1)  # From the crop box's corner.


def test_white_text_on_a_dark_band_is_shown():
    def page(leaf):
        leaf.canvas.rect(60, HEIGHT - 210, 400, 30, fill=1)
        leaf.canvas.setFillGray(1)
        leaf.put("Keep clear of the weir", 72, 200)

    assert outline(blocks_of(page)[0]) == [("text", "Keep clear of the weir")]


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_turned_page_reads_as_the_upright_one(turn):
    data, _ = pages.make_pdf(pages.table)
    document = pypdfium2.PdfDocument(data)
    document[0].set_rotation(turn)
    document.save(file := io.BytesIO())
    upright, turned = layer_of(data), layer_of(file.getvalue())
    assert (turned.rotation, turned.width, turned.parts) == (360 - turn, WIDTH, upright.parts)


@pytest.mark.parametrize("wrong", ["private", "shifted", "none"])
def test_characters_that_are_not_the_glyphs_are_not_believed(monkeypatch, wrong):
    letters = string.ascii_lowercase
    maps = {
        "private": {ord(letter): 0xE000 + ord(letter) for letter in letters},
        "shifted": dict(zip(map(ord, letters), map(ord, letters[3:] + letters[:3]), strict=True)),
        "none": {},
    }
    honest = ttfonts.makeToUnicodeCMap
    monkeypatch.setattr(
        ttfonts,
        "makeToUnicodeCMap",
        lambda name, codes: honest(name, [maps[wrong].get(code, code) for code in codes]),
    )
    registerFont(ttfonts.TTFont("Vera", "Vera.ttf"))
    data, _ = pages.make_pdf(lambda sheet: pages.prose(sheet, font="Vera"))
    assert layer_of(data).verdict == ("trusted" if wrong == "none" else "garbled")


def test_each_mode_takes_its_route():
    def stamped(leaf):
        scan(leaf)
        leaf.put("Exhibit 0417", 400, 760)

    def script(handler):
        handler.say("<doctag><text><loc_50><loc_35><loc_450><loc_200>By the model</text></doctag>")

    def summary(page):
        return {(block.origin, block.text[:16]) for block in page.blocks}

    data, _ = draw(lambda leaf: leaf.put("Printed", 72, 300), scan_with_old_ocr, stamped, id)
    model, printed = ("model", "By the model"), ("layer", "Printed")
    (own, old, stamp, blank), _ = read(data, script)
    assert (summary(own), own.tries, own.flags) == ({printed}, 0, [])
    assert summary(old) == {model}
    assert summary(stamp) == {model, ("layer", "Exhibit 0417")}
    assert (blank.blocks, blank.flags, blank.tries) == ([], [], 0)

    (own, old, stamp, _), asked = read(data, script, text_layer="only")
    assert (asked, summary(own), own.flags) == ([], {printed}, [])
    assert (summary(old), old.flags) == ({("layer", "Quarterly Rep0rt")}, ["low_confidence"])
    assert stamp.flags == ["uncovered"]

    (own,), _ = read(draw(lambda leaf: leaf.prose(70))[0], script, text_layer="never")
    assert summary(own) == {model}


def test_prose_needs_no_model_and_a_password_opens_it(tmp_path):
    data, (drawn,) = pages.make_pdf(pages.prose, encrypt="sluice")
    (tmp_path / "a.pdf").write_bytes(data)
    (tmp_path / "b.pdf").write_bytes(pages.make_pdf(pages.prose)[0])
    (tmp_path / "model").mkdir()  # Loading this would fail.
    command = ("ocr", "a.pdf", "b.pdf", "-o", "out", "-m", "./model", "--password", "sluice")
    done = inferry(*command, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for name in ("a.json", "b.json"):
        (page,) = json.loads((tmp_path / "out" / name).read_text())["pages"]
        assert [block["text"] for block in page["blocks"]] == [each.text for each in drawn]
    with pytest.raises(InvalidRequestError, match="the password is wrong"):
        read(data, id, password="weir")


def test_the_model_sees_only_what_needs_it_and_its_digits_are_corrected():
    def page(leaf):
        text = leaf.prose(100)
        leaf.put("Yield by season", 190, 300, 10, "Helvetica")
        leaf.put("Field", 78, 300, 10, "Helvetica")
        rows = [["", "Oats", "Rye"], ["Upper", "1818", "707"], ["Lower", "3883", "96"]]
        leaf.cells(rows, (78, 190, 245), 320)
        return text

    def script(handler):
        handler.say(
            "<doctag><otsl><ched>Field<ched>Yield by season<lcel><nl><ucel><ched>Oats<ched>Rye<nl>"
            f"<fcel>Upper<fcel>1318<fcel>707<nl>{last_row}</otsl></doctag>"
        )

    data, (text,) = draw(page)
    rows = [["Field", "Yield by season", ""], ["", "Oats", "Rye"], ["Upper", "1818", "707"]]
    rows.append(["Lower", "3883", "96"])
    for last_row, origin, flags in [  # noqa: B007 (the script reads it)
        ("<fcel>Lower<fcel>3833<fcel>96<nl>", "checked", []),
        ("", "layer", ["mismatch"]),
    ]:
        (result,), (asked,) = read(data, script)
        prose, table = result.blocks
        assert (prose.text, table.table.rows) == (text, rows)
        assert (table.origin, result.flags) == (origin, flags)
        assert (Merge(0, 0, 2, 1) in table.table.merges) == (origin == "checked")
        assert asked.image.width > 2 * asked.image.height  # The table alone.


def test_a_matrix_goes_to_the_model_on_a_page_without_its_prose():
    def page(leaf):
        leaf.prose(100)
        end = leaf.put("2", leaf.put("M", 250, 400, font="Times-Italic"), 402.5, 8)
        leaf.put(" = ", end, 400)
        leaf.lines(["3 8", "5 1"], 285, 393.5)

    latex = r"M_2 = \begin{matrix} 3 & 6 \\ 5 & 1 \end{matrix}"
    reply = f"<doctag><formula><loc_200><loc_240><loc_250><loc_260>{latex}</formula></doctag>"
    (result,), (asked,) = read(draw(page)[0], lambda handler: handler.say(reply))
    formula = result.blocks[1]
    assert (formula.text, formula.origin, result.flags) == (latex.replace("6", "8"), "checked", [])
    rows = np.nonzero(np.asarray(asked.image.convert("L")) < 128)[0] / asked.image.height
    assert rows.min() > 0.45


def test_words_in_a_picture_are_read_beside_the_layers():
    poster = pages.picture(pages.prose)[0].crop((120, 110, 520, 180))

    def page(leaf):
        leaf.canvas.drawImage(ImageReader(poster), 72, 400, 300, 52)
        return leaf.prose(100)

    data, (text,) = draw(page)
    reply = "<doctag><text><loc_0><loc_0><loc_500><loc_500>Quarterly Report</text></doctag>"
    (result,), _ = read(data, lambda handler: handler.say(reply))
    assert outline(result.blocks) == [("text", text), ("picture", "Quarterly Report")]
    assert [block.origin for block in result.blocks] == ["layer", "model"]


@pytest.mark.parametrize(
    ("layer", "model", "result"),
    [
        (r"x = ( ) n k (7)", r"x = \binom{n}{k}", r"x = \binom{n}{k} \qquad (7)"),
        (r"\alpha = ( ) n k", r"a = \binom{n}{k}", r"\alpha  = \binom{n}{k}"),
        (r"x = ( ) n k + 1", r"x = \binom{n}{k}", None),
        (r"x = ( ) n k", r"x = \binom{n}{k} + 1", None),
        (r"x = ( ) n k", r"x = \binom{n}{n}", None),
        (r"x = ( ) n k", "", None),
    ],
)
def test_a_formula_must_have_the_layers_characters(layer, model, result):
    block = Block(label="formula", text=layer, origin="layer")
    assert checking.check_formula(block, [Block(label="formula", text=model)]) == bool(result)
    assert (block.text, block.origin) == ((result, "checked") if result else (layer, "layer"))


@pytest.mark.parametrize(
    "model", [[["b", "22"], ["a", "11"]], [["a", "22"], ["b", "11"]], [["a", "11"], ["b", "east"]]]
)
def test_a_table_whose_values_moved_or_changed_is_refused(model):
    table = Table([["a", "11"], ["b", "22"]])
    block = Block(label="table", table=table, text=tables.table_text(table))
    assert not checking.check_table(block, [Block(label="table", table=Table(model))])
    assert block.table == table


def test_the_model_fills_in_unknown_glyphs_and_nothing_else():
    block = Block(label="text", text="The o\ufffdce paid 1818 for \ufffdour.")
    assert checking.check_text(block, [Block(label="text", text="The office paid 1318 for flour.")])
    assert (block.text, block.origin) == ("The office paid 1818 for flour.", "checked")
    block = Block(label="text", text="It costs \ufffd 12 a sack.")
    assert not checking.check_text(block, [Block(label="text", text="It costs 12 a sack.")])
    assert block.text == "It costs \ufffd 12 a sack."


@pytest.mark.skipif(not SAMPLES.exists(), reason="the sample pages are absent")
def test_the_sample_pages():
    def blocks(name, number=1):
        return [part.block for part in layer_of((SAMPLES / name).read_bytes(), number).parts]

    raw = pypdfium2.PdfDocument(SAMPLES / "digits.pdf")[0].get_textpage().get_text_range()
    assert blocks("digits.pdf")[1].table.rows == [line.split() for line in raw.splitlines()[1:]]
    assert outline(blocks("filled-form.pdf"))[1:] == [
        ("text", "Plot: 26C"),
        ("text", "Fault: Leaking standpipe"),
        ("text", "Estimate: 163.80"),
        ("checkbox_selected", "Urgent"),
        ("checkbox_unselected", "Water turned off"),
    ]
    for number in (1, 2):
        labels = [block.label for block in blocks("running-header.pdf", number)]
        assert (
            labels == ["page_header"] * 2 + ["section_header"] + ["text"] * 3 + ["page_footer"] * 2
        )
