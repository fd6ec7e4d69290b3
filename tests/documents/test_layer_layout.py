"""The blocks that a PDF's own text gives, with no model."""

import random
from collections import Counter

import pytest
from reportlab.lib.utils import simpleSplit
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont

from inferry.documents.records import Merge
from tests.support import pages
from tests.support.layers import HEIGHT, blocks_of, draw, layer_of, outline

ITALIC, BOLD = "Times-Italic", "Helvetica-Bold"


@pytest.mark.parametrize(
    "kind", [pages.full, pages.columns, pages.table, pages.small_print, pages.typewritten]
)
def test_each_block_has_its_text_and_its_box(kind):
    data, (drawn,) = pages.make_pdf(kind)
    blocks = [part.block for part in layer_of(data).parts]
    assert [" ".join(block.text.split()) for block in blocks] == [each.text for each in drawn]
    assert [block.label for block in blocks[:2]] == ["section_header", "text"]
    assert {block.origin for block in blocks} == {"layer"}
    for block, each in zip(blocks, drawn, strict=True):
        assert block.box == pytest.approx(each.box, abs=4)


@pytest.mark.parametrize("across", [False, True])
def test_columns_between_full_paragraphs_in_any_order_of_drawing(across):
    def page(leaf):
        first = leaf.prose(80)
        texts = [leaf.sentences(5) for _ in range(3)]
        lines = [
            (line, 72 + 162 * column, 170 + 13 * row)
            for column, text in enumerate(texts)
            for row, line in enumerate(simpleSplit(text, "Times-Roman", 11, 144))
        ]
        for line in sorted(lines, key=lambda line: line[2]) if across else lines:
            leaf.put(*line)
        leaf.put("Afterword", 72, 400, 14, BOLD)
        return [first, *texts, "Afterword", leaf.prose(412)]

    blocks, texts = blocks_of(page)
    assert [block.text for block in blocks] == texts


def test_headings_lists_code_captions_and_footnotes():
    def page(leaf):
        leaf.put("The Mill", 72, 90, 24, BOLD)
        leaf.put("Water", 72, 130, 16, BOLD)
        leaf.prose(140, 6)
        leaf.put("The sluice", 72, 240, 13, BOLD)
        leaf.lines(["• Open it", "• Wait"], 72, 260)
        leaf.lines(["1. an hour", "2. a day"], 92, 288)
        leaf.canvas.circle(75, HEIGHT - 312.5, 1.8, stroke=0, fill=1)  # As a browser draws it.
        leaf.put("Close it", 84, 316)
        leaf.lines(["if level > 3:", "    gate.open()", "", "log(level)"], 72, 350, 9, "Courier")
        leaf.put("Figure 2: The gate", 72, 420)
        leaf.put("1", leaf.put("It is old.", 72, 450), 446, 7)
        leaf.put("Built in 1790.", leaf.put("1", 72, 677, 6) + 2, 680, 9)

    blocks, _ = blocks_of(page)
    del blocks[2]
    assert [(each.label, each.level, each.number, each.text) for each in blocks] == [
        ("title", None, None, "The Mill"),
        ("section_header", 1, None, "Water"),
        ("section_header", 2, None, "The sluice"),
        ("list_item", 1, None, "Open it"),
        ("list_item", 1, None, "Wait"),
        ("list_item", 2, 1, "an hour"),
        ("list_item", 2, 2, "a day"),
        ("list_item", 1, None, "Close it"),
        ("code", None, None, "if level > 3:\n    gate.open()\n\nlog(level)"),
        ("caption", None, None, "Figure 2: The gate"),
        ("text", None, None, "It is old.$^{1}$"),
        ("footnote", None, None, "$^{1}$ Built in 1790."),
    ]


def test_the_documents_own_words_decide_about_a_hyphen():
    lines = [
        "A well-known miller lived beside the great reser-",
        "voir for years, and he was, as millers go, a well-",
        "known man, who wrote some poems in Anglo-",
        "Saxon.",
    ]
    blocks, _ = blocks_of(lambda leaf: leaf.lines(lines, 72, 200))
    assert [block.text for block in blocks] == [
        "A well-known miller lived beside the great reservoir for years, and he was, as millers "
        "go, a well-known man, who wrote some poems in Anglo-Saxon."
    ]


