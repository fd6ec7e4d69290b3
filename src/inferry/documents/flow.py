"""Joins the words and paragraphs that the end of a line, a column or a page has broken."""

import re
from dataclasses import dataclass, field

import msgspec

from inferry.documents.records import PICTURE_LABELS, Block, Page

# A paragraph goes on past these, which then follow it.
_ASIDES = (*PICTURE_LABELS, "table", "caption", "footnote", "comment", "page_header", "page_footer")
_NOT_PROSE = ("code", "formula", "table")
_HYPHENS = ("-", "\u2010")
_SOFT_HYPHEN = "\u00ad"
# After one of these, the hyphen stood for a part that was left out: "pre- and post-war".
_CONJUNCTIONS = ("and", "or", "und", "oder", "bzw", "och", "og", "eller")
SHORTEST_BROKEN = 30  # Characters. A shorter block is a label or a field, and not a full line.
SHORTEST_SURELY_BROKEN = 100  # A block this long that ends in no stop goes on, even with a capital.
_LONGEST_WORD = 60

_LETTER = r"[^\W\d_]"
_WORD = re.compile(rf"{_LETTER}+")
_LAST_WORD = re.compile(rf"(?<!{_LETTER}){_LETTER}+$")
_COMPOUND = re.compile(rf"(?<!{_LETTER})(?=({_LETTER}+)[-\u2010]({_LETTER}+))")
# A model that joins the lines itself may leave the hyphen: "inter- national".
_LEFT_HYPHEN = re.compile(rf"(?<!{_LETTER})({_LETTER}+)- (?=({_LETTER}+))")
_END_OF_SENTENCE = re.compile(
    r"[.!?:;…。！？：；؟।][\"'”’»)\]）」』]*(?:\[?\d{1,3}\]?|\$\^\S+\$)?$"
)
_WITHOUT_SPACES = re.compile(r"[\u3001\u3040-\u30ff\u3400-\u9fff\uff0c]")  # Chinese and Japanese.
_ITEM_MARKER = re.compile(r"\(?[a-z]{1,3}\)\s|[a-z]\.\s")


class _Spelling:
    """How the document spells its words where no line breaks them."""

    def __init__(self, pages: list[Page]) -> None:
        self._words: set[str] = set()
        self._compounds: set[tuple[str, str]] = set()
        for page in pages:
            for block in page.blocks:
                text = block.text.casefold()
                self._words.update(_WORD.findall(text))
                self._compounds.update(_COMPOUND.findall(text))

    def has_word(self, first: str, second: str) -> bool:
        return (first + second).casefold() in self._words

    def keeps_hyphen(self, first: str, second: str) -> bool:
        if self.has_word(first, second):
            return False
        if (first.casefold(), second.casefold()) in self._compounds:
            return True
        return len(first) == 1 or second[0].isupper() != first[-1].isupper()  # X-ray, non-EU.


@dataclass
class _Paragraph:
    """A block's copy, and the pieces of text that it has gathered so far."""

    block: Block
    pieces: list[str]
    last: Block  # The block that gave its last piece,
    page: Page  # and that block's page.
    maths: list[str] = field(default_factory=list)


def join_paragraphs(pages: list[Page]) -> list[Page]:
    """Copies of the pages, in which a paragraph stands whole where it began."""
    spelling = _Spelling(pages)
    paragraphs: list[_Paragraph] = []
    unfinished: _Paragraph | None = None
    result = []
    for page in pages:
        blocks = []
        for block in page.blocks:
            text = block.text
            if block.label not in _NOT_PROSE:
                text = _join_lines(block, spelling)
            if unfinished and text and _goes_on(unfinished, block, text, page):
                _append(unfinished.pieces, text, spelling)
                unfinished.maths += block.maths
                unfinished.last, unfinished.page = block, page
                continue
            blocks.append(msgspec.structs.replace(block, text=text))
            if text and block.label in ("text", "list_item"):
                unfinished = _Paragraph(blocks[-1], [text], block, page, list(block.maths))
                paragraphs.append(unfinished)
            elif block.label not in _ASIDES:
                unfinished = None
        if "cut" in page.flags or "loop" in page.flags:  # Its last words are missing.
            unfinished = None
        result.append(msgspec.structs.replace(page, blocks=blocks))
    for paragraph in paragraphs:
        paragraph.block.text = "".join(paragraph.pieces)
        paragraph.block.maths = paragraph.maths
    return result


