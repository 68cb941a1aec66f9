"""Prints the benchmark as a Markdown table, a row at a time."""

import argparse
import os
import re
from pathlib import Path

from benchmarks import (
    adapters,
    averaging,
    buckets,
    converting,
    families,
    headline,
    live,
    maxtext_run,
    pods,
    proof,
    quantizing,
    saving,
    scaling,
    slow_store,
)
from benchmarks.bench import Bench, Row
from benchmarks.inputs import Inputs
from benchmarks.measure import Measure

MODULES = (
    converting,
    families,
    averaging,
    quantizing,
    saving,
    live,
    maxtext_run,
    adapters,
    proof,
    buckets,
    slow_store,
    scaling,
    pods,
)
GROUPS = {name: group for module in MODULES for name, group in module.GROUPS.items()}

COLUMNS = {"job": 50, "seconds": 7, "MiB": 5, "peer": 21, "its seconds": 11, "its MiB": 7, "ratio": 5}
COLUMNS |= {"at most": 0}


def print_line(*cells: str) -> None:
    padded = (cell.ljust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True))
    print("|", " | ".join(padded), "|", flush=True)


def figures(measure: Measure | None) -> tuple[str, str]:
    if measure is None or not measure.seconds:
        return "", ""
    return f"{measure.seconds:#.3g}".rstrip("."), f"{measure.peak_mib:.0f}" if measure.peak_mib else ""


def print_row(row: Row) -> None:
    ratio = f"{row.ratio:.{3 if row.ratio < 0.2 else 2}f}" if row.ratio else ""
    targets = (target if met else f"**{target}, missed**" for target, met in row.targets().items())
    print_line(row.job, *figures(row.ours), row.peer_name, *figures(row.peer), ratio, "; ".join(targets))


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else os.uname().machine}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", choices=GROUPS, help="the rows to run; by default all")
    parser.add_argument("--headline", action="store_true", help="run the groups of the headline rows too")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each command (default: 3)")
    parser.add_argument(
        "--work",
        type=Path,
        default=Path("build/bench"),
        help="a folder on the disk to measure; all rows need 45 GB, of which 25 GB of inputs stay",
    )
    parser.add_argument("--program", type=Path, default=Path("build/tensorferry"))
    options = parser.parse_args()

    bench = Bench(Inputs(options.program.resolve(), options.work.resolve()), options.repeats)
    print(f"{machine()}; median time and highest peak memory of {options.repeats} runs; syncs counted.\n")
    print_line(*COLUMNS)
    print_line(*("-" * max(width, 3) for width in COLUMNS.values()))
    rows = []
    for group in dict.fromkeys([*options.groups, *headline.GROUP_NAMES * options.headline]) or GROUPS:
        for row in GROUPS[group](bench):
            print_row(row)
            rows.append(row)
    print("", *headline.table(rows), sep="\n")


if __name__ == "__main__":
    main()
