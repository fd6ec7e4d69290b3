"""One page's text layer, from PDFium's page to blocks in reading order, with a verdict on it."""

import functools
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise

import pypdfium2 as pdfium
from msgspec.structs import replace

from inferry.documents.layer import prose
from inferry.documents.layer.annotations import Annotations
from inferry.documents.layer.cells import aligned_tables
from inferry.documents.layer.columns import split_columns
from inferry.documents.layer.extraction import read_words, turn_upright
from inferry.documents.layer.formulas import displayed_formulas
from inferry.documents.layer.graphics import Graphics, picture_part, read_graphics
from inferry.documents.layer.ink import Ink
from inferry.documents.layer.labels import Labeller, text_block
from inferry.documents.layer.lines import Line, make_lines, shrink_drop_caps
from inferry.documents.layer.paragraphs import Paragraphs
from inferry.documents.layer.records import UNKNOWN, PageLayer, Part, Verdict
from inferry.documents.layer.survey import Sheet, Survey, find_margins, sample_pages, survey
from inferry.documents.layer.words import (
    Inset,
    Rectangle,
    Word,
    around,
    count_letters,
    inset,
    usual_size,
)

MOST_UNKNOWN = 0.2  # Of a page's characters. With more, the layer is no help.
FEWEST_LETTERS = 200  # With fewer, a page that is mostly a picture is a scan with a stamp on it.
LEAST_HIDDEN = 0.5  # Of a page's characters, for the hidden ones to be its text.
REMEMBERED_PAGES = 12


class LayerReader:
    """Reads the text layers of one PDF's pages."""

    def __init__(self, load_page: Callable[[int], pdfium.PdfPage], count: int) -> None:
        self._load_page = load_page
        self._count = count
        self._words = functools.lru_cache(REMEMBERED_PAGES)(self._extract)

    def _extract(self, number: int) -> tuple[list[Word], int, float]:
        """The page's words once it is upright, the turn that makes it so, and its height then."""
        page = self._load_page(number)
        stored = page.get_rotation()
        try:
            words = read_words(page)
            if turn := turn_upright(words):
                page.set_rotation((stored + turn) % 360)
                words = read_words(page)
            return words, turn, page.get_height()
        finally:
            _close(page, stored)

    def _sheet(self, number: int) -> Sheet | None:
        """Another page, whose damage is not this page's concern."""
        if not 1 <= number <= self._count:
            return None
        try:
            words, _, height = self._words(number)
        except pdfium.PdfiumError:
            return None
        return Sheet([word for word in words if not word.angle], height)

    @functools.cached_property
    def _survey(self) -> Survey:
        return survey([self._sheet(number) or Sheet([], 0) for number in sample_pages(self._count)])

    def read(self, number: int, use_hidden: bool) -> PageLayer:
        """With `use_hidden`, a page whose text is invisible is laid out from that text."""
        words, turn, _ = self._words(number)
        page = self._load_page(number)
        stored = page.get_rotation()
        try:
            if turn:
                page.set_rotation((stored + turn) % 360)
            sheet = Rectangle(0, 0, *page.get_size())
            annotations, ink = Annotations(page), Ink(page)
        finally:
            _close(page, stored)
        shown = [word for word in words if ink.shows(word)]
        verdict = _judge(words, shown, ink, sheet, bool(annotations.fields))
        if verdict == "invisible" and use_hidden:
            parts = self._lay_out(number, Graphics(words, [], []), sheet, self._survey_for(words))
        elif verdict == "garbled" and not use_hidden:
            parts = []
        elif verdict in ("scan", "invisible"):
            stamps = Graphics(shown + annotations.fields, [], [])
            parts = self._lay_out(number, stamps, sheet, self._survey_for(shown))
        else:
            parts = self._read_trusted(number, shown, annotations, ink, sheet)
        parts += [Part(note, is_overlay=note.label == "comment") for note in annotations.notes]
        for part in parts:
            if UNKNOWN in part.block.text:
                part.need = part.need or "text"
        return PageLayer(verdict, parts, round(sheet.width, 2), round(sheet.height, 2), turn)

    def _survey_for(self, words: list[Word]) -> Survey:
        """The document's survey, with what this page adds."""
        if not words:
            return survey([Sheet([], 0)])
        whole = self._survey
        printed = [word for word in words if not word.font.monospaced]
        # A letter among pages of small print is not all headings.
        own_size = usual_size(printed) if count_letters(printed) > 400 else 0
        known = whole.known_words | prose.vocabulary(words)
        return whole._replace(body_size=max(whole.body_size, own_size), known_words=known)

    def _read_trusted(
        self, number: int, words: list[Word], annotations: Annotations, ink: Ink, sheet: Rectangle
    ) -> list[Part]:
        facts = self._survey_for(words)
        fields = [field for field in annotations.fields if not _is_printed(field, words)]
        slanted = [word for word in words if word.angle % 90]  # As a watermark is.
        square = [word for word in words if not word.angle % 90]
        graphics = read_graphics(ink, square + fields, sheet, facts.known_words)
        graphics.words.extend(slanted)
        unspelled = [area for area in ink.unspelled(words) if min(area.width, area.height) > 5]
        unread = annotations.pictures + ([around(unspelled)] if len(unspelled) > 2 else [])
        graphics.backdrops.extend(inset(area, picture_part(needs_model=True)) for area in unread)
        return self._lay_out(number, graphics, sheet, facts)

    def _lay_out(
        self, number: int, graphics: Graphics, sheet: Rectangle, facts: Survey
    ) -> list[Part]:
        upright = [word for word in graphics.words if not word.angle]
        margins = find_margins(
            Sheet([word for word in upright if word.kind == "text"], sheet.height),
            facts.body_size,
            lambda step: self._sheet(number + step),
            is_alone=self._count == 1,
        )
        in_margins = {word for line in margins.header + margins.footer for word in line.words}
        body = _attach_fields([word for word in upright if word not in in_margins])
        body = shrink_drop_caps(body, facts.body_size)
        parts = [
            part
            for column in split_columns([*body, *graphics.insets])
            for part in _read_column(column, facts, sheet.height)
        ]
        parts.sort(key=lambda part: part.block.label == "footnote")
        parts += [replace(backdrop.part, is_overlay=True) for backdrop in graphics.backdrops]
        parts += [
            Part(text_block("text", [Line.of([word])], facts), is_overlay=word.angle % 90 != 0)
            for word in graphics.words
            if word.angle
        ]

        def running(label: str, lines: list[Line]) -> list[Part]:
            phrases = (phrase for line in lines for phrase in line.phrases())
            return [Part(text_block(label, [phrase], facts)) for phrase in phrases]

        header, footer = margins
        return [*running("page_header", header), *parts, *running("page_footer", footer)]


