"""Pages with known text, drawn into PDFs."""

import io
import random
from typing import NamedTuple

import pypdfium2
from PIL import Image, ImageFilter
from reportlab.lib.utils import simpleSplit
from reportlab.pdfgen.canvas import Canvas

WIDTH, HEIGHT = 612, 792
WORDS = [
    [
        "The committee",
        "Our northern office",
        "A second survey",
        "The harbour authority",
        "Each supplier",
        "The night shift",
    ],
    ["reviewed", "postponed", "measured", "approved", "replaced", "described", "questioned"],
    [
        "the annual budget",
        "three damaged bridges",
        "its delivery schedule",
        "the water supply",
        "every open contract",
    ],
    [
        "in early spring",
        "before the audit",
        "after a long debate",
        "during the storm",
        "without further delay",
    ],
]
CELLS = [
    ["Region", "Orders", "Revenue", "Change"],
    ["North", "1204", "88.50", "4.1%"],
    ["South", "987", "61.25", "0.7%"],
    ["East", "2310", "140.00", "9.3%"],
    ["West", "45", "3.75", "2.8%"],
]


class Drawn(NamedTuple):
    text: str
    box: tuple  # Left, top, right, bottom, in points.


class Sheet:
    def __init__(self, canvas, seed):
        self.canvas = canvas
        self.rng = random.Random(seed)
        self.blocks = []

    def sentences(self, count):
        def sentence():
            return " ".join(map(self.rng.choice, WORDS)) + "."

        return " ".join(sentence() for _ in range(count))

    def write(self, text, left, top, width, size=11, font="Times-Roman"):
        """Returns where the next block may begin."""
        lines = simpleSplit(text, font, size, width)
        self.canvas.setFont(font, size)
        for number, line in enumerate(lines):
            self.canvas.drawString(left, HEIGHT - top - size * (0.85 + 1.25 * number), line)
        right = left + max(self.canvas.stringWidth(line) for line in lines)
        bottom = top + size * 1.25 * len(lines)
        self.blocks.append(Drawn(text, (left, top, right, bottom)))
        return bottom + size

    def heading(self, text):
        return self.write(text, 72, 64, 468, 18, "Helvetica-Bold")

    def table(self, top):
        self.canvas.grid(
            [72 + 110 * x for x in range(5)], [HEIGHT - top - 24 * y for y in range(6)]
        )
        for y, row in enumerate(CELLS):
            self.canvas.setFont("Helvetica" if y else "Helvetica-Bold", 11)
            for x, cell in enumerate(row):
                self.canvas.drawString(80 + 110 * x, HEIGHT - top - 16 - 24 * y, cell)
        self.blocks.append(
            Drawn(" ".join(cell for row in CELLS for cell in row), (72, top, 512, top + 120))
        )
        return top + 140


def prose(sheet, size=11, font="Times-Roman", paragraphs=3):
    top = sheet.heading("Quarterly Report")
    for _ in range(paragraphs):
        top = sheet.write(sheet.sentences(4), 72, top, 468, size, font)


def full(sheet):
    prose(sheet, paragraphs=9)


def columns(sheet):
    first = sheet.heading("Notes from the Harbour")
    for left in (72, 318):
        top = first
        for _ in range(2):
            top = sheet.write(sheet.sentences(5), left, top, 222)


def table(sheet):
    top = sheet.write(sheet.sentences(3), 72, sheet.heading("Sales by Region"), 468)
    sheet.write(sheet.sentences(2), 72, sheet.table(top + 10), 468)


def small_print(sheet):
    prose(sheet, 6.5, "Helvetica", 4)


def typewritten(sheet):
    prose(sheet, 10, "Courier")


def blank(sheet):
    pass


def make_pdf(*kinds, seed=0, **options):
    """The file, and each page's blocks."""
    file = io.BytesIO()
    canvas = Canvas(file, (WIDTH, HEIGHT), invariant=True, **options)
    pages = []
    for number, kind in enumerate(kinds):
        sheet = Sheet(canvas, seed + number)
        kind(sheet)
        pages.append(sheet.blocks)
        canvas.showPage()
    canvas.save()
    return file.getvalue(), pages


def picture(kind, seed=0):
    data, (blocks,) = make_pdf(kind, seed=seed)
    return pypdfium2.PdfDocument(data)[0].render(scale=2).to_pil().convert("RGB"), blocks


def scanned(image):
    """Skewed, grey, soft and saved as a JPEG."""
    turned = image.convert("L").rotate(1.8, Image.Resampling.BICUBIC, fillcolor=255)
    dull = turned.point(lambda level: 30 + level * 0.8).filter(ImageFilter.GaussianBlur(0.6))
    dull.save(file := io.BytesIO(), "JPEG", quality=60)
    return Image.open(file).convert("RGB")
