"""Draws docs/performance.svg from the tables in docs/performance.md: python -m benchmarks.plot"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
MET, MISSED = "#2a78b5", "#d1491f"


def main() -> None:
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in PAGE.read_text().splitlines()]
    timed = [(row, found) for row in rows if len(row) == 8 and (found := re.match(r"\**([\d.]+)x", row[7]))]
    figure = Figure((9, 0.19 * len(timed) + 1), layout="constrained")
    axes = figure.subplots()
    for place, (row, limit) in enumerate(timed):
        ratio, most = float(row[6]), float(limit[1])
        colour = MISSED if limit[0].startswith("*") else MET
        axes.plot([ratio, most], [place, place], color=colour, linewidth=1)
        axes.plot(most, place, "|", color="black")
        axes.plot(ratio, place, "o", color=colour, markersize=5)
    axes.set_yticks(range(len(timed)), [f"{row[0]} / {row[3]}" for row, _ in timed], fontsize=7.5)
    axes.set(xscale="log", ylim=(len(timed), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x", color="#dddddd")
    axes.set_title(
        "Our time over the peer's (dot) and its target (tick)\nLeft is faster; red is missed", fontsize=9
    )
    # The same tables give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
