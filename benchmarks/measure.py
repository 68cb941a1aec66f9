"""Times whole processes against each other."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[object]

# A run that takes longer than this is its own warm-up.
LONG_SECONDS = 30


@dataclass
class Measure:
    seconds: float
    peak_mib: float
    spread: Sequence[float] = ()  # the seconds of the fastest run and of the slowest


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def run(command: Command) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"failed with status {done.returncode}: {' '.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


def measure(command: Command, output: Path) -> Measure:
    """One run on a quiet disk. GNU time takes the peak, as a child of this process would inherit ours."""
    remove(output)
    os.sync()
    with tempfile.NamedTemporaryFile("r") as record:
        start = time.perf_counter()
        run(["time", "--format=%M", f"--output={record.name}", *command])
        return Measure(time.perf_counter() - start, int(record.read()) / 1024)


def summary(runs: Sequence[Measure]) -> Measure:
    seconds = [each.seconds for each in runs]
    peak_mib = max(each.peak_mib for each in runs)
    return Measure(statistics.median(seconds), peak_mib, (min(seconds), max(seconds)))


def race(commands: Sequence[Command], output: Path, repeats: int) -> list[Measure]:
    """The median time and the highest peak of each command. They take turns, and all write `output`."""
    runs: list[list[Measure]] = [[] for _ in commands]
    for _ in range(repeats):
        for command, measures in zip(commands, runs, strict=True):
            # The warm-up comes right before: a virtual machine hands idle memory back to its host, and the
            # first touch after a pause can be 30 times slower.
            first = measure(command, output)
            measures.append(first if first.seconds > LONG_SECONDS else measure(command, output))
    remove(output)
    return [summary(measures) for measures in runs]
