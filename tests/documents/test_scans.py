"""Pages that are only pixels: how they are prepared, checked against their ink, and mended."""

import asyncio
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from reportlab.lib.utils import simpleSplit
from reportlab.pdfgen.canvas import Canvas
from scipy import ndimage

from inferry.batch import Client, Profile
from inferry.documents.scan.marks import patches
from inferry.documents.scan.pictures import read_words_in
from inferry.ocr import Block, Ocr, Page
from tests.support import pages, scans
from tests.support.scans import doctags, element, grainy, printed, read
from tests.support.scripted import ScriptedServer

NOTHING = "<doctag></doctag>"
POSTER = ["HARVEST SUPPER", "Friday at seven, in the barn", "Bring a plate and a fork"]


def texts(blocks):
    return [block.text for block in blocks]


def unplaced(*words):
    return "".join(f"<text>{each}</text>" for each in words)


def otsl(rows):
    return "".join("".join(f"<fcel>{cell}" for cell in row) + "<nl>" for row in rows)


def likeness(a, b):
    """The correlation of the middles of two pictures."""
    middles = [
        np.asarray(each.convert("L").crop((x - 500, y - 300, x + 500, y + 300)).reduce(5)).ravel()
        for each in (a, b)
        for x, y in [(each.width // 2, each.height // 2)]
    ]
    return np.corrcoef(*middles)[0, 1]


def test_patches_are_those_that_scipy_finds():
    mask = np.random.default_rng(0).random((90, 120)) < 0.38
    found = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
    expected = [[x.start, y.start, x.stop, y.stop] for y, x in found]
    assert sorted(patches(mask)[0].tolist()) == sorted(expected)


@pytest.mark.parametrize("kind", [pages.prose, pages.columns, pages.small_print, pages.typewritten])
def test_a_right_reading_costs_one_request_and_has_no_flag(kind):
    picture, blocks = printed(kind)
    page, (asked,) = read(grainy(picture), doctags(blocks))
    assert (page.flags, page.rotation, asked.image.size) == ([], 0, picture.size)


def banded(sheet):
    """White headings on dark bands, shaded rows and underlined text."""
    canvas, top = sheet.canvas, 50
    for height, ground, colour in [(19, 0.2, 1), (24, 0.35, 1), (16, 0.8, 0), (40, 0.1, 1)]:
        canvas.setFillGray(ground)
        canvas.rect(66, pages.HEIGHT - top - height, 480, height, stroke=False, fill=True)
        canvas.setFillGray(colour)
        sheet.write(sheet.sentences(1), 72, top + height / 2 - 6, 468, font="Helvetica-Bold")
        top += height + 20
    canvas.setFillGray(0)
    sheet.write(sheet.sentences(1), 72, top, 468)
    canvas.line(72, pages.HEIGHT - top - 10.5, 400, pages.HEIGHT - top - 10.5)


@pytest.mark.parametrize("lost", range(5))
def test_print_on_bands_and_rules_is_checked(lost):
    picture, blocks = printed(banded)
    page, _ = read(
        picture, doctags(blocks[:lost] + blocks[lost + 1 :]), unplaced(blocks[lost].text)
    )
    assert (texts(page.blocks), page.flags) == (texts(blocks), [])


def test_white_print_on_black_is_checked_too():
    picture, blocks = printed(pages.prose)
    page, _ = read(ImageOps.invert(picture), doctags(blocks[:-1]), NOTHING)
    assert page.flags == ["uncovered"]


@pytest.mark.parametrize("degrees", [90, 180, 270, 2.5, 353, 93])
def test_a_turned_scan_is_read_upright(degrees):
    picture, blocks = printed(pages.prose)
    turned = picture.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    page, (asked,) = read(grainy(turned), unplaced(*texts(blocks)))
    assert page.rotation == pytest.approx(degrees, abs=0.15)
    assert likeness(asked.image, picture) > 0.9
    assert (page.flags, page.width, page.height) == ([], *asked.image.size)


def test_where_the_ink_cannot_tell_which_way_is_up_the_model_does():
    lines = ["KEEP THIS GATE SHUT AT ALL HOURS", "NO DOGS BEYOND THE SECOND FENCE LINE"]
    sign = Image.new("RGB", (1200, 400), "white")
    ImageDraw.Draw(sign).text(
        (300, 100),
        "\n".join(lines),
        "black",
        ImageFont.load_default(20),
        spacing=12,
        align="center",
    )
    page, asked = read(sign.rotate(180), unplaced("EHT"), unplaced(*lines))
    assert (page.rotation, texts(page.blocks), page.flags, page.tries) == (180, lines, [], 2)
    assert asked[1].image.tobytes() == sign.tobytes()


def test_aged_paper_is_blank_until_something_is_written_on_it():
    paper = scans.aged_paper()
    page, _ = read(paper)
    assert (page.blocks, page.flags) == ([], [])
    for colour in ("black", (150, 140, 120)):  # Ink, and pencil.
        numbered = paper.copy()
        ImageDraw.Draw(numbered).text((300, 300), "7", colour, ImageFont.load_default(22))
        assert texts(read(numbered, unplaced("7"))[0].blocks) == ["7"]


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (900, 2), (300, 200)])
def test_pictures_that_are_no_pages_go_to_the_model_as_they_are(size):
    levels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    page, asked = read(Image.fromarray(levels), *[unplaced("Static")] * (size != (1, 1)))
    assert (page.flags, page.rotation) == ([], 0)
    assert all(each.image.size == size for each in asked)


