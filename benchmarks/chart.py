"""Draw the manual's chart from the jobs suite's output.

python -m benchmarks jobs | python -m benchmarks.chart > docs/speed.svg
"""

import math
import re
import sys

LEFT, WIDTH, BAR = 170, 480, 12
COLOURS = {"the fastest peer": "#08519c", "plain dicts by hand": "#9ecae1"}


def read_jobs(output):
    """Each job's name, and its ratio against each of `COLOURS`."""
    ratios = "".join(rf".*?against {name}: ([\d.]+)" for name in COLOURS)
    return re.findall(rf"^(\w[^\n]*?) +data, ms{ratios}", output, re.MULTILINE | re.DOTALL)


def main():
    jobs = sorted(read_jobs(sys.stdin.read()), key=lambda job: -float(job[1]))
    most = math.ceil(max(float(ratio) for _, *ratios in jobs for ratio in ratios))
    unit = WIDTH // most
    bottom = 50 + len(jobs) * 3 * BAR
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20">Data handling, times as fast as</text>',
    ]
    for number, (name, colour) in enumerate(COLOURS.items()):
        x = 240 + 150 * number
        parts.append(f'<rect x="{x}" y="10" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 16}" y="20">{name}</text>')
    for ratio in range(most + 1):
        x, stroke = LEFT + ratio * unit, "#444" if ratio == 1 else "#ddd"
        parts.append(f'<path d="M{x} 40V{bottom}" stroke="{stroke}"/>')
        parts.append(f'<text x="{x - 7}" y="{bottom + 16}">{ratio}x</text>')
    for number, (name, *ratios) in enumerate(jobs):
        top = 50 + number * 3 * BAR
        parts.append(f'<text x="{LEFT - 8}" y="{top + BAR + 4}" text-anchor="end">{name}</text>')
        for bar, (ratio, colour) in enumerate(zip(ratios, COLOURS.values())):
            y, width = top + bar * BAR, round(float(ratio) * unit)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="{BAR}" fill="{colour}"/>')
    font = 'font-family="sans-serif" font-size="13"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{bottom + 26}" {font}>')
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
