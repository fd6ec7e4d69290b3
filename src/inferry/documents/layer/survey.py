"""What a page cannot tell by itself: the document's type sizes, its words, and its margins' text.

It looks at fixed pages, so that a page reads the same whichever others were asked for.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from inferry.documents.layer import prose
from inferry.documents.layer.lines import Line, make_bands
from inferry.documents.layer.words import Word, count_letters, usual_size

SAMPLE_PAGES = 8
HEADING_SIZE = 1.12  # Times the body's.
MARGIN = 0.14  # Of the page's height, at its top and at its foot.
_SIGNS_OF_CODE = "(){}[]<>=_;#\\"
_NUMBER = re.compile(r"\d{1,6}")
_PAGE_NUMBER = re.compile(
    r"[-–—\[( ]*(?:(?:page|p\.|seite|página|pagina) ?)?"
    r"(?:\d{1,4}|(?=[ivxl])l?x{0,3}(?:ix|iv|v?i{0,3}))"
    r"(?: ?(?:/|of|von|de|di|sur) ?\d{1,4})?[-–—\]) ]*",
    re.I,
)
_FRONT_PAGE = re.compile(r"(?=..)x{0,2}(?:ix|iv|v?i{0,3})")  # A single letter may be anything.


class Sheet(NamedTuple):
    """A page's upright words."""

    words: list[Word]
    height: float


class Survey(NamedTuple):
    body_size: float
    is_typewritten: bool  # Its prose is monospaced, so that such a font does not mean code.
    heading_sizes: list[float]  # From the largest.
    title_size: float | None
    known_words: set[str]


