"""Prints the benchmark as a Markdown table, a row at a time."""

import argparse
import os
import re
from pathlib import Path

from benchmarks import adapters, buckets, maxtext_run, proof, rows, scaling
from benchmarks.inputs import Inputs
from benchmarks.measure import Measure
from benchmarks.rows import Bench, Row

MODULES = (rows, maxtext_run, adapters, proof, buckets, scaling)
GROUPS = {name: group for module in MODULES for name, group in module.GROUPS.items()}

COLUMNS = {"job": 44, "seconds": 7, "MiB": 5, "peer": 17, "its seconds": 11, "its MiB": 7, "ratio": 6}
COLUMNS |= {"target": 21, "result": 6}


def print_line(*cells: str) -> None:
    padded = (cell.ljust(width) for cell, width in zip(cells, COLUMNS.values(), strict=True))
    print("|", " | ".join(padded), "|", flush=True)


def figures(measure: Measure | None) -> tuple[str, str]:
    return (f"{measure.seconds:.3f}", f"{measure.peak_mib:.0f}") if measure else ("", "")


def print_row(row: Row) -> None:
    ratio = f"{row.ours.seconds / row.peer.seconds:.2f}x" if row.peer else ""
    result = {True: "met", False: "MISSED", None: ""}[row.met]
    print_line(row.job, *figures(row.ours), row.peer_name, *figures(row.peer), ratio, row.target, result)


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else os.uname().machine}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", choices=GROUPS, help="the rows to run; by default all")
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
    print_line(*("-" * width for width in COLUMNS.values()))
    for group in options.groups or GROUPS:
        for row in GROUPS[group](bench):
            print_row(row)


if __name__ == "__main__":
    main()
