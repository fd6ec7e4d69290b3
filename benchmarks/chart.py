"""Draws docs/speed.svg from the speed tables in docs/performance.md, so that the two agree."""

import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CHART = PAGE.with_name("speed.svg")
COLOURS = {"AVX-512": "#2b7bba", "AVX2": "#d9822b"}
TITLE = "Our speed ÷ llama.cpp's, unless a row names another. The dashed line is 1."
LEFT, WIDTH, TOP, BAR, GAP = 270, 480, 54, 12, 6
# A row's name, an optional mark of its machine, two speeds and their ratio.
ROW = re.compile(r"^\| (.+?)(?: [*†])? \| [\d.]+ \| [\d.]+ \| ([\d.]+) ", re.MULTILINE)


def read_ratios(page: str) -> dict[str, dict[str, float]]:
    """By a row's name, and then by machine."""
    ratios: dict[str, dict[str, float]] = {}
    for machine in COLOURS:
        section = page.split(f"### With {machine}\n")[1].split("\n#")[0]
        for name, ratio in ROW.findall(section):
            ratios.setdefault(name, {})[machine] = float(ratio)
    return ratios


def _bar(x: float, y: float, width: float, machine: str) -> str:
    size = f'width="{width:.0f}" height="{BAR - 1}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{COLOURS[machine]}"/>'


def _label(x: float, y: float, text: str, anchor: str = "start") -> str:
    """It stands beside a bar whose top is at `y`."""
    return f'<text x="{x:.0f}" y="{y + 10:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def draw(ratios: dict[str, dict[str, float]]) -> str:
    unit = WIDTH / max(ratio for row in ratios.values() for ratio in row.values())
    parts = [_label(LEFT, 8, TITLE)]
    for index, machine in enumerate(COLOURS):
        x = LEFT + 100 * index
        parts += [_bar(x, 28, BAR, machine), _label(x + BAR + 6, 28, machine)]

    y = TOP
    for name, row in ratios.items():
        parts.append(_label(LEFT - 8, y + BAR * (len(row) - 1) / 2, name, "end"))
        for machine, ratio in row.items():
            parts.append(_bar(LEFT, y, ratio * unit, machine))
            parts.append(_label(LEFT + max(1, ratio) * unit + 6, y, f"{ratio:.2f}×"))
            y += BAR
        y += GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" '
            f'height="{y + 8}" font-family="sans-serif" font-size="11" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            f'<path d="M{LEFT + unit:.0f} {TOP - 6}V{y}" stroke="#222" stroke-dasharray="3"/>',
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    CHART.write_text(draw(read_ratios(PAGE.read_text(encoding="utf-8"))), encoding="utf-8")
