"""What a font is like, and whether its characters are those that its glyphs show."""

import ctypes
import re
import statistics
import unicodedata
from collections import Counter
from typing import Any, NamedTuple

from pypdfium2 import raw

from inferry.documents.layer.records import UNKNOWN
from inferry.documents.layer.words import Font

_BOLD = re.compile(r"bold|black|heavy|demi|-medi|^(?:cm|sf|ec|lm)(?:ss)?(?:bx|b\d|sx)", re.I)
_ITALIC = re.compile(r"ital|obli|slant|-it\b|^(?:cm|sf|ec)(?:bx)?(?:ti|sl|mi)", re.I)
_MONOSPACED = re.compile(
    r"mono(?!type)|courier|consol|menlo|typewriter|nimbusmon|code|txtt|^(?:cm|sf|ec)(?:sl|i)?tt",
    re.I,
)
_MATHS = re.compile(r"math|^(?:cm(?:mi|b?sy|ex)|ms[ab]m|eu[fsr]m|rsfs|r?[tp]x(?:mi|sy|ex))", re.I)
_EXTENSION = re.compile(r"^(?:cm|tx|px|mt)ex|mathextension", re.I)
_ITALIC_FLAG = 1 << 6
_LONGEST_NAME = 256

_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
# Old TeX fonts name no characters. These are their codes in the encodings OT1 and T1.
_TEX_CODES = {
    **dict(zip(range(11, 16), ("ff", "fi", "fl", "ffi", "ffl"), strict=True)),
    **dict(zip(range(27, 32), ("ff", "fi", "fl", "ffi", "ffl"), strict=True)),
    16: "“",
    17: "”",
    21: "–",
    22: "—",
    136: "•",
}
BRACKET_PIECE = "|"
# The extension font's codes are those of letters. Most others are pieces of tall brackets.
_LARGE_OPERATORS = {
    **dict.fromkeys("bcd", "ˆ"),
    **dict.fromkeys("efg", "˜"),
    **dict.fromkeys("PX", "∑"),
    **dict.fromkeys("QY", "∏"),
    **dict.fromkeys("RZ", "∫"),
    **dict.fromkeys("HI", "∮"),
    **dict.fromkeys("S[", "⋃"),
    **dict.fromkeys("T\\", "⋂"),
    **dict.fromkeys("pqrst", "√"),
    **dict.fromkeys("\x00\x10\x12 0", "("),
    **dict.fromkeys("\x01\x11\x13!1", ")"),
    **dict.fromkeys('\x02\x14h"2', "["),
    **dict.fromkeys("\x03\x15i#3", "]"),
    **dict.fromkeys("\x08\x1an(8", "{"),
    **dict.fromkeys("\x09\x1bo)9", "}"),
}
# The signs of TeX's maths fonts whose names PDFium does not know, by their codes.
_MATHS_SIGNS = {
    re.compile(r"CMB?SY\d*|[tp]xb?sys?"): {
        12: "⊙", 13: "◯", 39: "≃", 48: "′", 54: "\u0338", 55: "↦", 104: "⟨", 105: "⟩", 106: "|",
        107: "‖", 116: "⊔", 117: "⊓",
    },
    re.compile(r"CMMIB?\d*|rn?[tp]xb?mi\d*"): {
        15: "ϵ", 37: "ϱ", 39: "φ", 44: "↪", 45: "↩", 46: "▷", 47: "◁", 63: "⋆", 64: "∂", 96: "ℓ",
    },
    re.compile(r"MSAM\d*"): {38: "≳", 46: "≲", 54: "⩽", 62: "⩾"},
}  # fmt: skip
# Office programs write a list's bullets in the private codes of Symbol and Wingdings.
_PRIVATE_SIGNS = {0xF0B7: "•", 0xF0A7: "▪", 0xF0D8: "➢", 0xF076: "❖", 0xF0FC: "✓", 0xF06C: "●"}
_LINE_END_HYPHENS = (0x2, 0xAD, 0xFFFE)

_SHORT, _TALL, _DESCENDING = "acemnorsuvwxz", "bdhkl", "gpqy"
LEAST_EVIDENCE = 20  # Characters of known shape, before a font can be called garbled.
MOST_MISFITS = 0.25


class Shape(NamedTuple):
    """A glyph's ink above and below its baseline, and its width, in the font's own ems."""

    rise: float
    drop: float
    advance: float


