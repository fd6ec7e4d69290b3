"""What a page draws besides its text: tables' grids, pictures, bullets and boxes to tick."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from inferry.documents.layer import cells, formulas, prose
from inferry.documents.layer.annotations import tick
from inferry.documents.layer.ink import Ink
from inferry.documents.layer.lines import make_lines
from inferry.documents.layer.records import Part
from inferry.documents.layer.survey import MARGIN
from inferry.documents.layer.words import Inset, Rectangle, Word, around, inset, usual_size
from inferry.documents.records import Block

PICTURE_GAP = 9  # Points. Ink that is closer belongs to one picture.
THINNEST_PICTURE = 7  # Anything thinner is a dotted or slanted line.
LARGEST_ICON = 40
LARGEST_LOGO = (220, 70)
FAINTEST_FILL = 60  # Grey levels. A box that is any paler inside is empty.
MOST_MARKS = 1500  # With more rules or patches, a page is a drawing, and none is looked at singly.


@dataclass
class _Network:
    """Rules that touch each other."""

    area: Rectangle
    level: list[Rectangle] = field(default_factory=list)
    upright: list[Rectangle] = field(default_factory=list)


class Graphics(NamedTuple):
    words: list[Word]  # Those that are in no table and no picture.
    insets: list[Inset]
    backdrops: list[Inset]  # Pictures that lie behind the text, and so have no place in its order.


def read_graphics(ink: Ink, words: list[Word], sheet: Rectangle, known: Container[str]) -> Graphics:
    level, upright, patches = ink.drawings()
    images = [image for image in ink.images if sheet.touches(image) and not ink.is_flat(image)]
    if len(level) + len(upright) > MOST_MARKS:
        patches, level, upright = patches + level + upright, [], []
    networks = _networks(level, upright)
    if len(patches) <= MOST_MARKS:
        words, networks, patches = _read_tick_boxes(ink, words, networks, patches)
        bars = [each.area for each in networks if not each.upright]
        bars += [patch for patch in patches if patch.height <= 4.1 and patch.width > 3]
        size = usual_size(words)
        words = formulas.build_fractions(formulas.attach_limits(words, size), bars, size)
        words, patches = _read_marks(words, patches)
    areas = [
        area
        for area in _cluster(patches + images + _flat_arcs(networks, patches))
        if _is_picture(area)
    ]
    insets: list[Inset] = []
    frames = []
    for network in sorted(networks, key=lambda each: -each.area.width * each.area.height):
        inside = [word for word in words if network.area.holds(word)]
        covered = sum(area.width * area.height for area in areas if network.area.holds(area))
        is_plain = covered < 0.25 * network.area.width * network.area.height
        table = is_plain and cells.ruled_table(network.level, network.upright, inside, known)
        if table:
            insets.append(table)
            words = _without(words, inside)
        elif network.upright and not _is_running_text(inside):
            frames.append(network.area)
    # A chart's axes and a diagram's boxes are part of it.
    drawn = areas + [frame for frame in frames if any(frame.touches(area, 3) for area in areas)]
    backdrops = []
    for area in _cluster(drawn):
        area = _within(area, sheet)
        inside = [word for word in words if area.holds(word)]
        has_image = any(area.holds(image) for image in images)
        may_have_text = has_image or not inside or _has_outlined_text(area, patches)
        part = picture_part(needs_model=may_have_text and not _is_ornament(area, sheet))
        if _is_running_text(inside) or (inside and _is_most_of(area, sheet) and has_image):
            if part.need:
                backdrops.append(inset(area, part))
        elif inside and not may_have_text and len(make_lines(inside)) == 1:
            continue  # A rounded box or a badge around a few words.
        else:
            _add_labels(part, inside, known)
            insets.append(inset(area, part))
            words = _without(words, inside)
    return Graphics(words, insets, backdrops)


def picture_part(needs_model: bool) -> Part:
    return Part(Block(label="picture", origin="layer"), "picture" if needs_model else None)


def _add_labels(part: Part, words: list[Word], known: Container[str]) -> None:
    """A picture's text is that of its labels, with a line for each."""
    phrases = [phrase for line in make_lines(words) for phrase in line.phrases()]
    written = [prose.write([phrase], known) for phrase in phrases]
    block = part.block
    part.labels = [phrase.box for phrase in phrases]
    block.text = "\n".join(each.text for each in written)
    block.maths = list(dict.fromkeys(formula for each in written for formula in each.maths))


