"""A bar chart of speed ratios, as SVG."""

from html import escape

LEFT, WIDTH, TOP, PITCH = 240, 480, 34, 20


def draw(ratios: dict[str, float]) -> str:
    unit = WIDTH / max(1, *ratios.values())
    bottom = TOP + PITCH * len(ratios)
    parts = []
    for index, (name, ratio) in enumerate(ratios.items()):
        y = TOP + PITCH * index
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio * unit:.0f}" height="15" fill="#2b7bba"/>',
            f'<text x="{LEFT + max(1, ratio) * unit + 6:.0f}" y="{y + 12}">{ratio:.2f}×</text>',
        ]
    title = "Our speed ÷ llama.cpp's, unless a row names another. The dashed line is 1."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" '
            f'height="{bottom + 8}" font-family="sans-serif" font-size="12" fill="#222">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="{LEFT}" y="18">{title}</text>',
            *parts,
            f'<path d="M{LEFT + unit:.0f} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
            "</svg>\n",
        ]
    )
