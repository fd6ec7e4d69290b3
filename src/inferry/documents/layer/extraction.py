"""From PDFium's characters to words."""

import ctypes
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from inferry.documents.layer.fonts import BRACKET_PIECE, FontUse, Shape, read_font, spell
from inferry.documents.layer.records import UNKNOWN
from inferry.documents.layer.words import ASCENT, DESCENT, Font, Rectangle, Word, around

WORD_GAP = 0.13  # Ems. Kerning is narrower, and the tightest space is wider.
LONGEST_PHRASE = 120  # Glyphs. It is about a full line.
TILT = 4  # Degrees. Text that leans less is upright.
_ACCENTS = dict(
    zip(
        "`´ˆ˜¯˘˙¨˚˝ˇ¸˛^~",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328\u0302\u0303",
        strict=True,
    )
)
_OVERPRINTED = {
    "c◯": "©",
    "◯c": "©",
    "R◯": "®",
    "◯R": "®",
    "\u0338=": "≠",
    "\u0338∈": "∉",
    "↦→": "↦",
    "↪→": "↪",
}
_NO_INK = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)


class Frame:
    """Maps the PDF's coordinates to those of the page as it is shown, cropped and turned."""

    _UNITS = 64  # For each point, since PDFium answers in whole numbers.

    def __init__(self, page: pdfium.PdfPage) -> None:
        self.width, self.height = page.get_size()
        across, down = round(self.width * self._UNITS), round(self.height * self._UNITS)
        view = pdfium.PdfPosConv(page, (0, 0, across, down, 0))
        self._x, self._y = view.to_page(0, 0)
        turn = math.radians(page.get_rotation())
        self._cos, self._sin = round(math.cos(turn)), round(math.sin(turn))

    def direction(self, x: float, y: float) -> tuple[float, float]:
        return x * self._cos + y * self._sin, x * self._sin - y * self._cos

    def point(self, x: float, y: float) -> tuple[float, float]:
        return self.direction(x - self._x, y - self._y)

    def rectangle(self, left: float, bottom: float, right: float, top: float) -> Rectangle:
        (x1, y1), (x2, y2) = self.point(left, bottom), self.point(right, top)
        return Rectangle(min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2))


class _Style(NamedTuple):
    """What the characters of one of the page's text objects share."""

    use: FontUse
    size: float
    angle: int
    invisible: bool
    grey: int | None


class _Glyph(NamedTuple):
    text: str
    area: Rectangle
    baseline: float
    style: _Style
    spaced: bool


