"""Finds running headers, footers and page numbers, by their labels or because they repeat.

A block that is wrongly taken for one is missing from the Markdown, so each rule errs towards
keeping it.
"""

import re
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

import msgspec

from inferry.documents.records import Block, Page

LABELS = ("page_header", "page_footer")
MARGIN = 0.13  # The share of a page's height, at its top and at its bottom, where they stand.
BODY = (0.2, 0.8)  # A block with its middle within these shares of both sides is in no margin.
SAME_HEIGHT = 0.02  # As a share of the page's. Scans shift.
LONGEST = 200  # Characters. A longer footer that does not repeat is likelier a footnote.
MOST_IN_A_MARGIN = 8
NEARBY = (-2, -1, 1, 2)  # Left and right pages have headers of their own.
ALIKE = 0.9  # The share of letters that two readings of one header have in common.
FRONT_PAGES = 50  # How far the number within a header may be from the page's place in the file.

_HEADINGS = ("title", "section_header")
_MAY_RUN = (*LABELS, *_HEADINGS, "text", "footnote", "caption")
_PAGE_WORD = r"(?:page|p|pg|seite|página|pagina|pág|strona|sida|side|стр)"
_NUMBER_ALONE = re.compile(rf"(?:{_PAGE_WORD} )?(\d{{1,4}})(?: (?:\w{{1,3}} )?\d{{1,4}})?")
_NAMED_NUMBER = re.compile(rf"\b{_PAGE_WORD} (\d{{1,4}})\b")
_ROMAN = {"i": 1, "v": 5, "x": 10}


class _Candidate(NamedTuple):
    """A short block in a page's top or bottom margin."""

    page: int
    position: int  # Among its page's blocks.
    label: str
    edge: Literal["top", "bottom"]
    height: float | None  # Of its middle, as a share of the page's. Some profiles give no boxes.
    words: str  # In lower case, with no punctuation.


def without_running_text(pages: list[Page]) -> list[Page]:
    """Copies of the pages, without their running headers, footers and page numbers."""
    candidates = {page.number: _candidates(page) for page in pages}
    texts = {page.number: [block.text for block in page.blocks] for page in pages}
    result = []
    for page in pages:
        nearby = [
            other
            for step in NEARBY
            if texts.get(page.number + step) != texts[page.number]  # It may be scanned twice.
            for other in candidates.get(page.number + step, [])
        ]
        running = {each.position for each in candidates[page.number] if _runs(each, nearby)}
        blocks = [
            block
            for index, block in enumerate(page.blocks)
            if index not in running and not _has_a_true_label(block, page)
        ]
        result.append(msgspec.structs.replace(page, blocks=blocks))
    return result


def _has_a_true_label(block: Block, page: Page) -> bool:
    if block.label not in LABELS or len(block.text) > LONGEST:
        return False
    if not block.box or not page.width or not page.height:
        return True
    left, top, right, bottom = block.box
    middle = ((left + right) / 2 / page.width, (top + bottom) / 2 / page.height)
    return not all(BODY[0] < share < BODY[1] for share in middle)


def _candidates(page: Page) -> list[_Candidate]:
    if len(page.blocks) < 2:  # It is all that the page says.
        return []
    found: dict[str, list[_Candidate]] = {"top": [], "bottom": []}
    for index, block in enumerate(page.blocks):
        longest = 3 * LONGEST if block.label in LABELS else LONGEST
        if block.label not in _MAY_RUN or len(block.text) > longest:
            continue
        words = " ".join(re.findall(r"\w+", block.text.casefold()))
        if words and (place := _place(page, index)):
            edge, height = place
            found[edge].append(_Candidate(page.number, index, block.label, edge, height, words))
    return found["top"][:MOST_IN_A_MARGIN] + found["bottom"][-MOST_IN_A_MARGIN:]


def _place(page: Page, index: int) -> tuple[Literal["top", "bottom"], float | None] | None:
    """The margin that a block is in. With no box of its own, it must be the first or the last."""
    box = page.blocks[index].box
    if not box or not page.height or box[3] - box[1] >= page.height * (1 - MARGIN):
        if index == 0:
            return "top", None
        return ("bottom", None) if index == len(page.blocks) - 1 else None
    top, bottom = box[1] / page.height, box[3] / page.height
    if bottom <= MARGIN:
        return "top", (top + bottom) / 2
    return ("bottom", (top + bottom) / 2) if top >= 1 - MARGIN else None


def _runs(candidate: _Candidate, nearby: list[_Candidate]) -> bool:
    is_heading = candidate.label in _HEADINGS
    if not is_heading and _NUMBER_ALONE.fullmatch(candidate.words):
        is_own_place = candidate.words == str(candidate.page) and candidate.height is not None
        if is_own_place or _NAMED_NUMBER.match(candidate.words):
            return True
    repeats = [other for other in nearby if _repeats(candidate, other)]
    if is_heading:  # A chapter's title becomes the header of the pages after it.
        return any(other.page < candidate.page for other in repeats)
    return bool(repeats)


def _repeats(one: _Candidate, other: _Candidate) -> bool:
    if one.edge != other.edge:
        return False
    has_heights = one.height is not None and other.height is not None
    if has_heights and abs((one.height or 0) - (other.height or 0)) > SAME_HEIGHT:
        return False
    (number, rest), (other_number, other_rest) = _page_number(one), _page_number(other)
    if number is not None and other_number is not None:
        counts_pages = number - one.page == other_number - other.page
        if counts_pages and _alike(rest, other_rest):
            return True
    return not one.words.replace(" ", "").isdigit() and _alike(one.words, other.words)


def _page_number(candidate: _Candidate) -> tuple[int | None, str]:
    """The number that may be the page's, and the other words."""
    words = candidate.words
    if match := _NAMED_NUMBER.search(words):
        return int(match[1]), words[: match.start()] + words[match.end() :]
    if candidate.label in _HEADINGS:  # "Exercise 4" may well follow "Exercise 3".
        return None, words
    if match := _NUMBER_ALONE.fullmatch(words):
        return int(match[1]), words[match.end(1) :]
    if len(words) <= 7 and set(words) <= _ROMAN.keys():
        return _from_roman(words), ""
    parts = words.split()
    if len(parts) > 2:
        for number, rest in ((parts[-1], parts[:-1]), (parts[0], parts[1:])):
            if number.isdecimal() and abs(int(number) - candidate.page) <= FRONT_PAGES:
                return int(number), " ".join(rest)
    return None, words


def _from_roman(numeral: str) -> int:
    values = [_ROMAN[letter] for letter in numeral]
    followers = [*values[1:], 0]
    return sum(
        -value if value < follower else value
        for value, follower in zip(values, followers, strict=True)
    )


def _alike(one: str, other: str) -> bool:
    """A model may misread a letter. Other figures are other facts, such as a statement's date."""
    if one == other:
        return True
    if re.findall(r"\d+", one) != re.findall(r"\d+", other):
        return False
    matcher = SequenceMatcher(None, one, other, autojunk=False)
    if matcher.quick_ratio() < ALIKE or matcher.ratio() < ALIKE:
        return False
    # "Appendix A" is not a misreading of "Appendix B".
    return all(len(word) > 3 for word in set(one.split()) ^ set(other.split()))