def _close(page: pdfium.PdfPage, rotation: int) -> None:
    """A turn would otherwise stay in the open document."""
    if page.get_rotation() != rotation:
        page.set_rotation(rotation)
    page.close()


def _judge(
    words: list[Word], shown: list[Word], ink: Ink, sheet: Rectangle, has_fields: bool
) -> Verdict:
    letters, all_letters = count_letters(shown), count_letters(words)
    pictured = sum(each.width * each.height for each in ink.images if not ink.is_flat(each))
    is_pictured = pictured > 0.5 * sheet.width * sheet.height
    is_bare = not (letters or has_fields or ink.is_flat(sheet))
    if is_pictured or is_bare:
        if all_letters - letters > LEAST_HIDDEN * all_letters:
            return "invisible"
        if letters < FEWEST_LETTERS:
            return "scan"
    unknown = sum(word.text.count(UNKNOWN) for word in shown)
    if unknown > MOST_UNKNOWN * letters or _is_written_downwards(shown):
        return "garbled"
    return "trusted"


def _is_written_downwards(words: list[Word]) -> bool:
    """In vertical Chinese or Japanese, each character is a word below the one before."""
    stacked = sum(
        len(b.text) == 1 and b.text >= "\u3000" and abs(b.x - a.x) < 0.3 * a.size < b.y - a.y
        for a, b in pairwise(words)
    )
    return stacked > 0.5 * count_letters(words) > 5


def _is_printed(field: Word, words: list[Word]) -> bool:
    """Some programs print a field's value on the page, and keep the field as well."""
    under = "".join(word.text for word in words if field.holds(word, 2))
    return under == field.text.replace(" ", "")


def _attach_fields(words: list[Word]) -> list[Word]:
    """Stretches each field back to its label, so that no gutter comes between the two."""
    for field in words:
        if field.kind not in ("field", "tick"):
            continue
        row = [word for word in words if word is not field and word.top < field.y < word.bottom]
        before = max((w for w in row if w.x < field.left), key=lambda w: w.right, default=None)
        after = min((w for w in row if w.x > field.right), key=lambda w: w.left, default=None)
        label = before
        if field.kind == "tick" and after and after.left - field.right < 2 * after.size:
            label = after
        if label and label.kind == "text" and not (after and after.kind == field.kind):
            field.order, field.baseline = label.order, label.baseline
            field.left = min(field.left, label.right + 1)
    return words


def _read_column(items: list[Word | Inset], facts: Survey, page_height: float) -> Iterator[Part]:
    lines = make_lines([item for item in items if isinstance(item, Word)])
    insets = [item for item in items if isinstance(item, Inset)]
    labeller = Labeller(facts, page_height)
    flow: list[Line | Inset] = [*insets]
    for _, group in groupby(displayed_formulas(lines, facts.body_size), type):
        run = list(group)
        flow += [item for item in run if isinstance(item, Inset)]
        text = [item for item in run if isinstance(item, Line)]
        flow += aligned_tables(text, facts.known_words, facts.is_typewritten)
    flow.sort(key=lambda item: (item.baseline if isinstance(item, Line) else item.y, item.left))
    for _, group in groupby(flow, type):
        run = list(group)
        yield from (item.part for item in run if isinstance(item, Inset))
        if run_lines := [item for item in run if isinstance(item, Line)]:
            for paragraph in Paragraphs(run_lines, around(lines), facts):
                yield from labeller.parts(paragraph)
