"""Maths that is stacked: fractions, roots, operators with limits, and displayed formulas."""

from collections.abc import Iterator, Sequence

from inferry.documents.layer.latex import FUNCTIONS, RELATION, maths_share, write_formula
from inferry.documents.layer.lines import Line, make_lines
from inferry.documents.layer.markers import MARKER
from inferry.documents.layer.records import Part
from inferry.documents.layer.words import (
    Font,
    Inset,
    Rectangle,
    Word,
    around,
    inset,
    overlap_across,
    overlap_down,
)
from inferry.documents.records import Block

LONGEST_BAR = 400  # Points.
_TAKE_LIMITS = ("∑", "∏", "⋃", "⋂", "lim", "max", "min", "sup", "inf")


def attach_limits(words: list[Word], size: float) -> list[Word]:
    """Makes one word of each large operator or tall bracket and the small type around it."""
    small = [word for word in words if word.size < 0.87 * size and not word.angle]
    taken: set[Word] = set()
    built = []
    for sign in words:
        is_tall = sign.font.extension and sign.height > 1.3 * size and sign.text not in "√([{"
        if not (is_tall or sign.text in _TAKE_LIMITS) or sign.size < 0.87 * size:
            continue
        near = [word for word in small if word not in taken and word.touches(sign, 8 * size)]
        limits = {
            script: _limit(sign, near, side) or (_corner(sign, near, side) if is_tall else [])
            for script, side in (("_", 1), ("^", -1))
        }
        if parts := limits["_"] + limits["^"]:
            latex = write_formula(Line.of([sign])) + "".join(
                f"{script}{{{write_formula(Line.of(limit))}}}"
                for script, limit in limits.items()
                if limit
            )
            built.append(_built(latex, [sign, *parts], sign.baseline, size))
            taken.update([sign, *parts])
    return [word for word in words if word not in taken] + built


def _chains(words: list[Word]) -> Iterator[list[Word]]:
    """Runs of words with no room between them."""
    for line in make_lines(words):
        chain = [line.words[0]]
        for word in line.words[1:]:
            if word.left - max(each.right for each in chain) > 0.2 * line.size:
                yield chain
                chain = []
            chain.append(word)
        yield chain


def _limit(sign: Word, near: list[Word], side: int) -> list[Word]:
    """What is centred just above a sign, for a `side` of -1, or just below it."""
    beyond = [word for word in near if -0.9 * sign.size < overlap_down(word, sign) < 1]
    for chain in _chains([word for word in beyond if (word.y - sign.y) * side > 0]):
        area = around(chain)
        if abs(area.x - sign.x) < 1.5 and overlap_down(area, sign) > -0.45 * sign.size:
            return chain
    return []


def _corner(sign: Word, near: list[Word], side: int) -> list[Word]:
    """What stands at a tall sign's upper or lower right."""
    level = [
        word
        for word in near
        if word.left > sign.left and overlap_down(word, sign) > -1
        if (word.y - sign.y) * side > 0.3 * sign.height
    ]
    return next((each for each in _chains(level) if each[0].left < sign.right + 1.5), [])


def build_fractions(words: list[Word], bars: list[Rectangle], size: float) -> list[Word]:
    """Makes one word of each fraction and each root, the innermost first."""
    for bar in sorted(bars, key=lambda bar: bar.width):
        if bar.width > LONGEST_BAR:
            break
        near = [word for word in words if word.touches(bar, 0.7 * size) and not word.angle]
        if built := _root(bar, near) or _fraction(bar, near, size):
            whole, parts = built
            words = [word for word in words if word not in parts] + [whole]
    return words


def _beside(bar: Rectangle, near: list[Word], side: int) -> list[Word]:
    """The words just above a bar, for a `side` of -1, or just below it."""
    found = [
        word
        for word in near
        if (word.y - bar.y) * side > 0 and overlap_across(word, bar) > min(2.5, word.width / 2)
    ]
    lines = make_lines(found)
    return lines[0 if side > 0 else -1].words if lines else []