def test_ligatures_accents_overprint_and_chinese():
    pdfmetrics.registerFont(UnicodeCIDFont("STSong-Light"))
    pdfmetrics.registerFont(pdfmetrics.Font("Ligatures", "Times-Roman", "MacRomanEncoding"))

    def page(leaf):
        leaf.put("ﬁne ﬂour", 72, 200, font="Ligatures")
        end = leaf.put("caf", 72, 240)
        leaf.put("´", end + 0.6, 240)
        leaf.put("e", end, 240)
        leaf.put("Twice", 72, 280)
        leaf.put("Twice", 72.3, 280)
        leaf.lines(["水车在河边转动" * 5, "磨坊很古老"], 72, 320, font="STSong-Light")

    texts = [block.text for block in blocks_of(page)[0]]
    assert texts == ["fine flour", "café", "Twice", "水车在河边转动" * 5 + "磨坊很古老"]


@pytest.mark.parametrize(("font", "space"), [("Times-Roman", 1.7), (ITALIC, 2.2)])
def test_the_hook_of_an_f_hides_no_narrow_space(font, space):
    def page(leaf):  # As TeX does, it places each word and writes no space.
        end = 72
        for word in ["If", "half", "of", "the", "staff", "differ"]:
            end = leaf.put(word, end, 200, 10, font) + space

    assert outline(blocks_of(page)[0]) == [("text", "If half of the staff differ")]


def test_a_capitals_raised_accent_comes_late():
    def page(leaf):
        leaf.put("Emile Zola", 72, 200)
        leaf.put("´", 73.5, 197.3)

    assert outline(blocks_of(page)[0]) == [("text", "Émile Zola")]


@pytest.mark.parametrize(
    ("end", "start", "joined"),
    [
        ("https:", "//mill.example/log", "https://mill.example/log"),
        ("https://www.", "mill.example/log", "https://www.mill.example/log"),
        ("https://mill.", "org today", "https://mill.org today"),
        ("https://mill.example.", "It is long", "https://mill.example. It is long"),
    ],
)
def test_a_web_address_is_whole_again(end, start, joined):
    before = "The keeper's own log of the water in the weir is at"
    blocks, _ = blocks_of(lambda leaf: leaf.lines([f"{before} {end}", start], 72, 200))
    assert outline(blocks) == [("text", f"{before} {joined}")]


def test_a_wide_space_under_a_short_line_is_no_gutter():
    def page(leaf):
        leaf.put("The weir is old and low.", 72, 200)
        leaf.put("Sluices are opened at dawn.", 72, 220)
        leaf.put("The miller and his", 212, 220)
        leaf.put("daughter see to that in every season of the year.", 72, 233)

    assert [block.text for block in blocks_of(page)[0]] == [
        "The weir is old and low.",
        "Sluices are opened at dawn. The miller and his daughter see to that in every season of "
        "the year.",
    ]


def test_the_parts_of_a_journals_page():
    full = "The flow over the weir in a dry summer is found by the keeper from"
    entries = ["[1] A. Miller, Notes on the weir, its sluices and its flow (1990).", "[2] Ibid."]

    def page(leaf):
        leaf.prose(80, 8)
        leaf.put("II. THE WEIR", 72, 200, 10, BOLD)
        leaf.put(full, 72, 220)
        leaf.put("flow(level)", 100, 238, font="Courier")
        leaf.lines(entries, 72, 270)
        leaf.put("* . . . . . . . . . 9", 72, 320)
        leaf.put(" Read to the society.", leaf.put("∗", 72, 680, 9, "Symbol"), 680, 9)

    assert outline(blocks_of(page)[0])[1:] == [
        ("section_header", "II. THE WEIR"),
        ("text", full),
        ("code", "flow(level)"),
        ("text", entries[0]),
        ("text", entries[1]),
        ("text", "* . . . . . . . . . 9"),
        ("footnote", "∗ Read to the society."),
    ]


@pytest.mark.parametrize(
    ("numbers", "size", "label"),
    [("2 3 4", 15, "page_header"), ("2 2 2", 15, "text"), ("ii iii iv", 9, "page_header")],
)
def test_a_header_is_known_by_its_page_number(numbers, size, label):
    def page(number):
        def draw_page(leaf):
            leaf.put("Mill accounts", 72, 50, size)
            leaf.put(number, 500, 50, size)
            leaf.prose(100)

        return draw_page

    data, _ = draw(*map(page, numbers.split()))
    *top, body = (part.block.label for part in layer_of(data, 2).parts)
    assert (set(top), body) == ({label}, "text")


