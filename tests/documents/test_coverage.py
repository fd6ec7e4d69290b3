"""Whether a text fits its ink where the type is mixed: long tables, formulas and code."""

import random
from functools import cache

import pytest

from inferry.documents.records import Block
from inferry.documents.scan.coverage import Region
from inferry.documents.scan.ink import Ink
from tests.support import pages
from tests.support.scans import grainy, printed

FORMULA, LATEX = "2n + k", "2 n + k"


@cache
def lines_of(kind):
    return Ink(grainy(printed(kind)[0])).lines


def has_wrong_line(kind, rows, maths=()):
    text = "\n".join("\t".join(row) for row in rows).replace(FORMULA, f"${LATEX}$")
    return Region(lines_of(kind), [Block(label="table", text=text, maths=maths)]).has_wrong_line


def rows_of(count):
    rng = random.Random(0)
    return [[rng.choice(words) for words in pages.WORDS[:3]] for _ in range(count)]


def draw_table(sheet, rows, widths):
    top = 30
    for row in rows:
        cells = zip(row, (60, 220, 330), widths, strict=True)
        top = max(sheet.write(cell, left, top, width, 9.5) for cell, left, width in cells) - 6


WITH_FORMULAS = [[*row[:2], f"{row[2]} of {FORMULA}"] for row in rows_of(22)]
WRAPPED = rows_of(20)
for wrapped_row in WRAPPED[2::8]:
    wrapped_row[0] += " and all of the people who work for it in summer"


def table_with_formulas(sheet):
    draw_table(sheet, WITH_FORMULAS, (150, 100, 200))


def table_with_wrapped_cells(sheet):
    draw_table(sheet, WRAPPED, (130, 100, 200))


@pytest.mark.parametrize("copies", [0, 1, 2])
def test_formulas_in_other_rows_hide_no_lost_or_doubled_row(copies):
    rows = WITH_FORMULAS[:6] + [WITH_FORMULAS[6]] * copies + WITH_FORMULAS[7:]
    assert has_wrong_line(table_with_formulas, rows, [LATEX] * len(rows)) == (copies != 1)


def table_with_every_cell_wrapped(sheet):
    draw_table(sheet, WRAPPED[:9], (50, 50, 50))


@pytest.mark.parametrize("copies", [0, 1, 2])
@pytest.mark.parametrize(
    ("kind", "count"), [(table_with_wrapped_cells, 20), (table_with_every_cell_wrapped, 9)]
)
def test_cells_of_several_lines_hide_no_lost_or_doubled_row(kind, count, copies):
    rows = WRAPPED[:6] + [WRAPPED[6]] * copies + WRAPPED[7:count]
    assert has_wrong_line(kind, rows) == (copies != 1)


COUNTS = [[name, *"1011201131"] for name in ("Up", "Down", "Left", "Right", "Out")]


def table_of_digits(sheet):
    for number, (name, *digits) in enumerate(COUNTS):
        sheet.write(name, 60, 40 + 14 * number, 100)
        for place, digit in enumerate(digits):
            sheet.write(digit, 120 + 24 * place, 40 + 14 * number, 20)


@pytest.mark.parametrize("copies", [0, 1, 2])
def test_a_row_of_single_digits_is_no_row_of_specks(copies):
    rows = [COUNTS[0]] * copies + COUNTS[1:]
    assert has_wrong_line(table_of_digits, rows) == (copies != 1)


PROSE_AND_CODE = [
    "Put the package in ",
    "Build-Depends-Indep",
    " and not in ",
    "build-essential",
    " before you run ",
    "get-orig-source",
    " again",
]


def prose_with_code(sheet):
    line = sheet.canvas.beginText(40, pages.HEIGHT - 100)
    for number, piece in enumerate(PROSE_AND_CODE):
        line.setFont("Courier" if number % 2 else "Times-Roman", 10)
        line.textOut(piece)
    sheet.canvas.drawText(line)


def test_wide_typewritten_words_in_prose_are_no_wrong_line():
    assert not has_wrong_line(prose_with_code, [["".join(PROSE_AND_CODE)]])
    assert has_wrong_line(prose_with_code, [["".join(PROSE_AND_CODE[:-3])]])
