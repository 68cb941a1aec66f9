"""Draws docs/performance.svg from the first table of docs/performance.md: python -m benchmarks.plot"""

import itertools
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
OURS, PEERS = "#2a78b5", "#b9bec4"
# A bar of more than this share leaves no space for its label beside it, so the label goes inside.
LONG_BAR = 0.5


def main() -> None:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), PAGE.read_text().splitlines())
    table = list(itertools.takewhile(lambda line: line.startswith("|"), lines))[2:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table]
    figure = Figure((9, 0.34 * len(rows) + 0.9), layout="constrained", facecolor="white")
    axes = figure.subplots()
    for place, (_, ours, _, peer, theirs, _, speed_up) in enumerate(rows):
        our_seconds, their_seconds = ours.split()[0], theirs.split()[0]
        share = float(our_seconds) / float(their_seconds)
        axes.barh(place, 1, 0.8, color=PEERS, label="the tool that it is compared with" * (place == 0))
        axes.barh(place, share, 0.6, color=OURS, label="tensorferry" * (place == 0))
        start, color = (0, "white") if share > LONG_BAR else (share, "black")
        label = f"{our_seconds} s, {speed_up} as fast"
        axes.text(start + 0.01, place, label, color=color, va="center", fontsize=9)
        axes.text(max(share, 1) + 0.01, place, f"{peer}: {their_seconds} s", va="center", fontsize=9)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows], fontsize=9)
    axes.set(xlim=(0, 1.65), xticks=[], ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, reverse=True)
    figure.suptitle(
        "Time taken on two cores, as a share of the other tool's (shorter is faster)", fontsize=11
    )
    # The same table gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
