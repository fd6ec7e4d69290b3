"""Sixty pages with known text: six layouts, each born digital, scanned, turned and skewed."""

import io
import random
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import pypdfium2
from PIL import Image, ImageFilter
from reportlab.lib.utils import simpleSplit
from reportlab.pdfgen.canvas import Canvas

WIDTH, HEIGHT, MARGIN = 612, 792, 72
TEXT_WIDTH = WIDTH - 2 * MARGIN
SCAN_DPI = 200
CONDITIONS = {"digital": 5, "scanned": 2, "turned": 2, "skewed": 1}  # Pages of each layout.
FONTS = ["Times-Roman", "Helvetica"]
PLACES = ["Orchard", "Weir", "Granary", "Quarry", "Ferry", "Meadow", "Kiln", "Lock", "Beacon"]
TOPICS = ["Notes", "Survey", "Accounts", "Repairs", "Inventory", "Minutes"]
# An underscore or a caret puts what follows it below or above the line.
FORMULAS = ["x_1 + x_2", "a^2 + b^2 = c^2", "y_n = k x_n", "E = m c^2", "v_0 + a t", "p_i + q_j"]


class KnownPage(NamedTuple):
    path: Path
    layout: str
    condition: str
    lines: list[str]  # In reading order. A table's row is one line.
    original: bytes  # The born-digital PDF, which a scan was made from.


