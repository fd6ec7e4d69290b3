"""Inline maths in a block's text, and how it is told from a printed dollar sign.

A formula stands in the text as `$LATEX$`, and its LaTeX is listed in `Block.maths`. It holds no
dollar sign itself. Every other dollar sign is text, so a price needs no escape in the JSON.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec

from inferry.documents.records import Block

LONGEST_FORMULA = 1000  # Characters. It bounds the search from each opening sign.
# What stands between dollar signs, with any escaped ones, or between `\(` and `\)`.
_CANDIDATE = re.compile(
    rf"(?<!\\)\$(?P<dollars>(?:[^$\\]|\\.){{1,{LONGEST_FORMULA}}})\$"
    rf"|\\\((?P<brackets>(?:[^\\]|\\[^()]){{1,{LONGEST_FORMULA}}})\\\)"
)
_SIGN_OF_LATEX = re.compile(r"\\[A-Za-z]|[_^]\s*[{\w]")
_PROSE_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{3,}\s")
_PRICE_AND_WORD = re.compile(r"\d[\d.,]*\s+[^\W\d_]{2}")
_UNFINISHED = tuple("-–—+=/,;:([<>")  # The `5-` of `$5-$10`.
# What a lone superscript or subscript belongs to: a letter that is a word by itself, or a number.
_BASE = re.compile(r"(?<![\w\\$])(?:[A-Za-z]|\d+(?:\.\d+)?)$")
_LONGEST_BASE = 24
_SCRIPT = re.compile(r"([_^])\{([^{}]*)\}")


class Piece(NamedTuple):
    """A run of plain text, or the LaTeX of one formula."""

    text: str
    is_maths: bool = False


def split(text: str, maths: Collection[str]) -> list[Piece]:
    """The pieces of a block's text, or of one of its cells. `maths` is the block's."""
    if not maths:
        return [Piece(text)]
    known = maths if isinstance(maths, set | frozenset) else set(maths)
    parts = text.split("$")
    pieces = []
    plain = [parts[0]]
    index = 1
    while index < len(parts):
        if parts[index] in known and index + 1 < len(parts):
            pieces += [Piece("$".join(plain)), Piece(parts[index], is_maths=True)]
            plain = [parts[index + 1]]
            index += 2
        else:
            plain.append(parts[index])
            index += 1
    pieces.append(Piece("$".join(plain)))
    return [piece for piece in pieces if piece.text]


def formula(latex: str) -> str:
    """LaTeX in the form that `Block.maths` lists: on one line, and with no dollar sign."""
    return " ".join(re.sub(r"\\?\$", r"\\text{\\textdollar}", latex).split())


def mark(block: Block) -> None:
    """Finds the inline formulas in what a model wrote, and lists them in `block.maths`."""
    if block.label in ("code", "formula") or block.maths:
        return
    found: dict[str, None] = {}

    def rewrite(text: str) -> str:
        pieces = _attach_scripts(_find(text))
        found.update((piece.text, None) for piece in pieces if piece.is_maths)
        return "".join(f"${piece.text}$" if piece.is_maths else piece.text for piece in pieces)

    block.text = rewrite(block.text)
    if block.table:
        rows = [[rewrite(cell) for cell in row] for row in block.table.rows]
        block.table = msgspec.structs.replace(block.table, rows=rows)
    block.maths = list(found)


def _find(text: str) -> Iterator[Piece]:
    start = position = 0
    while match := _CANDIDATE.search(text, position):
        latex = match["brackets"] or match["dollars"]
        following = text[match.end() : match.end() + 1]
        if latex.strip() and (match["brackets"] or _is_formula(latex, following)):
            yield Piece(text[start : match.start()].replace("\\$", "$"))
            yield Piece(formula(latex), is_maths=True)
            start = position = match.end()
        else:
            position = match.start() + 1
    yield Piece(text[start:].replace("\\$", "$"))


def _is_formula(latex: str, following: str) -> bool:
    """Whether two dollar signs enclose maths, and are not those of two prices."""
    is_tight = latex == latex.strip()
    if _SIGN_OF_LATEX.search(latex):
        # Some models leave a space inside each sign. After a price, there is one only at the end.
        return is_tight or latex[0].isspace() or not _PROSE_WORD.search(latex)
    if not is_tight or following.isalnum() or latex.endswith(_UNFINISHED):
        return False
    return not _PROSE_WORD.search(latex) and not _PRICE_AND_WORD.match(latex)


def _attach_scripts(found: Iterator[Piece]) -> list[Piece]:
    """Mends granite-docling's `h$_{n}$$_{+}$$_{1}$`, which has a formula for each small letter."""
    pieces: list[Piece] = []
    for piece in found:
        if not piece.text:
            continue
        is_script = piece.is_maths and piece.text.startswith(("_", "^"))
        if is_script and pieces and not pieces[-1].is_maths and (base := _base_of(pieces[-1].text)):
            if before := pieces.pop().text.removesuffix(base):
                pieces.append(Piece(before))
            piece = Piece(base + piece.text, is_maths=True)
        last = pieces[-1] if pieces else Piece("")
        if piece.is_maths and last.is_maths and len(last.text) < LONGEST_FORMULA:
            pieces[-1] = Piece(_join(last.text, piece.text), is_maths=True)
        else:
            pieces.append(piece)
    return pieces


def _base_of(text: str) -> str:
    match = _BASE.search(text, max(0, len(text) - _LONGEST_BASE))
    return match[0] if match else ""


def _join(first: str, second: str) -> str:
    """`h_{n}` and `_{+}` make `h_{n+}`, since LaTeX refuses two subscripts in a row."""
    new = _SCRIPT.fullmatch(second)
    last = _SCRIPT.fullmatch(first, max(0, first.rfind("{") - 1))
    if new and last and new[1] == last[1]:
        first, second = first[:-1], new[2] + "}"
    runs_into_command = re.search(r"\\[A-Za-z]+$", first) and second[0].isalpha()
    return f"{first} {second}" if runs_into_command else first + second