def test_a_large_initial_spaced_letters_and_an_address():
    lines = [
        "he pump house stands at the north end of the reservoir, and its",
        "two pumps run in turn.",
    ]

    def page(leaf):
        leaf.lines(lines, leaf.put("T", 72, 214, 32) + 2, 200)
        leaf.put("NEXT DAY", 72, 260, charSpace=3)
        leaf.lines(["Upper Mill Ltd", "12 Weir Lane", "Ferrytown"], 72, 300)

    texts = [block.text for block in blocks_of(page)[0]]
    assert texts == [
        "T" + " ".join(lines),
        "NEXT DAY",
        "Upper Mill Ltd",
        "12 Weir Lane",
        "Ferrytown",
    ]


def test_running_lines_are_told_from_each_pages_own_text():
    def page(number, total):
        def draw_page(leaf):
            leaf.put("Mill accounts", 72, 50, 9)
            leaf.put(f"Sheet {number}", 500, 50, 9)
            leaf.prose(100)
            leaf.put(f"Total due {total}", 72, 700)
            leaf.put(str(number), 300, 760)

        return draw_page

    data, _ = draw(page(7, 120), page(8, 475), page(9, 38))
    first, second, _, total, last = (part.block for part in layer_of(data, 2).parts)
    assert outline([first, second, total, last]) == [
        ("page_header", "Mill accounts"),
        ("page_header", "Sheet 8"),
        ("text", "Total due 475"),
        ("page_footer", "8"),
    ]


def test_a_grid_gives_merged_and_wrapped_cells():
    def page(leaf):
        for top in (100, 140, 180, 200):
            leaf.rule(72, top, 372, top)
        leaf.rule(172, 120, 372, 120)
        for left in (72, 172, 372):
            leaf.rule(left, 100, left, 200)
        leaf.rule(272, 120, 272, 200)
        rows = [["Field", "Harvest", ""], ["", "Oats", "Rye"], ["Upper", "12", "7"]]
        leaf.cells(rows, (78, 178, 278), 114)
        leaf.put("meadow", 78, 167, 10, "Helvetica")
        leaf.cells([["Lower", "", "9"]], (78, 178, 278), 194)

    (block,), _ = blocks_of(page)
    assert block.table.rows == [
        ["Field", "Harvest", ""],
        ["", "Oats", "Rye"],
        ["Upper meadow", "12", "7"],
        ["Lower", "", "9"],
    ]
    assert block.table.merges == [Merge(0, 0, 2, 1), Merge(0, 1, 1, 2)]
    assert block.table.header_rows == 2


@pytest.mark.parametrize("rules", ["none", "level", "upright"])
def test_a_table_without_a_grid(rules):
    lefts = (78, 190, 300, 410)

    def page(leaf):
        before = leaf.prose(100)
        leaf.cells(pages.CELLS, lefts, 200)
        if rules != "none":
            for top in (186, 206, 286):
                leaf.rule(72, top, 500, top)
        if rules == "upright":
            for left in lefts[1:]:
                leaf.rule(left - 6, 186, left - 6, 286)
        return before, leaf.prose(310)

    (before, table, after), texts = blocks_of(page)
    assert (before.text, after.text) == texts
    assert table.table.rows == pages.CELLS


def test_loosely_justified_lines_are_no_table():
    lines = [
        "Packages at example.org/miller-tools and",
        "some-other.example.org/long/path or so give",
    ]

    def page(leaf):
        for row, line in enumerate(lines):
            room = 260 - leaf.canvas.stringWidth(line, "Times-Roman", 11)
            leaf.put(line, 72, 200 + 13 * row, wordSpace=room / line.count(" "))

    assert outline(blocks_of(page)[0]) == [("text", " ".join(lines))]


def test_maths_is_latex_and_prices_are_not():
    def page(leaf):
        end = leaf.put("For $12 or $3 we measure ", 72, 200)
        end = leaf.put("n", leaf.put("h", end, 200, font=ITALIC), 202.5, 8, ITALIC)
        end = leaf.put(" = ", leaf.put("+1", end, 202.5, 8), 200)
        end = leaf.put("2", leaf.put("α", end, 200, font="Symbol"), 196, 8)
        leaf.put(", on the 3", end, 200)
        end = leaf.put(" = ", leaf.put("y", 260, 250, font=ITALIC), 250)
        width = leaf.put("a + b", end + 1, 243, font=ITALIC) - end + 1
        leaf.rule(end, 247, end + width, 247)
        leaf.put("2", end + width / 2 - 2.75, 258)

    (text, formula), _ = blocks_of(page)
    assert text.text == r"For $12 or $3 we measure $h_{n+1} = \alpha^{2}$, on the 3"
    assert text.maths == [r"h_{n+1} = \alpha^{2}"]
    assert (formula.label, formula.text) == ("formula", r"y = \frac{a + b}{2}")