DAMAGE = {
    "a line is lost": lambda text: text[:100] + text[190:],
    "four words are lost": lambda text: " ".join(text.split()[:12] + text.split()[16:]),
    "the end is lost": lambda text: text[:-40],
    "a line is changed": lambda text: f"{text[:100]} so it is said of all who go by{text[135:]}",
    "a sentence is invented": lambda text: f"{text} Nothing of this stands on the page.",
    "the box is empty": lambda text: "",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_block_that_does_not_fit_its_ink_is_read_again(damage):
    picture, blocks = printed(pages.prose)
    wrong = blocks[2]._replace(text=DAMAGE[damage](blocks[2].text))
    page, asked = read(picture, doctags([*blocks[:2], wrong, blocks[3]]), unplaced(blocks[2].text))
    assert (texts(page.blocks), page.flags, page.tries) == (texts(blocks), [], 2)
    assert asked[1].image.width == 4 * asked[1].image.height  # A strip, which costs few tiles.


@pytest.mark.parametrize("again", [NOTHING, unplaced("Something else"), ("<text>The", "loop")])
def test_what_cannot_be_mended_is_kept_and_flagged(again):
    picture, blocks = printed(pages.prose)
    short = [*blocks[:3], blocks[3]._replace(text=blocks[3].text[:150].strip())]
    page, _ = read(picture, doctags(short), again)
    assert (texts(page.blocks), page.flags) == (texts(short), ["uncovered"])


# Each word is about as wide as its twin, and has its tall and hanging letters elsewhere.
PRINTED_LINE = "Only the old pump kept going during that hard dry spell"
LOOKALIKE_LINE = "Upon any lip tomb help think pointy jags ploy yet light"


def long_paragraph(sheet):
    """Its sentences stand far apart, as some typists set them. That makes no columns."""
    text = f"{sheet.sentences(7)} {PRINTED_LINE}. {sheet.sentences(7)}"
    sheet.write(text.replace(". ", ".     "), 72, 60, 468)


@pytest.mark.parametrize("line", [PRINTED_LINE, LOOKALIKE_LINE, ""])
def test_one_wrong_line_among_many_is_flagged_although_the_model_insists(line):
    picture, (block,) = printed(long_paragraph)
    said = block.text.replace(PRINTED_LINE, line)
    is_right = line == PRINTED_LINE
    page, _ = read(grainy(picture), element(block, said), *[unplaced(said)] * (not is_right))
    assert page.flags == ([] if is_right else ["uncovered"])


def test_a_failed_second_request_fails_the_page_so_that_the_next_run_tries_it():
    picture, blocks = printed(pages.prose)
    page, _ = read(picture, doctags(blocks[:3]), ("Gone away", "error"))
    assert (page.flags, page.error, len(page.blocks)) == (["error", "uncovered"], "Gone away", 3)


@pytest.mark.parametrize("lost", range(5))
def test_a_lost_block_returns_to_its_place_in_the_columns(lost):
    picture, blocks = printed(pages.columns)
    others = blocks[:lost] + blocks[lost + 1 :]
    page, _ = read(picture, doctags(others), unplaced(blocks[lost].text))
    assert (texts(page.blocks), page.flags) == (texts(blocks), [])
    assert page.blocks[lost].box == pytest.approx([2 * edge for edge in blocks[lost].box], abs=15)


def test_boxes_that_are_out_of_place_are_no_loss():
    picture, blocks = printed(pages.prose)
    shifted = [each._replace(box=np.add(each.box, (0, 14, 0, 14))) for each in blocks]
    assert read(picture, doctags(shifted))[0].flags == []


def test_a_table_with_no_cells_is_asked_for_as_a_table():
    picture, blocks = printed(pages.table)
    first = doctags(blocks[:2]) + element(blocks[2], "", "otsl") + element(blocks[3])
    page, asked = read(picture, first, f"<otsl>{otsl(pages.CELLS)}</otsl>")
    assert (page.blocks[2].table.rows, page.flags) == (pages.CELLS, [])
    assert asked[1].prompt_type == "table"
    assert read(picture, first, "<otsl></otsl>")[0].flags == ["uncovered"]


def test_a_table_that_lacks_a_row_is_flagged():
    picture, blocks = printed(pages.table)
    rows = otsl(pages.CELLS[:2] + pages.CELLS[3:])
    first = doctags(blocks[:2]) + element(blocks[2], rows, "otsl") + element(blocks[3])
    assert read(picture, first, f"<otsl>{rows}</otsl>")[0].flags == ["uncovered"]


def test_plain_text_is_checked_as_a_whole():
    picture, blocks = printed(pages.columns)
    plain = Profile.load("plain")
    assert read(picture, "\n\n".join(texts(blocks)), profile=plain)[0].flags == []
    assert read(picture, "\n\n".join(texts(blocks[:-1])), profile=plain)[0].flags == ["uncovered"]


def test_columns_that_are_read_line_by_line_are_no_loss():
    picture, blocks = printed(pages.columns)
    lines = [line for text in texts(blocks) for line in simpleSplit(text, "Times-Roman", 11, 222)]
    assert read(picture, "\n".join(lines), profile=Profile.load("plain"))[0].flags == []


def poster(lines=POSTER):
    """A page with a picture in it, whose words are dark on light and light on dark."""
    page = Image.new("RGB", (1000, 1000), "white")
    clouds = np.random.default_rng(0).integers(150, 256, (12, 16, 3), np.uint8)
    page.paste(Image.fromarray(clouds).resize((800, 600), Image.Resampling.BICUBIC), (100, 200))
    draw = ImageDraw.Draw(page)
    draw.polygon([(100, 800), (100, 600), (400, 450), (899, 620), (899, 800)], "darkgreen")
    for text, top, colour in zip(lines, (240, 290, 680), ("navy", "navy", "white"), strict=False):
        draw.text((200, top), text, colour, ImageFont.load_default(22))
    return page.filter(ImageFilter.GaussianBlur(0.5))


def test_the_words_in_a_picture_are_read():
    first = "<picture><loc_50><loc_100><loc_450><loc_400></picture>"
    page, asked = read(poster(), first, unplaced(*POSTER))
    assert [(block.label, block.text) for block in page.blocks] == [("picture", "\n".join(POSTER))]
    assert page.flags == []
    levels = np.asarray(asked[1].image)
    assert (levels == levels[..., :1]).all()  # The model sees black on white, and no picture.
    assert (levels == 255).mean() > 0.95


@pytest.mark.parametrize("lines", [POSTER, []])
def test_a_picture_beside_a_text_layer_costs_a_request_only_if_it_has_words(lines):
    runner = scans.ScriptedRunner([unplaced(*lines)], scans.DOCTAGS)
    page, block = (
        Page(number=1, width=500, height=500),
        Block(label="picture", box=(50, 100, 450, 400)),
    )
    asyncio.run(read_words_in(runner, page, poster(lines), block))
    assert (block.text, page.flags, page.tries) == ("\n".join(lines), [], bool(lines))


@pytest.mark.parametrize("where", ["in a block", "as blocks"])
def test_a_repetition_that_ended_by_itself_is_taken_out_and_flagged(where):
    picture, blocks = printed(pages.prose)
    last = blocks[3]
    if where == "in a block":
        ending = [last._replace(text=last.text + last.text[last.text.rindex(". ") + 1 :] * 2)]
    else:
        ending = [last, last, last._replace(box=np.add(last.box, (0, 60, 0, 60)))]
    page, _ = read(picture, doctags(blocks[:3] + ending))
    assert (texts(page.blocks), page.flags) == (texts(blocks), ["loop"])


def lines_to_copy(sheet):
    top = 60
    for _ in range(8):
        top = sheet.write("I will not leave the gate open again", 72, top, 468)


def test_equal_lines_on_the_page_are_no_loop():
    picture, blocks = printed(lines_to_copy)
    page, _ = read(picture, doctags(blocks))
    assert (len(page.blocks), page.flags) == (8, [])


def card(size, type_size):
    canvas = Canvas(file := io.BytesIO(), size)
    canvas.setFont("Helvetica", type_size)
    for number in range(4):
        canvas.drawString(10, size[1] - 20 - 2 * type_size * number, "Keep the seeds cool and dry.")
    canvas.save()
    return file.getvalue()


@pytest.mark.parametrize(
    ("type_size", "setting", "is_sharper"),
    [(5, "", True), (11, "", False), (5, "dpi = 144", False)],
)
def test_small_type_is_rendered_finer_unless_the_profile_names_a_resolution(
    tmp_path, type_size, setting, is_sharper
):
    (tmp_path / "p.toml").write_text(f'extends = "doctags"\n{setting}')
    reply = "<text><loc_0><loc_0><loc_500><loc_250>" + "Keep the seeds cool and dry. " * 4
    with ScriptedServer(lambda handler: handler.say(reply)) as server:
        reader = Ocr(Client(server.url, profile=tmp_path / "p.toml"))
        (page,) = reader.read(card((600, 240), type_size), text_layer="never").pages
    (asked,) = server.asked
    assert asked.image.width > 2000 if is_sharper else asked.image.width == 1200
    assert (page.width, page.height, page.blocks[0].box) == (600, 240, (0, 0, 600, 120))


def test_a_slip_is_laid_on_a_sheet_and_keeps_its_own_boxes():
    picture, blocks = printed(pages.prose)
    slip = picture.crop((130, 110, 530, 180))  # The heading.
    reply = f"<text><loc_0><loc_0><loc_500><loc_500>{blocks[0].text}</text>"
    page, (asked,) = read(slip, reply)
    assert asked.image.width >= 3 * slip.width
    assert (page.blocks[0].box, page.flags) == ((0, 0, 400, 70), [])
