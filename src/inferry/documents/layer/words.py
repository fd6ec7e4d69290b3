"""Words and their geometry. Positions are in points, from the upright page's top left corner."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from inferry.documents.layer.records import Part
from inferry.documents.records import Box

# A word's box reaches this far above and below its baseline, in ems, whatever its letters.
ASCENT = 0.76
DESCENT = 0.2


class Font(NamedTuple):
    name: str = ""
    bold: bool = False
    italic: bool = False
    monospaced: bool = False
    maths: bool = False
    embedded: bool = True
    extension: bool = False  # TeX's font of large operators and tall brackets.


class Boxed(Protocol):
    left: float
    top: float
    right: float
    bottom: float


@dataclass(slots=True, eq=False)
class Rectangle:
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        return (self.top + self.bottom) / 2

    @property
    def box(self) -> Box:
        return round(self.left, 1), round(self.top, 1), round(self.right, 1), round(self.bottom, 1)

    def holds(self, other: "Rectangle", margin: float = 0) -> bool:
        """Whether the other's centre lies within it."""
        return (
            self.left - margin <= other.x <= self.right + margin
            and self.top - margin <= other.y <= self.bottom + margin
        )

    def touches(self, other: "Rectangle", margin: float = 0) -> bool:
        return min(overlap_across(self, other), overlap_down(self, other)) >= -margin


@dataclass(slots=True, eq=False)
class Word(Rectangle):
    """Characters of one font and size, on one baseline, with no space between them.

    A form's value, a phrase that is not upright, and a fraction in LaTeX are each one word too.
    """

    text: str
    baseline: float
    size: float
    font: Font
    order: int = 0  # Its place in the page's content.
    spaced: bool = False  # The content has a space before it.
    angle: int = 0  # Degrees clockwise from upright.
    invisible: bool = False  # It is drawn in a way that leaves no ink.
    grey: int | None = None  # The brightness of its fill, where it has no outline.
    kind: Literal["text", "field", "tick", "bullet", "latex"] = "text"


@dataclass(slots=True, eq=False)
class Inset(Rectangle):
    """A finished block, such as a table or a picture, that takes its place among the words."""

    part: Part


def around(items: Iterable[Boxed]) -> Rectangle:
    lefts, tops, rights, bottoms = zip(
        *((item.left, item.top, item.right, item.bottom) for item in items), strict=True
    )
    return Rectangle(min(lefts), min(tops), max(rights), max(bottoms))


def inset(area: Rectangle, part: Part) -> Inset:
    part.block.box = area.box
    return Inset(area.left, area.top, area.right, area.bottom, part)


def overlap_across(a: Boxed, b: Boxed) -> float:
    """The width that both cover. It is negative where there is a gap between them."""
    return min(a.right, b.right) - max(a.left, b.left)


def overlap_down(a: Boxed, b: Boxed) -> float:
    return min(a.bottom, b.bottom) - max(a.top, b.top)


def count_letters(words: Iterable[Word]) -> int:
    return sum(len(word.text) for word in words)


def usual_size(words: Sequence[Word]) -> float:
    """The size that most of the characters have."""
    sizes: Counter[float] = Counter()
    for word in words:
        sizes[word.size] += len(word.text)
    return max(sizes, key=lambda size: (sizes[size], size), default=10)