def _without(words: list[Word], taken: list[Word]) -> list[Word]:
    gone = set(taken)
    return [word for word in words if word not in gone]


def _within(area: Rectangle, sheet: Rectangle) -> Rectangle:
    right, bottom = min(area.right, sheet.right), min(area.bottom, sheet.bottom)
    return Rectangle(max(area.left, 0), max(area.top, 0), right, bottom)


def _is_most_of(area: Rectangle, sheet: Rectangle) -> bool:
    return area.width * area.height > 0.5 * sheet.width * sheet.height


def _is_picture(area: Rectangle) -> bool:
    return min(area.width, area.height) >= THINNEST_PICTURE and max(area.width, area.height) >= 20


def _is_ornament(area: Rectangle, sheet: Rectangle) -> bool:
    """An icon, or a logo in the margin, which would otherwise cost a request on every page."""
    is_in_margin = min(area.y, sheet.height - area.y) < MARGIN * sheet.height
    is_logo = is_in_margin and area.width < LARGEST_LOGO[0] and area.height < LARGEST_LOGO[1]
    return is_logo or max(area.width, area.height) < LARGEST_ICON


def _is_running_text(words: list[Word]) -> bool:
    phrases = [phrase for line in make_lines(words) for phrase in line.phrases()]
    in_long_phrases = sum(len(each.text) for each in phrases if len(each.text) >= 35)
    return in_long_phrases > max(60, 0.5 * sum(len(each.text) for each in phrases))


def _has_outlined_text(area: Rectangle, patches: list[Rectangle]) -> bool:
    """Letters that were turned into drawings leave patches of the shape of words."""
    like_words = (
        patch for patch in patches if 5 < patch.height < 40 and patch.width > 1.5 * patch.height
    )
    return sum(map(area.holds, like_words)) >= 3


def _cluster(areas: list[Rectangle]) -> list[Rectangle]:
    """The boxes around areas that are near each other."""
    while True:
        finished: list[Rectangle] = []
        growing: list[Rectangle] = []
        for area in sorted(areas, key=lambda area: area.top):
            finished += [each for each in growing if each.bottom + PICTURE_GAP < area.top]
            growing = [each for each in growing if each.bottom + PICTURE_GAP >= area.top]
            near = [each for each in growing if each.touches(area, PICTURE_GAP)]
            growing = [each for each in growing if each not in near] + [around([area, *near])]
        if len(finished) + len(growing) == len(areas):
            return finished + growing
        areas = finished + growing


def _flat_arcs(networks: list[_Network], patches: list[Rectangle]) -> list[Rectangle]:
    """The flat part of a wide curve passes for a rule, and the rest of the curve touches it."""
    curves = [patch for patch in patches if max(patch.width, patch.height) > 14]
    lone = (each.area for each in networks if not (each.level and each.upright))
    return [
        rule
        for rule in lone
        if max(rule.width, rule.height) < 100 and any(rule.touches(curve, 2) for curve in curves)
    ]


def _networks(level: list[Rectangle], upright: list[Rectangle]) -> list[_Network]:
    networks = [_Network(rule, level=[rule]) for rule in level]
    for rule in upright:
        joined = _Network(rule, upright=[rule])
        apart = []
        for network in networks:
            if network.area.touches(rule, 3) and any(x.touches(rule, 3) for x in network.level):
                joined.area = around([joined.area, network.area])
                joined.level += network.level
                joined.upright += network.upright
            else:
                apart.append(network)
        networks = [*apart, joined]
    return networks


