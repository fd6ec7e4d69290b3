"""Checks what a model read against the layer. The model gives structure, and never a character
that the layer has: where the two cannot be made to agree, the layer's block stays as it is.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

import msgspec

from inferry.documents import tables
from inferry.documents.layer.latex import COMMANDS, FUNCTIONS
from inferry.documents.layer.records import UNKNOWN
from inferry.documents.records import Block, Table

LEAST_LIKENESS = 0.5  # Of a misread word to the true one.
MOST_MISREAD = 200  # Words in a table.
LONGEST_GLYPH = 3  # Characters, as in the ligature "ffi".
_SIGNS = {name: sign for sign, name in reversed(COMMANDS.items())} | {
    "le": "≤",
    "ge": "≥",
    "ne": "≠",
    "to": "→",
    "varepsilon": "ϵ",
    "varphi": "ϕ",
}
_LATEX_TOKEN = re.compile(
    r"\\(?:begin|end) ?\{[a-z* ]+\}(?: ?\{[lcr| ]+\})?|\\[A-Za-z]+|\\.|.", re.S
)
_COUNTED_SIGNS = "=+-<>≤≥≠±∑∏∫∞"


def check_formula(block: Block, replies: list[Block]) -> bool:
    """Takes the model's LaTeX, if it has just the letters, digits and signs that the layer has."""
    latex = r" \\ ".join(reply.text.strip("$ ") for reply in replies)
    ours = list(_symbols(block.text))
    theirs = list(_symbols(latex))
    missing = Counter(each.text for each in ours) - Counter(each.text for each in theirs)
    extra = Counter(each.text for each in theirs) - Counter(each.text for each in ours)
    # Models leave out an equation's number.
    number = re.search(r"\((\d+(?:\.\d+)*[a-z]?)\)(?: |$)", block.text)
    if number and missing and not Counter(number[1].replace(".", "")) - missing:
        missing -= Counter(number[1])
        latex += rf" \qquad ({number[1]})"
    unknown = missing.pop(UNKNOWN, 0)
    if missing.total() == extra.total() == 1 and not unknown:
        (wrong,), (right,) = extra, missing
        places = [each for each in theirs if each.text == wrong]
        if len(places) > 1:
            return False  # Nothing says which of them was misread.
        spelling = f"\\{COMMANDS[right]} " if right in COMMANDS else right
        latex = latex[: places[0].start] + spelling + latex[places[0].end :]
    elif missing or extra.total() > unknown or not theirs:
        return False
    block.text, block.origin = latex, "checked"
    return True


class _Symbol(NamedTuple):
    text: str
    start: int
    end: int


def _symbols(latex: str) -> Iterator[_Symbol]:
    """What LaTeX prints, without its brackets and punctuation."""
    for token in _LATEX_TOKEN.finditer(latex):
        text = token[0]
        if text.startswith("\\"):
            text = text[1:] if text[1:] in FUNCTIONS else _SIGNS.get(text[1:], "")
        for letter in unicodedata.normalize("NFKC", text.replace("−", "-")):
            if letter.isalnum() or letter in _COUNTED_SIGNS + UNKNOWN:
                yield _Symbol(letter, *token.span())


class _Placed(NamedTuple):
    """A word of a table, and its cell."""

    text: str
    row: int
    column: int


def _placed_words(table: Table) -> list[_Placed]:
    return [
        _Placed(word, row, column)
        for row, cells in enumerate(table.rows)
        for column, cell in enumerate(cells)
        for word in re.findall(r"\$[^$]*[_^\\][^$]*\$\S*|\S+", cell)
    ]


def check_table(block: Block, replies: list[Block]) -> bool:
    """Puts the layer's words into the model's cells, if each has a place there."""
    found = [reply.table for reply in replies if reply.table]
    if len(found) != 1 or not block.table:
        return False
    ours, theirs = _placed_words(block.table), _placed_words(found[0])
    partners = _pair_words(ours, theirs)
    if partners is None or not _keeps_order(partners, theirs):
        return False
    rows: list[list[list[str]]] = [[[] for _ in row] for row in found[0].rows]
    for true, read in zip(partners, theirs, strict=True):
        rows[read.row][read.column].append(read.text if UNKNOWN in true.text else true.text)
    cells = [[" ".join(words) for words in row] for row in rows]
    block.table = msgspec.structs.replace(found[0], rows=cells)
    block.text, block.origin = tables.table_text(block.table), "checked"
    return True