class _GlyphReader:
    def __init__(self, text_page: Any, frame: Frame) -> None:
        self.fonts: dict[int, FontUse] = {}  # Both are by PDFium's addresses.
        self._styles: dict[int, _Style] = {}
        self._text_page = text_page
        self._frame = frame

    def glyphs(self) -> Iterator[_Glyph]:
        page, frame = self._text_page, self._frame
        box, x, y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
        spaced = guessed = False
        last: _Glyph | None = None
        for index, code in self._codes():
            handle = raw.FPDFText_GetTextObject(page, index)
            is_blank = code in (0x20, 0xA, 0xD)
            if not handle or (is_blank and raw.FPDFText_IsGenerated(page, index)):
                guessed = True  # PDFium guessed a space. The positions mostly tell as much.
                continue
            style = self._style(handle, index)
            use = style.use
            if code not in use.texts:
                is_mapped = not raw.FPDFText_HasUnicodeMapError(page, index)
                use.texts[code] = spell(code, use.font, is_mapped)
            text = use.texts[code]
            if text == " ":
                spaced = True
                continue
            raw.FPDFText_GetLooseCharBox(page, index, box)
            raw.FPDFText_GetCharOrigin(page, index, x, y)
            area = frame.rectangle(box.left, box.bottom, box.right, box.top)
            start, baseline = frame.point(x.value, y.value)
            if style.size <= 0 or not math.isfinite(area.width + area.height + baseline):
                continue
            if not style.angle:
                if area.left < start < area.x:  # An italic letter's ink may begin before it does.
                    area.left = start
                hangs = use.font.extension or text == "√"  # These hang from their baseline.
                if text not in use.shapes or hangs:
                    ink = self._ink(index)
                    extents = (baseline - ink.top, ink.bottom - baseline, area.width)
                    use.shapes[text] = Shape(*(each / style.size for each in extents))
                    if hangs:
                        area.top, area.bottom = ink.top, ink.bottom
                use.counts[text] += 1
            if guessed and last and text.isalnum() and _hides_a_space(last, area):
                spaced = True
            last = _Glyph(text, area, baseline, style, spaced)
            yield last
            spaced = guessed = False

    def _codes(self) -> Iterator[tuple[int, int]]:
        """Each character's index and code. PDFium gives a rare one as two halves."""
        half = 0
        for index in range(raw.FPDFText_CountChars(self._text_page)):
            code = raw.FPDFText_GetUnicode(self._text_page, index)
            if 0xD800 <= code < 0xDC00:
                half = code
                continue
            if half and 0xDC00 <= code < 0xE000:
                code = 0x10000 + (half - 0xD800) * 0x400 + code - 0xDC00
            half = 0
            yield index, code

    def _ink(self, index: int) -> Rectangle:
        left, right, bottom, top = (ctypes.c_double() for _ in range(4))
        raw.FPDFText_GetCharBox(self._text_page, index, left, right, bottom, top)
        return self._frame.rectangle(left.value, bottom.value, right.value, top.value)

    def _style(self, handle: Any, index: int) -> _Style:
        address = ctypes.addressof(handle.contents)
        if address not in self._styles:
            self._styles[address] = self._read_style(handle, index)
        return self._styles[address]

    def _read_style(self, handle: Any, index: int) -> _Style:
        font = raw.FPDFTextObj_GetFont(handle)
        address = ctypes.addressof(font.contents)
        if address not in self.fonts:
            self.fonts[address] = FontUse(read_font(font))
        matrix = raw.FS_MATRIX()
        raw.FPDFText_GetMatrix(self._text_page, index, matrix)
        size = raw.FPDFText_GetFontSize(self._text_page, index)
        across, down = self._frame.direction(matrix.a * size, matrix.b * size)
        # The height is measured square to the baseline, so that a slant does not add to it.
        stretch = math.hypot(matrix.a, matrix.b)
        height = abs(size * (matrix.a * matrix.d - matrix.b * matrix.c)) / stretch if stretch else 0
        if not math.isfinite(height + across + down):
            height = across = down = 0
        if matrix.a < 0 < matrix.d:  # A mirrored letter still stands on its line.
            across, down = -across, -down
        degrees = math.degrees(math.atan2(down, across))
        square = round(degrees / 90) * 90
        angle = (square if abs(degrees - square) <= TILT else round(degrees)) % 360
        red, green, blue, alpha = (ctypes.c_uint(255) for _ in range(4))
        raw.FPDFText_GetFillColor(self._text_page, index, red, green, blue, alpha)
        mode = raw.FPDFTextObj_GetTextRenderMode(handle)
        is_plain = mode == raw.FPDF_TEXTRENDERMODE_FILL
        grey = round(0.3 * red.value + 0.59 * green.value + 0.11 * blue.value)
        invisible = mode in _NO_INK or (is_plain and not alpha.value)
        return _Style(self.fonts[address], height, angle, invisible, grey if is_plain else None)


def _hides_a_space(glyph: _Glyph, following: Rectangle) -> bool:
    """The hook of an `f` reaches into a narrow space, and PDFium's box takes the hook in."""
    is_close = following.touches(glyph.area, WORD_GAP * glyph.style.size)
    return glyph.text.endswith("f") and is_close and not glyph.style.use.font.maths