@cache
def sentences() -> list[str]:
    """Real English, so that no sentence comes twice on a page: that of Python's own help."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    return sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z, ]{45,150}\.(?= )", text)))


class Sheet:
    """A page that is being drawn, from the top down."""

    def __init__(self, canvas: Canvas, seed: int) -> None:
        self.canvas = canvas
        self.rng = random.Random(seed)
        self.font = self.rng.choice(FONTS)
        self.lines: list[str] = []
        self.y = HEIGHT - MARGIN
        self._unused = self.rng.sample(sentences(), 80)

    def serial(self) -> str:
        letters = "".join(self.rng.choices("ACDEFHKMNPRTX", k=2))
        return f"{letters}-{self.rng.randrange(10**4, 10**5)}"

    def amount(self) -> str:
        return f"{self.rng.uniform(1, 9000):.2f}"

    def sentences(self, count: int) -> str:
        chosen = [self._unused.pop() for _ in range(count)]
        if count > 2:  # Figures, which a model cannot guess from their context.
            chosen[1] = f"Order {self.serial()} came to {self.amount()} in all."
        return " ".join(chosen)

    def heading(self) -> None:
        title = f"{self.rng.choice(TOPICS)} of the {self.rng.choice(PLACES)}"
        self.paragraph(title, size=17, font="Helvetica-Bold")

    def paragraph(self, text, left=MARGIN, width=TEXT_WIDTH, size=11.0, font=None) -> None:
        font = font or self.font
        self.canvas.setFont(font, size)
        for line in simpleSplit(text, font, size, width):
            self.y -= 1.25 * size
            self.canvas.drawString(left, self.y, line)
            self.lines.append(line)
        self.y -= 0.8 * size

    def line_with_formula(self, before: str, formula: str, after: str) -> None:
        self.y -= 16
        text = self.canvas.beginText(MARGIN, self.y)
        text.setFont("Times-Roman", 11)
        text.textOut(before)
        for shift, letter in re.findall(r"([_^]?)(.)", formula):
            text.setRise({"": 0, "_": -2.5, "^": 4}[shift])
            text.setFont("Times-Italic" if letter.isalpha() else "Times-Roman", 8 if shift else 11)
            text.textOut(letter)
        text.setRise(0)
        text.setFont("Times-Roman", 11)
        text.textOut(after)
        self.canvas.drawText(text)
        self.lines.append(before + formula + after)
        self.y -= 9


def prose(sheet: Sheet) -> None:
    for _ in range(9):
        sheet.paragraph(sheet.sentences(sheet.rng.randint(3, 5)))


def columns(sheet: Sheet) -> None:
    count, gap, top = sheet.rng.choice([2, 2, 3]), 22, sheet.y
    width = (TEXT_WIDTH - gap * (count - 1)) / count
    for column in range(count):
        sheet.y = top
        for _ in range(6 // count):
            sheet.paragraph(sheet.sentences(4), MARGIN + column * (width + gap), width, 10)


def table(sheet: Sheet) -> None:
    sheet.paragraph(sheet.sentences(3))
    rng, canvas = sheet.rng, sheet.canvas
    count = rng.randint(4, 6)
    rows = [["Site", "Serial", "Cost", "Units", "Paid", "Year"][:count]]
    for place in rng.sample(PLACES, rng.randint(5, 8)):
        units, year = str(rng.randrange(1, 900)), str(rng.randrange(1950, 2020))
        rows.append([place, sheet.serial(), sheet.amount(), units, sheet.amount(), year][:count])
    edges = [MARGIN + TEXT_WIDTH * column / count for column in range(count + 1)]
    rules = [sheet.y - 8 - 21 * row for row in range(len(rows) + 1)]
    if rng.random() < 0.5:
        canvas.grid(edges, rules)
    else:  # As in books: rules around the header and at the end.
        canvas.lines([(edges[0], y, edges[-1], y) for y in (rules[0], rules[1], rules[-1])])
    for row, top in zip(rows, rules, strict=False):
        canvas.setFont("Helvetica-Bold" if row is rows[0] else "Helvetica", 10)
        for cell, left in zip(row, edges, strict=False):
            canvas.drawString(left + 6, top - 14, cell)
        sheet.lines.append(" ".join(row))
    sheet.y = rules[-1] - 16
    sheet.paragraph(sheet.sentences(3))


def maths(sheet: Sheet) -> None:
    sheet.font = "Times-Roman"
    sheet.paragraph(sheet.sentences(3))
    for formula, place in zip(sheet.rng.sample(FORMULAS, 4), PLACES, strict=False):
        before = f"At the {place.lower()}, the surveyor takes "
        sheet.line_with_formula(before, formula, " as the rule for every later reading.")
    sheet.paragraph(sheet.sentences(3))


def form(sheet: Sheet) -> None:
    sheet.paragraph(sheet.sentences(3))
    values = {
        "Site": sheet.rng.choice(PLACES),
        "Reference": sheet.serial(),
        "Estimate": sheet.amount(),
        "Filed under": sheet.rng.choice(TOPICS),
        "Deposit": sheet.amount(),
    }
    for label, value in values.items():
        sheet.y -= 30
        sheet.canvas.setFont("Helvetica", 11)
        sheet.canvas.drawString(MARGIN, sheet.y, f"{label}:")
        box = {"x": MARGIN + 80, "y": sheet.y - 6, "width": 200, "height": 20}
        sheet.canvas.acroForm.textfield(name=label, value=value, fontSize=11, **box)
        sheet.lines.append(f"{label}: {value}")
    sheet.y -= 24
    sheet.paragraph(sheet.sentences(2))


def small_print(sheet: Sheet) -> None:
    size = sheet.rng.choice([6.0, 6.5, 7.0])
    for _ in range(5):
        sheet.paragraph(sheet.sentences(5), size=size)


LAYOUTS = [prose, columns, table, maths, form, small_print]


def scan(pdf: bytes | Path, condition: str, seed: int, number: int = 1) -> bytes:
    """A PDF of one grey, soft and grainy JPEG, as an office scanner makes."""
    document = pypdfium2.PdfDocument(pdf)
    document.init_forms()
    picture = document[number - 1].render(scale=SCAN_DPI / 72).to_pil().convert("L")
    rng = np.random.default_rng(seed)
    if condition == "skewed":
        angle = rng.choice([-1, 1]) * rng.uniform(1, 4)
        picture = picture.rotate(angle, Image.Resampling.BICUBIC, fillcolor=255)
    if condition == "turned":
        picture = picture.rotate(90 * (1 + seed % 3), expand=True)
    levels = 25 + 0.85 * np.asarray(picture.filter(ImageFilter.GaussianBlur(0.6)))
    levels += rng.normal(0, 4, levels.shape)
    file = io.BytesIO()
    Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(
        file, "PDF", resolution=SCAN_DPI, quality=60, creationDate=None, modDate=None
    )
    return file.getvalue()


def write(folder: Path, seed: int = 0) -> Iterator[KnownPage]:
    """Writes each page as a PDF of its own. The same seed gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    seed *= 1000
    for layout in LAYOUTS:
        for condition, count in CONDITIONS.items():
            for number in range(1, count + 1):
                seed += 1
                file = io.BytesIO()
                sheet = Sheet(Canvas(file, (WIDTH, HEIGHT), invariant=True), seed)
                sheet.heading()
                layout(sheet)
                sheet.canvas.save()
                pdf = file.getvalue()
                path = folder / f"{layout.__name__}-{condition}-{number}.pdf"
                path.write_bytes(pdf if condition == "digital" else scan(pdf, condition, seed))
                yield KnownPage(path, layout.__name__, condition, sheet.lines, pdf)