def _pair_words(ours: list[_Placed], theirs: list[_Placed]) -> list[_Placed] | None:
    """The layer's word for each of the model's: an equal one, or else the most alike."""
    if len(ours) != len(theirs):
        return None
    if all(_likeness(a, b) >= LEAST_LIKENESS for a, b in zip(ours, theirs, strict=True)):
        return ours
    unused: dict[str, list[_Placed]] = {}
    for word in reversed(ours):
        unused.setdefault(word.text, []).append(word)
    equal = [unused[word.text].pop() if unused.get(word.text) else None for word in theirs]
    rest = sorted((word for words in unused.values() for word in words), key=lambda w: w[1:])
    if len(rest) > MOST_MISREAD:
        return None
    partners = []
    for partner, word in zip(equal, theirs, strict=True):
        if partner is None:
            likenesses = [_likeness(candidate, word) for candidate in rest]
            if max(likenesses) < LEAST_LIKENESS:
                return None
            partner = rest.pop(likenesses.index(max(likenesses)))
        partners.append(partner)
    return partners


def _likeness(ours: _Placed, theirs: _Placed) -> float:
    if ours.text == theirs.text or len(ours.text) == len(theirs.text) == 1:
        return 1 if ours.text == theirs.text else LEAST_LIKENESS
    return SequenceMatcher(None, ours.text, theirs.text).ratio()


def _keeps_order(partners: list[_Placed], theirs: list[_Placed]) -> bool:
    """Whether the model's rows run rightwards on the page, and its columns downwards."""
    firsts: dict[tuple[int, int], _Placed] = {}
    for true, read in zip(partners, theirs, strict=True):
        firsts.setdefault((read.row, read.column), true)
    by_row = sorted(firsts)
    by_column = sorted(firsts, key=lambda cell: cell[::-1])
    return all(
        firsts[a].column <= firsts[b].column for a, b in pairwise(by_row) if a[0] == b[0]
    ) and all(firsts[a].row <= firsts[b].row for a, b in pairwise(by_column) if a[1] == b[1])


def check_text(block: Block, replies: list[Block]) -> bool:
    """Fills in the glyphs that the layer does not name, and changes nothing else."""
    reply = " ".join(" ".join(each.text for each in replies).split())
    text = block.text
    if reply and text.count(UNKNOWN) > 0.5 * len(text.replace(" ", "")):
        # A whole font is unknown. The layer still says how much text there is.
        if not 0.7 < len(reply) / len(text) < 1.4:
            return False
        known = Counter(text.replace(UNKNOWN, "").replace(" ", ""))
        if known - Counter(reply):
            return False
        block.text, block.origin = reply, "model"
        block.maths = [formula for each in replies for formula in each.maths]
        return True
    pieces = []
    for _, start, end, their_start, their_end in _differences(text, reply):
        ours, theirs = text[start:end], reply[their_start:their_end]
        is_gap = set(ours.replace(" ", "")) == {UNKNOWN}
        fits = theirs.strip() and len(theirs) <= LONGEST_GLYPH * len(ours) and "$" not in theirs
        pieces.append(theirs if is_gap and fits else ours)
    mended = "".join(pieces)
    if mended != text:
        block.text, block.origin = mended, "checked"
        block.maths = [each for each in re.findall(r"(?=\$([^$]+)\$)", mended) if _was(each, block)]
    return UNKNOWN not in mended


def _was(latex: str, block: Block) -> bool:
    """Whether this is one of the block's formulas, perhaps with its unknown glyphs filled in."""
    filled = f".{{1,{LONGEST_GLYPH}}}"
    return any(
        re.fullmatch(re.escape(each).replace(UNKNOWN, filled), latex) for each in block.maths
    )


def _differences(ours: str, theirs: str) -> list[tuple[str, int, int, int, int]]:
    """As `get_opcodes`, first by words and then by letters, which is far quicker on long text."""
    a, b = re.findall(r"\S+\s*|\s+", ours), re.findall(r"\S+\s*|\s+", theirs)
    found: list[tuple[str, int, int, int, int]] = []
    here = there = 0
    for tag, start, end, their_start, their_end in SequenceMatcher(None, a, b).get_opcodes():
        left, right = "".join(a[start:end]), "".join(b[their_start:their_end])
        steps = [(tag, 0, len(left), 0, len(right))]
        if tag == "replace" and UNKNOWN in left:
            steps = SequenceMatcher(None, left, right).get_opcodes()
        found += [(kind, here + i, here + j, there + k, there + m) for kind, i, j, k, m in steps]
        here, there = here + len(left), there + len(right)
    return found