def _fraction(bar: Rectangle, near: list[Word], size: float) -> tuple[Word, list[Word]] | None:
    above, below = _beside(bar, near, -1), _beside(bar, near, 1)
    if not (above and below):
        return None
    top, bottom = Line.of(above), Line.of(below)
    slack = 2 + 0.15 * size
    is_centred = max(abs(top.x - bar.x), abs(bottom.x - bar.x)) < slack
    fills_bar = abs(max(top.width, bottom.width) - bar.width) < 2 * slack
    has_cells = len(top.phrases()) + len(bottom.phrases()) > 2
    # An underlined word, or a sum in a column of figures, has neither maths nor small type.
    is_maths = top.size < 0.87 * size or any(
        word.font.maths or word.kind == "latex" or (word.font.italic and len(word.text) <= 2)
        for word in near
    )
    if not (is_centred and fills_bar and is_maths) or has_cells:
        return None
    latex = f"\\frac{{{write_formula(top)}}}{{{write_formula(bottom)}}}"
    return _built(latex, above + below, bar.y + 0.25 * size, size), above + below


def _root(bar: Rectangle, near: list[Word]) -> tuple[Word, list[Word]] | None:
    corner = Rectangle(bar.left, bar.top, bar.left, bar.bottom)
    signs = [word for word in near if word.text == "√" and word.touches(corner, 3)]
    below = [word for word in _beside(bar, near, 1) if word not in signs[:1]]
    if not (signs and below):
        return None
    line = Line.of(below)
    parts = [signs[0], *below]
    return _built(f"\\sqrt{{{write_formula(line)}}}", parts, line.baseline, line.size), parts


def _built(latex: str, parts: list[Word], baseline: float, size: float) -> Word:
    area, order = around(parts), min(word.order for word in parts)
    sides = (area.left, area.top, area.right, area.bottom)
    return Word(*sides, latex, baseline, size, Font(maths=True), order, kind="latex")


def displayed_formulas(lines: Sequence[Line], body_size: float) -> list[Line | Inset]:
    """The lines of a column, with those of each displayed formula replaced by that formula."""
    flow: list[Line | Inset] = []
    index = 0
    while index < len(lines):
        group = [lines[index]]
        index += 1
        if not _is_formula(group[0]):
            flow.append(group[0])
            continue
        while flow and isinstance(last := flow[-1], Line) and _is_part(last, group, body_size):
            group.insert(0, last)
            flow.pop()
        while index < len(lines) and _is_part(lines[index], group, body_size):
            group.append(lines[index])
            index += 1
        if len(group) == 1 and not _is_set_apart(lines, index - 1):
            flow.append(group[0])
            continue
        block = Block(label="formula", text=" ".join(map(_write_line, group)), origin="layer")
        # How several lines relate, as in a matrix or a binomial, is left to the model.
        flow.append(inset(around(group), Part(block, "formula" if len(group) > 1 else None)))
    return flow


def _write_line(line: Line) -> str:
    return r" \quad ".join(map(write_formula, line.phrases()))


def prose_words(line: Line) -> int:
    return sum(
        sum(map(str.isalpha, word.text)) >= 3
        for word in line.words
        if not (word.font.maths or word.font.monospaced) and word.text not in FUNCTIONS
    )


def _has_tall_signs(line: Line) -> bool:
    return any(word.font.extension or word.kind == "latex" for word in line.words)


def _is_formula(line: Line) -> bool:
    if line.words[0].font.monospaced or prose_words(line) > 2 or MARKER.match(line.text):
        return False
    if _has_tall_signs(line):
        return prose_words(line) < 2 or maths_share(line) > 0.6
    return bool(RELATION.search(line.text)) and prose_words(line) < 2 and maths_share(line) > 0.5


def _is_part(line: Line, group: list[Line], body_size: float) -> bool:
    """Whether a line is stacked on the formula's. The next of several equations is not."""
    tall = (word for each in group for word in each.words if word.font.extension)
    if any(word.top < line.y < word.bottom for word in tall):  # As the rows beside a brace are.
        return True
    if line.share("monospaced") or (prose_words(line) and not _is_formula(line)):
        return False
    overlap = overlap_down(line, around(group))
    if "=" in line.text and any("=" in each.text for each in group) and line.size >= body_size:
        return overlap > 0.3 * body_size
    has_brackets = any(word.font.extension for each in (*group, line) for word in each.words)
    return overlap > (-0.5 if has_brackets or line.size < 0.87 * body_size else 0) * body_size


def _is_set_apart(lines: Sequence[Line], index: int) -> bool:
    """A paragraph's last line may be all maths too, but is neither indented nor spaced."""
    line = lines[index]
    if line.left - min(each.left for each in lines) > 2 * line.size or not index:
        return True
    return line.top - lines[index - 1].bottom > 0.6 * line.size
