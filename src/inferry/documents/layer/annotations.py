"""What was typed into a form, and what was written on a page in annotations."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from inferry.documents.layer.extraction import Frame
from inferry.documents.layer.words import Font, Rectangle, Word
from inferry.documents.records import Block

TICKED, UNTICKED = "☒", "☐"
FIELD_SIZE = 10  # Points. A value's own size says nothing about the page's structure.
_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_TICK_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_CHOICE_FIELDS = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
# A pop-up repeats its parent's text, and a link's text only describes it.
_WITHOUT_TEXT = (raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_LINK)


class Annotations:
    """The annotations of one page, sorted by how they are read."""

    def __init__(self, page: pdfium.PdfPage) -> None:
        self.fields: list[Word] = []
        self.notes: list[Block] = []  # Text boxes and comments.
        self.pictures: list[Rectangle] = []  # Stamps and signatures, which only a model can read.
        self._form = page.formenv.raw if page.formenv else None
        frame = Frame(page)
        sheet = Rectangle(0, 0, frame.width, frame.height)
        for index in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation = raw.FPDFPage_GetAnnot(page, index)
            box = raw.FS_RECTF()
            raw.FPDFAnnot_GetRect(annotation, box)
            area = frame.rectangle(box.left, box.bottom, box.right, box.top)
            if sheet.touches(area) and not raw.FPDFAnnot_GetFlags(annotation) & _NOT_SHOWN:
                self._add(annotation, area)
            raw.FPDFPage_CloseAnnot(annotation)

    def _add(self, annotation: Any, area: Rectangle) -> None:
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        if subtype == raw.FPDF_ANNOT_WIDGET:
            if area.width and area.height:
                self._add_field(annotation, area)
            return
        if subtype == raw.FPDF_ANNOT_STAMP:
            self.pictures.append(area)
        text = _entry(annotation, b"Contents")
        if text and subtype not in _WITHOUT_TEXT:
            label = "text" if subtype == raw.FPDF_ANNOT_FREETEXT else "comment"
            self.notes.append(Block(label=label, box=area.box, text=text, origin="layer"))

    def _add_field(self, widget: Any, area: Rectangle) -> None:
        form = self._form
        kind = raw.FPDFAnnot_GetFormFieldType(form, widget) if form else -1
        if kind in _TICK_FIELDS:
            self._add_tick(area, bool(raw.FPDFAnnot_IsChecked(form, widget)))
        elif kind in _CHOICE_FIELDS:
            self._add_value(area, self._choices(widget) or self._value(widget))
        elif kind == raw.FPDF_FORMFIELD_TEXTFIELD:
            if not raw.FPDFAnnot_GetFormFieldFlags(form, widget) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
                self._add_value(area, self._value(widget))
        elif kind == raw.FPDF_FORMFIELD_SIGNATURE:
            if raw.FPDFAnnot_HasKey(widget, b"V"):
                self.pictures.append(area)
        elif kind == -1:  # Merging files often keeps the widgets, and loses the form's index.
            if state := _entry(widget, b"AS"):
                self._add_tick(area, state != "Off")
            else:
                self._add_value(area, _entry(widget, b"V"))

    def _value(self, widget: Any) -> str:
        return _string(partial(raw.FPDFAnnot_GetFormFieldValue, self._form, widget))

    def _choices(self, widget: Any) -> str:
        """The labels of the chosen options, which are what the page shows."""
        return ", ".join(
            _string(partial(raw.FPDFAnnot_GetOptionLabel, self._form, widget, index))
            for index in range(raw.FPDFAnnot_GetOptionCount(self._form, widget))
            if raw.FPDFAnnot_IsOptionSelected(self._form, widget, index)
        )

    def _add_tick(self, area: Rectangle, is_ticked: bool) -> None:
        self.fields.append(tick(area, is_ticked))

    def _add_value(self, area: Rectangle, value: str) -> None:
        if value:
            word = word_in(area, " ".join(value.split()))
            word.kind = "field"
            self.fields.append(word)


def word_in(area: Rectangle, text: str) -> Word:
    """A word on the first line of a box."""
    size = max(1, min(FIELD_SIZE, area.height))
    middle = area.y if area.height < 3 * FIELD_SIZE else area.top + size
    top, bottom = middle - 0.45 * size, middle + 0.45 * size
    return Word(area.left, top, area.right, bottom, text, middle + 0.3 * size, size, Font())


def tick(area: Rectangle, is_ticked: bool) -> Word:
    word = word_in(area, TICKED if is_ticked else UNTICKED)
    word.kind = "tick"
    return word


def _entry(annotation: Any, key: bytes) -> str:
    return _string(partial(raw.FPDFAnnot_GetStringValue, annotation, key))


def _string(get: Callable[[Any, int], int]) -> str:
    """Calls a function of PDFium's that first tells a string's size, and then fills a buffer."""
    size = get(None, 0)
    buffer = ctypes.create_string_buffer(size)
    get(ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    text = buffer.raw[:-2].decode("utf-16-le", errors="replace")
    return "\n".join(text.splitlines()).strip()