def read_words(page: pdfium.PdfPage) -> list[Word]:
    """The words within the page's edges, in the order of its content."""
    frame = Frame(page)
    text_page = page.get_textpage()
    reader = _GlyphReader(text_page.raw, frame)
    sheet = Rectangle(0, 0, frame.width, frame.height)
    glyphs = [glyph for glyph in reader.glyphs() if sheet.holds(glyph.area)]
    text_page.close()
    fonts = {
        use: (use.font._replace(monospaced=use.is_monospaced()), use.scale(), use.is_garbled())
        for use in reader.fonts.values()
    }
    words: list[Word] = []
    for glyph in _place_accents(glyphs):
        font, scale, is_garbled = fonts[glyph.style.use]
        text = UNKNOWN if is_garbled else glyph.text
        if text == "√":
            font = font._replace(extension=True)
        size = max(0.1, round(glyph.style.size * scale, 1))
        if not (words and _extend(words[-1], glyph, text, font, size)):
            words.append(_begin_word(glyph, text, font, size, len(words)))
    return _without_overprint(_join_spaced_letters(words))


def _place_accents(glyphs: list[_Glyph]) -> list[_Glyph]:
    """TeX prints an accented letter, and some signs, as two glyphs, one over the other."""
    placed: list[_Glyph] = []
    for glyph in glyphs:
        last = placed[-1] if placed else None
        sign = last and _OVERPRINTED.get(last.text + glyph.text)
        if last and sign and last.area.touches(glyph.area, 0.5):
            placed[-1] = glyph._replace(text=sign, spaced=last.spaced)
            continue
        if last and (last.text in _ACCENTS or glyph.text in _ACCENTS):
            accent, letter = (last, glyph) if last.text in _ACCENTS else (glyph, last)
            if letter.text not in _ACCENTS and _is_over(accent, letter):
                placed[-1] = _with_accent(letter, accent)._replace(spaced=last.spaced)
                continue
        if glyph.text in _ACCENTS and (index := _capital_under(glyph, placed)) is not None:
            placed[index] = _with_accent(placed[index], glyph)
            continue
        placed.append(glyph)
    return placed


def _with_accent(letter: _Glyph, accent: _Glyph) -> _Glyph:
    base = letter.text.replace("ı", "i")
    return letter._replace(text=unicodedata.normalize("NFC", base + _ACCENTS[accent.text]))


def _capital_under(accent: _Glyph, placed: list[_Glyph]) -> int | None:
    """PDFium gives a capital's accent, which is raised, only after the rest of its phrase."""
    for index in reversed(range(max(0, len(placed) - LONGEST_PHRASE), len(placed))):
        letter = placed[index]
        is_raised = 0 < letter.baseline - accent.baseline < 0.5 * letter.style.size
        if is_raised and letter.text.isupper() and _is_over(accent, letter):
            return index
    return None


def _is_over(accent: _Glyph, letter: _Glyph) -> bool:
    area = accent.area
    is_near = abs(accent.baseline - letter.baseline) < letter.style.size
    return letter.text.isalpha() and is_near and letter.area.left < area.x < letter.area.right


def _begin_word(glyph: _Glyph, text: str, font: Font, size: float, order: int) -> Word:
    area, style, baseline = glyph.area, glyph.style, glyph.baseline
    top, bottom = area.top, area.bottom
    if style.angle or font.extension:
        baseline = area.y + 0.25 * size
    else:
        top, bottom = baseline - ASCENT * size, baseline + DESCENT * size
    word = Word(area.left, top, area.right, bottom, text, baseline, size, font, order, glyph.spaced)
    word.angle, word.invisible, word.grey = style.angle, style.invisible, style.grey
    return word


def _extend(word: Word, glyph: _Glyph, text: str, font: Font, size: float) -> bool:
    """Adds the glyph to the word, if it belongs there."""
    area, style = glyph.area, glyph.style
    if (word.angle, word.invisible) != (style.angle, style.invisible):
        return False
    if font.extension:
        return word.font.extension and _extend_bracket(word, area, text)
    if word.angle:
        return _extend_phrase(word, glyph, text)
    if glyph.spaced or word.font != font or word.size != size or word.grey != style.grey:
        return False
    if abs(glyph.baseline - word.baseline) > 0.1 * size:
        return False
    if text >= "\u0590" and unicodedata.bidirectional(text[0]) in ("R", "AL"):
        # PDFium gives such letters in either order, so their places decide.
        if not word.touches(area, 1.5 * WORD_GAP * size) or word.text.isascii():
            return False
        word.text = text + word.text if area.x > word.right else word.text + text
    elif unicodedata.combining(text[0]) and word.touches(area, WORD_GAP * size):
        word.text += text
    elif -size < area.left - word.right < WORD_GAP * size and area.right > word.left:
        if unicodedata.bidirectional(word.text[0]) in ("R", "AL"):
            return False
        word.text += text
    else:
        return False
    word.left, word.right = min(word.left, area.left), max(word.right, area.right)
    return True


