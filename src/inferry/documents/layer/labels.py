"""What each paragraph of a column is, and its block."""

from collections.abc import Iterator

from inferry.documents.layer import prose
from inferry.documents.layer.lines import Line
from inferry.documents.layer.markers import (
    CAPTION,
    FOOTNOTE,
    LEADER,
    MARKER,
    OUTLINE_NUMBER,
    SECTION_NUMBER,
    TICKS,
)
from inferry.documents.layer.paragraphs import Paragraph
from inferry.documents.layer.records import Part
from inferry.documents.layer.survey import HEADING_SIZE, Survey
from inferry.documents.layer.words import Word, around
from inferry.documents.records import Block

LONGEST_HEADING = 200  # Characters.


def text_block(label: str, lines: list[Line], survey: Survey) -> Block:
    text, formulas = prose.write(lines, survey.known_words)
    return Block(label=label, box=around(lines).box, text=text, maths=formulas, origin="layer")


class Labeller:
    """Makes the blocks of one column, in order: a list's levels depend on what came before."""

    def __init__(self, survey: Survey, page_height: float) -> None:
        self._survey = survey
        self._page_height = page_height
        self._list_indents: list[float] = []
        self._in_footnotes = False

    def parts(self, paragraph: Paragraph) -> list[Part]:
        lines = paragraph.lines
        box = around(lines).box
        if paragraph.kind == "code":
            return [
                Part(Block(label="code", box=box, text=prose.write_code(lines), origin="layer"))
            ]
        if paragraph.kind == "form":
            return [Part(self._field(words)) for words in _split_fields(lines[0])]
        block = text_block("text", lines, self._survey)
        self._label(block, lines)
        return [Part(block)]

    def _label(self, block: Block, lines: list[Line]) -> None:
        first = lines[0]
        is_small = first.size < 0.93 * self._survey.body_size
        is_low = first.top > 0.55 * self._page_height
        is_marked = FOOTNOTE.match(block.text) and not LEADER.search(block.text)
        self._in_footnotes = is_small and is_low and bool(is_marked or self._in_footnotes)
        marker = MARKER.match(block.text)
        if CAPTION.match(block.text) and not LEADER.search(block.text):
            block.label = "caption"
        elif self._is_heading(block.text, lines):
            self._make_heading(block, first.size)
        elif self._in_footnotes and (block.text[0] == "∗" or not marker):
            block.label = "footnote"
        elif marker and not LEADER.match(block.text, marker.end()):  # Or it is an index's entry.
            block.label = "list_item"
            block.level = self._list_level(first)
            block.number = int(marker["number"]) if marker["number"] else None
            if marker["bullet"] or (block.number and marker["sign"] == "."):
                block.text = block.text[marker.end() :]
        if block.label != "list_item":
            self._list_indents = [left for left in self._list_indents if left < first.left - 1]

    def _is_heading(self, text: str, lines: list[Line]) -> bool:
        marker = MARKER.match(text)
        if len(text) > LONGEST_HEADING or len(lines) > 3 or (marker and marker["bullet"]):
            return False
        if LEADER.search(text) or not any(map(str.isalpha, text)):
            return False
        *before, last = lines[-1].phrases()
        if before and last.text.isdigit():  # An entry in a table of contents.
            return False
        size = lines[0].size / self._survey.body_size
        is_bold = all(line.share("bold") + line.share("monospaced") > 0.9 for line in lines)
        if size >= HEADING_SIZE:
            return is_bold or len(lines) == 1 or not text.endswith(".")
        # Some journals set their numbered headings a size smaller than the text.
        is_large_enough = size > (0.85 if OUTLINE_NUMBER.match(text) else 0.95)
        return is_bold and is_large_enough and len(lines) <= 2 and not text.endswith(tuple(".,;"))

    def _make_heading(self, block: Block, size: float) -> None:
        survey = self._survey
        if size == survey.title_size:
            block.label = "title"
            return
        block.label = "section_header"
        number = SECTION_NUMBER.match(block.text)
        if number and number[1]:
            block.level = 1 + number[1].count(".")
        else:
            block.level = min(5, 1 + sum(other > 1.04 * size for other in survey.heading_sizes))

    def _list_level(self, line: Line) -> int:
        # Numbers are often set flush right, so their left edges differ a little.
        outer = [left for left in self._list_indents if left < line.left - 0.7 * line.size]
        self._list_indents = [*outer, line.left]
        return len(self._list_indents)

    def _field(self, words: list[Word]) -> Block:
        """A label with its value or its box."""
        block = text_block("text", [Line.of(words)], self._survey)
        ticks = [word for word in words if word.text[0] in TICKS]
        last = words[-1]
        if len(ticks) == 1 and ticks[0] in (words[0], last) and len(block.text) > 1:
            sign = ticks[0].text[0]
            block.label = "checkbox_selected" if TICKS[sign] else "checkbox_unselected"
            block.text = block.text.replace(sign, "", 1).strip()
        elif last.kind == "field" and len(words) > 1 and words[-2].text[-1].isalnum():
            block.text = f"{block.text.removesuffix(last.text).rstrip()}: {last.text}"
        return block


def _split_fields(line: Line) -> Iterator[list[Word]]:
    """A line may have several fields, each with its label."""
    words = line.words
    boxes_lead = words[-1].text[0] not in TICKS  # A box stands before its label, or else after it.
    start = 0
    for index, word in enumerate(words[1:], 1):
        before = words[index - 1]
        is_new = (word if boxes_lead else before).text[0] in TICKS
        if is_new or (before.kind == "field" and word.left - before.right > line.size):
            yield words[start:index]
            start = index
    yield words[start:]