def read_font(handle: Any) -> Font:
    buffer = ctypes.create_string_buffer(_LONGEST_NAME)
    raw.FPDFFont_GetBaseFontName(handle, buffer, _LONGEST_NAME)
    name = buffer.value.decode(errors="replace").rpartition("+")[2]
    flags = max(0, raw.FPDFFont_GetFlags(handle))
    return Font(
        name,
        bold=bool(_BOLD.search(name)),
        italic=bool(_ITALIC.search(name) or flags & _ITALIC_FLAG),
        monospaced=bool(_MONOSPACED.search(name)),
        maths=bool(_MATHS.search(name)),
        embedded=raw.FPDFFont_GetIsEmbedded(handle) != 0,
        extension=bool(_EXTENSION.search(name)),
    )


def spell(code: int, font: Font, is_mapped: bool) -> str:
    """A glyph's text. `is_mapped` is false where the code is only the font's own number."""
    if font.extension and code < 128 and (code < 32 or not is_mapped):
        return _LARGE_OPERATORS.get(chr(code), BRACKET_PIECE)
    if code in _LINE_END_HYPHENS:
        return "-"
    if not is_mapped and not font.name and code in _TEX_CODES:
        return _TEX_CODES[code]
    for family, signs in _MATHS_SIGNS.items():
        if not is_mapped and code in signs and family.fullmatch(font.name):
            return signs[code]
    if known := _LIGATURES.get(code) or _PRIVATE_SIGNS.get(code):
        return known
    if code > 0x10FFFF or (not is_mapped and (font.maths or code > 126)):
        return BRACKET_PIECE if font.extension else UNKNOWN
    letter = chr(code)
    if letter in "\t\n\r" or unicodedata.category(letter) == "Zs":
        return " "
    if unicodedata.category(letter) in ("Cc", "Co", "Cs", "Cn"):
        return BRACKET_PIECE if font.extension else UNKNOWN
    return letter


class FontUse:
    """The glyphs of one font on one page."""

    def __init__(self, font: Font) -> None:
        self.font = font
        self.texts: dict[int, str] = {}  # By PDFium's code.
        self.shapes: dict[str, Shape] = {}
        self.counts: Counter[str] = Counter()

    def scale(self) -> float:
        """What makes its sizes true. A font of bitmaps has no name, and any unit that it likes."""
        advances = [shape.advance for text, shape in self.shapes.items() if text.isalnum()]
        if self.font.name or not advances:
            return 1
        usual = statistics.median(advances)
        return 1 if 0.3 < usual < 1.1 or usual <= 0 else usual / 0.52

    def is_monospaced(self) -> bool:
        """Its name may not tell, but its narrow and wide letters do."""
        narrow = [self.shapes[text].advance for text in "iljt.,:" if text in self.shapes]
        wide = [self.shapes[text].advance for text in "mwnoadu" if text in self.shapes]
        return self.font.monospaced or bool(narrow and wide and min(narrow) > 0.97 * max(wide))

    def is_garbled(self) -> bool:
        """Whether its characters contradict its glyphs, as a `g` does that has no descender.

        This needs no dictionary, so it holds for any language, and for code.
        """
        if self.font.maths or self._has_small_capitals():
            return False
        scale = self.scale()
        judged = misfits = 0
        for text, shape in self.shapes.items():
            fits = _fits(text, Shape(*(each / scale for each in shape)))
            if fits is not None:
                judged += self.counts[text]
                misfits += 0 if fits else self.counts[text]
        accented = sum(count for text, count in self.counts.items() if "\x80" <= text <= "ÿ")
        if accented >= max(LEAST_EVIDENCE, 0.6 * self.counts.total()):
            return True  # No language has so many: it is another alphabet, read as Latin-1.
        return judged >= LEAST_EVIDENCE and misfits > MOST_MISFITS * judged

    def _has_small_capitals(self) -> bool:
        letters = _SHORT + _TALL + _DESCENDING
        rises = [self.shapes[text].rise for text in letters if text in self.shapes]
        return len(rises) > 4 and max(rises) - min(rises) < 0.12 * max(rises)


def _fits(text: str, shape: Shape) -> bool | None:
    """None means that the character has no shape that all fonts agree on."""
    if len(text) != 1 or shape.rise + shape.drop <= 0:
        return None
    if text in _SHORT:
        return 0.28 < shape.rise < 0.63 and shape.drop < 0.1
    if text in _TALL or text in "ABCDEFHIKLMNOPRSTUVWXZ":
        return shape.rise > 0.55 and shape.drop < 0.1
    if text in _DESCENDING:
        return shape.drop > 0.1
    if text in ".,":
        return shape.rise < 0.3
    if "\u3400" <= text <= "\u9fff":
        return shape.advance > 0.75
    return None
