"""Born-digital pages of many kinds, and ways to read them."""

import io

from reportlab.pdfgen.canvas import Canvas

from inferry import Limits
from inferry.documents import rasterizer
from inferry.documents.renderer import Source
from tests.support.pages import HEIGHT, WIDTH, Sheet


class Leaf(Sheet):
    """A page to draw on. Positions are in points from the top left corner."""

    def put(self, text, left, baseline, size=11, font="Times-Roman", **options):
        """Returns where the text ends."""
        self.canvas.setFont(font, size)
        self.canvas.drawString(left, HEIGHT - baseline, text, **options)
        return left + self.canvas.stringWidth(text)

    def lines(self, texts, left, baseline, size=11, font="Times-Roman"):
        for number, text in enumerate(texts):
            self.put(text, left, baseline + 1.25 * size * number, size, font)

    def cells(self, rows, lefts, baseline, step=20):
        for number, row in enumerate(rows):
            for cell, left in zip(row, lefts, strict=True):
                self.put(cell, left, baseline + step * number, 10, "Helvetica")

    def rule(self, left, top, right, bottom):
        self.canvas.line(left, HEIGHT - top, right, HEIGHT - bottom)

    def prose(self, top, count=4, left=72, width=468):
        """A paragraph. Returns its text."""
        text = self.sentences(count)
        self.write(text, left, top, width)
        return text


def draw(*pages, **options):
    """A PDF with a page for each function, and what each function returned."""
    file = io.BytesIO()
    canvas = Canvas(file, (WIDTH, HEIGHT), invariant=True, **options)
    results = []
    for seed, page in enumerate(pages):
        results.append(page(Leaf(canvas, seed)))
        canvas.showPage()
    canvas.save()
    return file.getvalue(), results


def layer_of(data, number=1, use_hidden=False):
    """What the renderer's process would answer, without the cost of starting one."""
    document = rasterizer._open(Source("a.pdf", data=data), Limits())
    return document.text_layer(number, use_hidden)


def blocks_of(page):
    """The blocks of a page that needs no model, and what drawing it returned."""
    data, (result,) = draw(page)
    layer = layer_of(data)
    assert (layer.verdict, [part.need for part in layer.parts if part.need]) == ("trusted", [])
    return [part.block for part in layer.parts], result


def outline(blocks):
    return [(block.label, block.text) for block in blocks]
