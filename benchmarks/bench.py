"""What every group of rows is made with."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import peers
from benchmarks.inputs import MODELS, Inputs
from benchmarks.measure import Command, Measure, race

DEFAULT_BUDGET_MIB = 256 * len(os.sched_getaffinity(0))


@dataclass
class Row:
    job: str
    ours: Measure
    peer_name: str = ""
    peer: Measure | None = None
    most_ratio: float | None = None
    most_mib: float | None = None
    most_seconds: float | None = None
    other_targets: dict[str, bool] = field(default_factory=dict, kw_only=True)

    @property
    def ratio(self) -> float | None:
        return self.ours.seconds / self.peer.seconds if self.peer else None

    def targets(self) -> dict[str, bool]:
        """Each target, and whether it is met."""
        limits = {
            "{:.3g}x": (self.most_ratio, self.ratio or 0),
            "{:g} s": (self.most_seconds, self.ours.seconds),
            "{:.0f} MiB": (self.most_mib, self.ours.peak_mib),
        }
        met = {form.format(most): value <= most for form, (most, value) in limits.items() if most}
        return met | self.other_targets


def memory_bound(model: str, budget_mib: int = DEFAULT_BUDGET_MIB, copies: int = 1) -> float:
    """The budget, 32 MiB, and 2 KiB a tensor."""
    return budget_mib + 32 + 2 * copies * len(MODELS[model][0]().tensors) / 1024


@dataclass
class Bench:
    inputs: Inputs
    repeats: int

    @property
    def output(self) -> Path:
        return self.inputs.folder / "output"

    @property
    def python(self) -> Command:
        """An interpreter that imports the package which was built with the program."""
        return ["env", f"PYTHONPATH={self.inputs.program.parent}/python", sys.executable]

    def ours(self, *args: object) -> Command:
        return [self.inputs.program, *args]

    def convert(self, source: Path, *flags: str) -> Command:
        return self.ours("convert", source, self.output, *flags)

    def race(self, *commands: Command) -> list[Measure]:
        return race(commands, self.output, self.repeats)

    def versus(
        self, job: str, command: Command, peer_name: str, peer_command: Command, *targets: float | None
    ) -> Row:
        ours, peer = self.race(command, peer_command)
        return Row(job, ours, peer_name, peer, *targets)

    def versus_copy(self, job: str, source: Path, flags: Sequence[str], *targets: float) -> Row:
        copy = peers.copy(source, self.output)
        return self.versus(job, self.convert(source, *flags), "cp + sync", copy, *targets)


Groups = dict[str, Callable[[Bench], Iterator[Row]]]
