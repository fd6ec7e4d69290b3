"""A bar chart of speed ratios, as SVG."""

from html import escape
from typing import NamedTuple

LEFT, WIDTH, TOP, PITCH = 170, 500, 34, 20


class Bar(NamedTuple):
    name: str
    ratio: float
    goal: float


def draw(bars: list[Bar]) -> str:
    unit = WIDTH / max(max(bar.ratio, bar.goal) for bar in bars)
    bottom, parts = TOP + PITCH * len(bars), []
    for index, (name, ratio, goal) in enumerate(bars):
        y, colour = TOP + PITCH * index, "#2b7bba" if ratio >= goal else "#9dbfda"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio * unit:.0f}" height="15" fill="{colour}"/>',
            f'<path d="M{LEFT + goal * unit:.0f} {y - 1}v17" stroke="#d9730d" stroke-width="2"/>',
            f'<text x="{LEFT + max(ratio, goal) * unit + 6:.0f}" y="{y + 12}">{ratio:.2f}×</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" '
            f'height="{bottom + 8}" font-family="sans-serif" font-size="12" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="{LEFT}" y="18">Speed ÷ the peer\'s. Dashed: equal. Orange: the goal.</text>',
            *parts,
            f'<path d="M{LEFT + unit:.0f} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
            "</svg>\n",
        ]
    )