def _read_marks(words: list[Word], patches: list[Rectangle]) -> tuple[list[Word], list[Rectangle]]:
    """Browsers draw a list's bullets, and TeX draws its underscores. Both become words."""
    marks, others = [], []
    for patch in patches:
        mark = None
        if max(patch.width, patch.height) <= 10:
            row = [word for word in words if word.top < patch.y < word.bottom + 1]
            if not any(word.left < patch.x < word.right for word in row):
                mark = _underscore(patch, row) or _bullet(patch, row)
        if mark:
            marks.append(mark)
        else:
            others.append(patch)
    return words + marks, others


def _mark(text: str, left: float, right: float, like: Word) -> Word:
    return Word(
        left, like.top, right, like.bottom, text, like.baseline, like.size, like.font, like.order
    )


def _underscore(patch: Rectangle, row: list[Word]) -> Word | None:
    before = [word for word in row if abs(patch.left - word.right) < 3]
    after = [word for word in row if abs(word.left - patch.right) < 3]
    if before and after and patch.height <= 4.1 and abs(patch.y - before[0].baseline) < 2.5:
        return _mark("_", before[0].right, after[0].left, before[0])
    return None


def _bullet(patch: Rectangle, row: list[Word]) -> Word | None:
    near = [word for word in row if word.touches(patch, 2 * word.size)]
    if not near or abs(patch.width - patch.height) > 2.1 or patch.width < 3:
        return None
    first = min(near, key=lambda word: word.left)
    if first.left < patch.right or abs(patch.y - first.y) > 0.3 * first.size:
        return None
    bullet = _mark("•", patch.left, patch.right, first)
    bullet.kind = "bullet"
    return bullet


def _read_tick_boxes(
    ink: Ink, words: list[Word], networks: list[_Network], patches: list[Rectangle]
) -> tuple[list[Word], list[_Network], list[Rectangle]]:
    """A form that has been printed to PDF has only squares or rings, and what was put in them."""

    def is_box(area: Rectangle) -> bool:
        if not (8.1 < area.width < 22 and abs(area.width - area.height) < 2.1):
            return False
        near = [
            word for word in words if word.touches(area, 20) and word.top < area.y < word.bottom
        ]
        inside = [word for word in near if word.touches(area, -2)]
        is_bullet = area not in squares and any(area.width < 0.85 * word.size for word in near)
        return len(near) > len(inside) and all(map(_is_cross, inside)) and not is_bullet

    def middle(area: Rectangle) -> Rectangle:
        reach = 0.25 * area.width
        return Rectangle(area.x - reach, area.y - reach, area.x + reach, area.y + reach)

    def is_empty(area: Rectangle) -> bool:
        return ink.is_flat(middle(area)) and ink.darkness(middle(area), area) < FAINTEST_FILL

    squares = [each.area for each in networks if len(each.level) > 1 < len(each.upright)]
    candidates = list(filter(is_box, squares + patches))
    # What is solid or round may as well be an icon or a chart's key, unless an empty one is there.
    empty = [area.width for area in candidates if is_empty(area)]
    boxes: list[Rectangle] = []
    for area in candidates:
        is_marked_square = area in squares and not ink.is_flat(middle(area))
        has_twin = any(abs(area.width - width) < 3 for width in empty)
        if (is_marked_square or has_twin) and not any(box.holds(area) for box in boxes):
            boxes.append(area)
    for area in boxes:
        crosses = [word for word in words if area.holds(word) and word.kind == "text"]
        words = [*_without(words, crosses), tick(area, bool(crosses) or not is_empty(area))]
    return (
        words,
        [each for each in networks if each.area not in boxes],
        [patch for patch in patches if not any(box.holds(patch) for box in boxes)],
    )


def _is_cross(word: Word) -> bool:
    return len(word.text) == 1 and (
        word.text in "xX×✓✔✕✖✗✘■●\ufffd" or "Dingbats" in word.font.name
    )