def sample_pages(count: int) -> list[int]:
    """Page numbers that are spread evenly, from the first."""
    return sorted({1 + step * count // SAMPLE_PAGES for step in range(SAMPLE_PAGES)})


def survey(sheets: Sequence[Sheet]) -> Survey:
    words = [word for sheet in sheets for word in sheet.words]
    proportional = [word for word in words if not word.font.monospaced]
    is_monospaced = count_letters(proportional) < 0.03 * count_letters(words)
    signs = sum(letter in _SIGNS_OF_CODE for word in words for letter in word.text)
    is_typewritten = is_monospaced and signs < 0.02 * count_letters(words)
    body = usual_size(words if is_monospaced else proportional)
    first, *others = [_large_sizes(sheet.words, body) for sheet in sheets]
    elsewhere = {size for sizes in others for size in sizes}
    sizes = sorted(first | elsewhere, reverse=True)
    has_title = len(sizes) > 1 and sizes[0] not in elsewhere
    title = sizes.pop(0) if has_title else None
    # A title page's other sizes are those of its authors and its date.
    headings = sorted(elsewhere, reverse=True) if len(sheets) == SAMPLE_PAGES else sizes
    return Survey(body, is_typewritten, headings, title, prose.vocabulary(words))


def _large_sizes(words: list[Word], body: float) -> set[float]:
    letters: Counter[float] = Counter()
    for word in words:
        if word.size >= HEADING_SIZE * body:
            letters[word.size] += sum(map(str.isalpha, word.text))
    return {size for size, count in letters.items() if count >= 3}


class Margins(NamedTuple):
    """The lines at a page's top and foot that are no part of its text."""

    header: list[Line]
    footer: list[Line]


def find_margins(
    sheet: Sheet, body: float, neighbour: Callable[[int], Sheet | None], is_alone: bool
) -> Margins:
    """`neighbour` gives the page that is so many pages further on, if there is one."""

    def running(at_top: bool) -> list[Line]:
        def may_run(line: Line) -> bool:
            """A large line is a heading, unless it recurs with the page's number at its end."""
            is_small = line.size <= 1.25 * body
            return is_small or (
                line.size < 1.5 * body and _is_numbered_twin(line, at_top, neighbour)
            )

        found: list[Line] = []
        candidates = _outer_lines(sheet, at_top)
        for count, line in enumerate(candidates, 1):
            if may_run(line) and (
                _is_page_number(line, at_top)
                or _recurs(line, at_top, neighbour)
                or (is_alone and _is_far_out(line, sheet.height, body))
            ):
                found = candidates[:count]
        return found if all(map(may_run, found)) else []

    return Margins(running(at_top=True), running(at_top=False)[::-1])


def _outer_lines(sheet: Sheet, at_top: bool) -> list[Line]:
    """Up to three lines, from the edge inwards, that a wide gap sets apart from the rest."""
    depth_limit = 0.35 * sheet.height
    bands = make_bands(
        word for word in sheet.words if (word.y if at_top else sheet.height - word.y) < depth_limit
    )
    lines = [Line.of(band) for band in (bands[:4] if at_top else bands[:-5:-1])]
    for count, line in enumerate(lines[:3], 1):
        depth = line.y if at_top else sheet.height - line.y
        # LaTeX leaves a deep foot, and more so on paper that it was not told of.
        reach = 0.25 if _PAGE_NUMBER.fullmatch(line.text) and not at_top else MARGIN
        if depth > reach * sheet.height or line.height > 2.5 * line.size:
            break
        if count == len(lines):
            has_body = sum(len(line.words) for line in lines) < len(sheet.words)
            return lines if has_body or reach > MARGIN else []
        inner = lines[count]
        if max(inner.top - line.bottom, line.top - inner.bottom) > 0.9 * line.size:
            return lines[:count]
    return []


def _is_page_number(line: Line, at_top: bool) -> bool:
    """A number alone, or a phrase such as "Page 3 of 9" beside others."""
    texts = [phrase.text for phrase in line.phrases()]
    if len(texts) == 1:
        is_year = len(texts[0]) == 4 and texts[0].isdigit()
        return bool(_PAGE_NUMBER.fullmatch(texts[0])) and not is_year
    return any(_PAGE_NUMBER.fullmatch(text) and len(text) > 5 for text in texts) or bool(
        at_top and _FRONT_PAGE.fullmatch(texts[-1])
    )


def _recurs(line: Line, at_top: bool, neighbour: Callable[[int], Sheet | None]) -> bool:
    """Whether a nearby page has the same text there, or a number that counts the pages."""
    for step, sheet in _nearby(neighbour):
        if _has_twin_on(sheet, step, line, at_top):
            return True
        counted = {number - step for each in _both_ends(sheet) for number in _end_numbers(each)}
        if counted & _end_numbers(line):
            return True
    return False


def _nearby(neighbour: Callable[[int], Sheet | None]) -> Iterator[tuple[int, Sheet]]:
    return ((step, sheet) for step in (-1, 1, -2, 2) if (sheet := neighbour(step)))


def _has_twin_on(sheet: Sheet, step: int, line: Line, at_top: bool) -> bool:
    return any(
        abs(other.baseline - line.baseline) < line.size
        and _is_same_but_for_page(line.text, other.text, step)
        for other in _outer_lines(sheet, at_top)
    )


def _is_numbered_twin(line: Line, at_top: bool, neighbour: Callable[[int], Sheet | None]) -> bool:
    """Whether it recurs with another number at its end, as the title of several slides does not."""
    numbers = _end_numbers(line)
    return bool(numbers) and any(
        _has_twin_on(sheet, step, line, at_top)
        and any(
            {number + step for number in numbers} & _end_numbers(each) for each in _both_ends(sheet)
        )
        for step, sheet in _nearby(neighbour)
    )


def _both_ends(sheet: Sheet) -> list[Line]:
    return _outer_lines(sheet, at_top=True) + _outer_lines(sheet, at_top=False)


def _is_same_but_for_page(text: str, other: str, step: int) -> bool:
    """Any other change of a number, as in each page's total, makes it the page's own text."""
    if _NUMBER.sub("0", text) != _NUMBER.sub("0", other):
        return False
    pairs = zip(_NUMBER.findall(text), _NUMBER.findall(other), strict=True)
    return all(int(theirs) - int(ours) in (0, step) for ours, theirs in pairs)


def _end_numbers(line: Line) -> set[int]:
    """Numbers that stand alone at either end of a line."""
    phrases = line.phrases()
    texts = (phrase.text.partition(" / ")[0] for phrase in (phrases[0], phrases[-1]))
    return {int(text) for text in texts if _NUMBER.fullmatch(text)}


def _is_far_out(line: Line, height: float, body: float) -> bool:
    """With no page to compare, only small print at the very edge is taken for a running line."""
    return line.size < 0.95 * body and min(line.y, height - line.y) < 0.06 * height
