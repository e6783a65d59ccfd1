"""Draw the manual's chart from the container suite's output.

python -m benchmarks container | python -m benchmarks.chart > docs/speed.svg
"""

import re
import sys

LEFT, UNIT, BAR = 100, 90, 8
COLOURS = {"tiny": "#9ecae1", "small": "#4292c6", "large": "#08519c"}


def main():
    summary = sys.stdin.read().split("times faster than tensordict")[1]
    rows = re.findall(r"^(\w[\w ]*?) +([\d.]+)x +([\d.]+)x +([\d.]+)x +[\d.]+x$", summary, re.MULTILINE)
    bottom = 50 + len(rows) * 4 * BAR
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20">Times faster than tensordict</text>',
    ]
    for number, (size, colour) in enumerate(COLOURS.items()):
        x = 400 + 80 * number
        parts.append(
            f'<rect x="{x}" y="10" width="12" height="12" fill="{colour}"/><text x="{x + 16}" y="20">{size}</text>'
        )
    for ratio in range(7):
        x, stroke = LEFT + ratio * UNIT, "#444" if ratio == 1 else "#ddd"
        parts.append(
            f'<path d="M{x} 40V{bottom}" stroke="{stroke}"/><text x="{x - 7}" y="{bottom + 16}">{ratio}x</text>'
        )
    for number, (name, *ratios) in enumerate(rows):
        y = 48 + number * 4 * BAR
        parts.append(f'<text x="{LEFT - 8}" y="{y + 2 * BAR}" text-anchor="end">{name}</text>')
        for bar, (ratio, colour) in enumerate(zip(ratios, COLOURS.values())):
            width = float(ratio) * UNIT
            parts.append(f'<rect x="{LEFT}" y="{y + bar * BAR}" width="{width:.0f}" height="{BAR}" fill="{colour}"/>')
    font = 'font-family="sans-serif" font-size="13"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{bottom + 26}" {font}>')
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