def _join_lines(block: Block, spelling: _Spelling) -> str:
    """A line that may stand by itself, as in an address, keeps its break."""
    pieces: list[str] = []
    for line in map(str.strip, block.text.strip().splitlines()):
        last = pieces[-1] if pieces else ""
        if last and line and (_ends_in_hyphen(last) or _continues_sentence(last, line)):
            _append(pieces, line, spelling)
        else:
            pieces += ["\n", line] if pieces else [line]
    text = "".join(pieces)
    if block.origin != "model" or block.maths:
        return text
    return _LEFT_HYPHEN.sub(lambda at: at[1] if spelling.has_word(at[1], at[2]) else at[0], text)


def _goes_on(paragraph: _Paragraph, block: Block, text: str, page: Page) -> bool:
    """Whether a block is the rest of the paragraph."""
    if block.label != "text" or page.number - paragraph.page.number > 1:
        return False
    last = paragraph.pieces[-1]
    if _ends_in_hyphen(last) and text[0].islower():
        return True
    if page is paragraph.page and not _begins_a_column(block, paragraph.last):
        return False
    if _continues_sentence(last, text):
        return True
    ends_open = last[-1].islower() or last[-1] == "," or _ends_in_hyphen(last)
    reads_as_prose = len(text) >= SHORTEST_BROKEN or _ends_sentence(text)
    is_long = len(paragraph.last.text) >= SHORTEST_SURELY_BROKEN
    is_item = paragraph.last.label == "list_item"  # Many end with no stop.
    return is_long and ends_open and reads_as_prose and not is_item and text[0].isalnum()


def _begins_a_column(block: Block, before: Block) -> bool:
    """Whether it stands beside the block before it, and begins above that one's end."""
    if not block.box or not before.box:
        return False
    left, top, right, _ = block.box
    before_left, before_top, before_right, before_bottom = before.box
    middle = (left + right) / 2
    is_beside = not before_left <= middle <= before_right
    is_in_the_same_row = abs(top - before_top) < 2 and len(before.text) < SHORTEST_SURELY_BROKEN
    return is_beside and top < before_bottom and not is_in_the_same_row


def _continues_sentence(last: str, text: str) -> bool:
    if _ends_sentence(last) or _ITEM_MARKER.match(text):
        return False
    if _WITHOUT_SPACES.match(last[-1]) and _WITHOUT_SPACES.match(text):
        return len(last) >= SHORTEST_BROKEN // 2  # Each of these characters is twice as wide.
    return len(last) >= SHORTEST_BROKEN and text[0].islower()


def _ends_sentence(text: str) -> bool:
    """Quotation marks or a footnote's number may follow the stop."""
    return bool(_END_OF_SENTENCE.search(text[-_LONGEST_WORD:]))


def _ends_in_hyphen(text: str) -> bool:
    return text.endswith((*_HYPHENS, _SOFT_HYPHEN)) and text[-2:-1].isalnum()


def _append(pieces: list[str], text: str, spelling: _Spelling) -> None:
    """Adds text after a break: with a space, with nothing, or in the place of a hyphen."""
    last = pieces[-1]
    if last.endswith(_SOFT_HYPHEN):
        pieces[-1] = last[:-1]
    elif _ends_in_hyphen(last):
        first = _LAST_WORD.search(last[-_LONGEST_WORD:-1])
        second = _WORD.match(text)
        if first and second:
            if second[0] in _CONJUNCTIONS and not spelling.has_word(first[0], second[0]):
                pieces.append(" ")
            elif not spelling.keeps_hyphen(first[0], second[0]):
                pieces[-1] = last[:-1]
    elif not (_WITHOUT_SPACES.match(last[-1]) and _WITHOUT_SPACES.match(text)):
        pieces.append(" ")
    pieces.append(text)