def test_a_form_with_its_values_boxes_and_notes():
    def page(leaf):
        form = leaf.canvas.acroForm
        for top, label, value in [(100, "Plot", "26C"), (130, "Fault:", "Leak"), (160, "Fee", "")]:
            leaf.put(label, 72, top)
            form.textfield(value=value, x=170, y=HEIGHT - top - 6, width=120, height=20)
        leaf.put("Size", 320, 100)
        form.choice(
            value="Large", options=["Small", "Large"], x=360, y=HEIGHT - 106, width=90, height=20
        )
        for left, label, is_ticked in [(72, "Urgent", True), (200, "Paid", False)]:
            form.checkbox(checked=is_ticked, x=left, y=HEIGHT - 203, size=14)
            leaf.put(label, left + 22, 200)
        for top, label in [(230, "Seen"), (260, "Mended")]:  # As in a form that was printed.
            leaf.canvas.rect(72, HEIGHT - top - 2, 12, 12)
            leaf.put(label, 94, top)
        leaf.rule(74, 222, 82, 230)
        form.textfield(value="Secret", x=72, y=300, annotationFlags="hidden")
        leaf.canvas.textAnnotation("Ask the owner", Rect=(400, 400, 420, 420))
        leaf.canvas.freeTextAnnotation("Approved", "/Helv 10 Tf", Rect=(72, 380, 200, 400))

    assert outline(blocks_of(page)[0]) == [
        ("text", "Plot: 26C"),
        ("text", "Size: Large"),
        ("text", "Fault: Leak"),
        ("text", "Fee"),
        ("checkbox_selected", "Urgent"),
        ("checkbox_unselected", "Paid"),
        ("checkbox_selected", "Seen"),
        ("checkbox_unselected", "Mended"),
        ("comment", "Ask the owner"),
        ("text", "Approved"),
    ]


def test_a_diagram_keeps_its_labels_and_a_watermark_stays_out_of_the_text():
    def page(leaf):
        text = leaf.prose(100, 12)
        leaf.canvas.circle(200, 400, 60)
        leaf.put("Wheel", 185, HEIGHT - 410)
        leaf.put("Axle", 185, HEIGHT - 380)
        leaf.canvas.rotate(40)
        leaf.canvas.setFillGray(0.85)
        leaf.canvas.setFont(BOLD, 40)
        leaf.canvas.drawString(500, 350, "FIRST DRAFT")
        return text

    blocks, text = blocks_of(page)
    assert outline(blocks) == [("text", text), ("picture", "Wheel\nAxle"), ("text", "FIRST DRAFT")]


@pytest.mark.parametrize("seed", range(12))
def test_no_layout_loses_or_adds_a_character(seed):
    """Words of any size stand anywhere, among rules. LaTeX's own commands are in lower case."""
    rng = random.Random(seed)

    def page(leaf):
        written = ""
        for row in rng.sample(range(44), 30):
            left = 20
            while (left := left + rng.choice([0, 3, 3, 3, 12, 60])) < 450:
                word = "".join(rng.choices("ABCDEFGH", k=rng.choice([1, 1, 3, 6])))
                font = rng.choice(["Times-Roman"] * 4 + [ITALIC, BOLD, "Courier"])
                baseline = 40 + 16 * row + rng.choice([0, 0, 0, 0, -4, 2])
                left = leaf.put(word, left, baseline, rng.choice([7, 11, 11, 11, 14]), font)
                written += word
        if seed % 2:
            xs, ys = (sorted(rng.sample(range(20, 600, 20), 4)) for _ in range(2))
            leaf.canvas.setLineWidth(0.3)
            leaf.canvas.grid(xs, ys)
        return written

    data, (written,) = draw(page)
    read = "".join(part.block.text for part in layer_of(data).parts)
    assert Counter(filter(str.isupper, read)) == Counter(written)