def _extend_bracket(word: Word, area: Rectangle, text: str) -> bool:
    """A tall bracket is a stack of pieces."""
    is_piece = text in (BRACKET_PIECE, word.text)
    if not (is_piece and abs(area.x - word.x) < 2 and word.touches(area, 1)):
        return False
    word.top, word.bottom = min(word.top, area.top), max(word.bottom, area.bottom)
    word.baseline = word.y + 0.25 * word.size
    return True


def _extend_phrase(word: Word, glyph: _Glyph, text: str) -> bool:
    """Text that is not upright is kept a line at a time."""
    area, turn = glyph.area, math.radians(word.angle)
    sideways = (area.y - word.y) * math.cos(turn) - (area.x - word.x) * math.sin(turn)
    if abs(sideways) > 0.5 * word.size or not word.touches(area, word.size):
        return False
    is_apart = glyph.spaced or not word.touches(area, WORD_GAP * word.size)
    word.text += " " + text if is_apart else text
    both = around([word, area])
    word.left, word.top, word.right, word.bottom = both.left, both.top, both.right, both.bottom
    word.baseline = word.y + 0.25 * word.size
    return True


def _join_spaced_letters(words: list[Word]) -> list[Word]:
    """Where a PDF writes out its spaces, single letters with none between them are one word."""
    if sum(word.spaced for word in words) < 0.2 * len(words):
        return words
    runs: list[list[Word]] = []
    for word in words:
        last = runs[-1][-1] if runs else None
        if last and not word.spaced and _are_spaced_letters(last, word):
            runs[-1].append(word)
        else:
            runs.append([word])
    for first, *rest in runs:
        if len(rest) > 1:
            first.text += "".join(word.text for word in rest)
            first.right = rest[-1].right
    joined = [word for run in runs for word in (run[:1] if len(run) > 2 else run)]
    for order, word in enumerate(joined):
        word.order = order
    return joined


def _are_spaced_letters(a: Word, b: Word) -> bool:
    is_alike = (a.font, a.size, a.baseline, a.invisible) == (
        b.font,
        b.size,
        b.baseline,
        b.invisible,
    )
    is_short = max(len(a.text), len(b.text)) <= 2 and (a.text + b.text).isalpha()
    return is_alike and is_short and not a.font.maths and 0 < b.left - a.right < 0.6 * a.size


def _without_overprint(words: list[Word]) -> list[Word]:
    """Some programs print a word again, a hair's breadth away, for bold type or a shadow."""
    seen: dict[tuple[str, bool, int, int], Word] = {}
    kept = []
    for word in words:
        column, row = int(word.left // 4), int(word.top // 4)
        near = (
            seen.get((word.text, word.invisible, column + right, row + down))
            for right in (-1, 0, 1)
            for down in (-1, 0, 1)
        )
        reach = min(0.15 * word.size, word.width / 3)
        if not any(
            other and max(abs(other.left - word.left), abs(other.top - word.top)) < reach
            for other in near
        ):
            seen[word.text, word.invisible, column, row] = word
            kept.append(word)
    return kept


def turn_upright(words: list[Word]) -> int:
    """The quarter turns, in degrees clockwise, after which most of the text is upright."""
    letters = Counter({0: 20})  # A label or two does not turn a page.
    for word in words:
        if word.angle % 90 == 0:
            letters[word.angle] += len(word.text)
    return -letters.most_common(1)[0][0] % 360
