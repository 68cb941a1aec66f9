"""The jobs that are timed, each with its target."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.inputs import MODELS, Inputs
from benchmarks.measure import Command, Measure, race, remove, run

THREAD_BUDGET_MIB = 256

Limits = dict[str, float | None]  # by peer, the most that we may take of its time


@dataclass
class Row:
    job: str
    ours: Measure
    target: str
    met: bool | None  # None where there is no target
    peer_name: str = ""
    peer: Measure | None = None


@dataclass
class Bench:
    inputs: Inputs
    repeats: int

    @property
    def output(self) -> Path:
        return self.inputs.folder / "output"

    def ours(self, *args: object) -> Command:
        return [self.inputs.program, *args]

    def convert(self, source: Path, *flags: str) -> Command:
        return self.ours("convert", source, self.output, *flags)

    def race(self, *commands: Command) -> list[Measure]:
        return race(commands, self.output, self.repeats)

    def ratio(self, job: str, command: Command, peer_name: str, peer_command: Command, limit: float) -> Row:
        ours, peer = self.race(command, peer_command)
        return Row(job, ours, f"at most {limit}x", ours.seconds <= limit * peer.seconds, peer_name, peer)

    def against_copy(self, job: str, source: Path, limit: float, *flags: str) -> Row:
        return self.ratio(
            job, self.convert(source, *flags), "cp + sync", peers.copy(source, self.output), limit
        )


def memory_row(job: str, ours: Measure, model: str, budget_mib: int, copies: int = 1) -> Row:
    bound = budget_mib + 32 + 2 * copies * len(MODELS[model][0]().tensors) / 1024
    return Row(job, ours, f"at most {bound:.0f} MiB", ours.peak_mib <= bound)


def both_ways(model: str, bench: Bench, where: str = "disk") -> Iterator[Row]:
    yield bench.against_copy(f"{model} to MaxText, {where}", bench.inputs.hf(model), 1.1)
    maxtext = bench.inputs.converted(model)
    yield bench.against_copy(f"{model} to Hugging Face, {where}", maxtext, 1.1)
    remove(maxtext)


def on_tmpfs(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield from both_ways(
            "0.6B", Bench(Inputs(bench.inputs.program, Path(folder)), bench.repeats), "tmpfs"
        )


def against_maxtext(bench: Bench) -> Iterator[Row]:
    """On the way back both sides read a checkpoint in the form that MaxText writes."""
    hf, frames = bench.inputs.hf("0.6B"), bench.inputs.in_zstd_frames("0.6B")
    peer = peers.maxtext_converter("to_maxtext", hf, bench.output)
    yield bench.ratio("0.6B to MaxText", bench.convert(hf), "to_maxtext", peer, 1)
    peer = peers.maxtext_converter(
        "to_huggingface", hf, bench.output, f"load_parameters_path={frames}/0/items"
    )
    yield bench.ratio("0.6B in zstd frames to Hugging Face", bench.convert(frames), "to_huggingface", peer, 1)


def hard_case(bench: Bench) -> Iterator[Row]:
    frames = bench.inputs.in_zstd_frames("4B")
    tight, ample = (bench.convert(frames, "--memory", budget) for budget in ("128MiB", "8GiB"))
    row = bench.ratio("4B in zstd frames to Hugging Face, 128 MiB", tight, "the same in 8 GiB", ample, 2)
    yield row
    yield memory_row(row.job, row.ours, "4B", 128)


def memory(model: str, bench: Bench) -> Iterator[Row]:
    frames = bench.inputs.in_zstd_frames(model)
    maxtext = bench.inputs.converted(model)
    sources = {
        f"{model} to MaxText": bench.inputs.hf(model),
        f"{model} to Hugging Face": maxtext,
        f"{model} in zstd frames to Hugging Face": frames,
    }
    for job, source in sources.items():
        for budget in (64, THREAD_BUDGET_MIB * len(os.sched_getaffinity(0))):
            (ours,) = bench.race(bench.convert(source, "--memory", f"{budget}MiB"))
            yield memory_row(f"{job}, {budget} MiB", ours, model, budget)
    remove(maxtext)


def many_tensors(bench: Bench) -> Iterator[Row]:
    for form in ("safetensors", "orbax"):
        large, small = (bench.inputs.converted(f"{count}-tensors", form) for count in (100_000, 10_000))
        ours, tenth = bench.race(bench.ours("inspect", large), bench.ours("inspect", small))
        # A fifth above linear allows for sorting and for the processor's caches.
        linear = ours.seconds <= 12 * tenth.seconds and ours.peak_mib <= 12 * tenth.peak_mib
        job = f"inspect 100,000 tensors, {form}"
        yield Row(job, ours, "under 1 s, and linear", ours.seconds < 1 and linear, "10,000 tensors", tenth)
        remove(large)
        remove(small)


def mixture_of_experts(bench: Bench) -> Iterator[Row]:
    def timed(job: str, source: Path, *flags: str) -> Iterator[Row]:
        row = bench.against_copy(f"MoE {job}, 128 MiB", source, 1.25, "--memory", "128MiB", *flags)
        yield row
        yield memory_row(row.job, row.ours, "MoE", 128)

    yield from timed("to MaxText", bench.inputs.hf("MoE"))
    scanned, unscanned = bench.inputs.converted("MoE"), bench.inputs.folder / "MoE-unscanned"
    unscan = ("--to", "maxtext", "--layout", "unscanned")
    yield from timed("scanned to unscanned", scanned, *unscan)
    yield from timed("to Hugging Face", scanned)
    run(bench.ours("convert", scanned, unscanned, *unscan, "--overwrite"))
    remove(scanned)
    yield from timed("unscanned to scanned", unscanned, "--to", "maxtext", "--layout", "scanned")
    remove(unscanned)


def widened(model: str, bench: Bench) -> Iterator[Row]:
    source = bench.inputs.hf(model)
    size = json.loads(run(bench.convert(source, "--dry-run", "--json")))["bytes"]
    peer = peers.write(size, bench.output)
    yield bench.ratio(
        f"{model} to MaxText", bench.convert(source), f"writing {size / 1e9:.1f} GB", peer, 1.25
    )


def metadata_only(bench: Bench) -> Iterator[Row]:
    source = bench.inputs.hf("671B-sparse")
    check = bench.ours("check", source, "--against", source / "config.json")
    measures = bench.race(check, bench.convert(source, "--dry-run"))
    for job, ours in zip(("check --against", "convert --dry-run"), measures, strict=True):
        yield Row(f"671B, {job}", ours, "under 2 s and 300 MiB", ours.seconds < 2 and ours.peak_mib < 300)


def checkpointing(bench: Bench, tree: str, devices: int, saves: int = 0) -> dict[str, dict[str, Measure]]:
    """The measures by job and contender. Their MiB are what the job took beyond the arrays themselves."""
    python = ("env", f"PYTHONPATH={bench.inputs.program.parent}/python", sys.executable)
    repeats = 0 if saves else bench.repeats
    printed = run([*python, "-m", "benchmarks.checkpointing", tree, devices, repeats, bench.output, saves])
    jobs = json.loads(printed.splitlines()[-1])
    return {job: {name: Measure(*each) for name, each in jobs[job].items()} for job in jobs}


JOB_NAMES = dict(save="save", blocked="save and next step", warm="restore", cold="restore, cold cache")


def against_peers(label: str, jobs: dict[str, dict[str, Measure]], **limits: Limits) -> Iterator[Row]:
    for job, peer_limits in limits.items():
        for name, limit in peer_limits.items():
            ours, peer = jobs[job]["tensorferry"], jobs[job][name]
            target = f"at most {limit:.2f}x" if limit else ""
            met = ours.seconds <= limit * peer.seconds if limit else None
            yield Row(f"{label}, {JOB_NAMES[job]}", ours, target, met, name, peer)


def training_state(tree: str, copies: int, devices: int, bench: Bench) -> Iterator[Row]:
    """`tree` holds that many copies of the 0.6B model's tensors."""
    label, jobs = f"{tree} on {devices}", checkpointing(bench, tree, devices)
    restores: Limits = {"Orbax": 1 / 6, "Orbax, no zstd": 1 / 2.5, "safetensors": 1}
    yield from against_peers(
        label,
        jobs,
        save={"write + fsync": 1.15, "Orbax": 1 / 3, "Orbax, no zstd": 1 / 1.5},
        blocked={"Orbax": 1},
        warm=restores,
        cold=dict.fromkeys(restores),
    )
    budget = THREAD_BUDGET_MIB * len(os.sched_getaffinity(0))
    for job in ("save", "warm"):
        for name, suffix in (("tensorferry", ""), ("device copies", ", device copies")):
            yield memory_row(f"{label}, {JOB_NAMES[job]}{suffix}", jobs[job][name], "0.6B", budget, copies)


def small_leaves(devices: int, bench: Bench) -> Iterator[Row]:
    limits: Limits = {"Orbax": 0.1, "Orbax, no zstd": 0.1}
    jobs = checkpointing(bench, "10000-leaves", devices)
    yield from against_peers(f"10,000 leaves on {devices}", jobs, save=limits, warm=limits)


def creep(bench: Bench) -> Iterator[Row]:
    ours = checkpointing(bench, "1.2GB", 1, saves=50)["creep"]["tensorferry"]
    yield Row("1.2GB on 1, growth over 50 saves", ours, "under 4 MiB", ours.peak_mib < 4)


GROUPS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "0.6B": partial(both_ways, "0.6B"),
    "0.6B-tmpfs": on_tmpfs,
    "0.6B-maxtext": against_maxtext,
    "0.6B-memory": partial(memory, "0.6B"),
    "4B": partial(both_ways, "4B"),
    "4B-hard": hard_case,
    "4B-memory": partial(memory, "4B"),
    "moe": mixture_of_experts,
    "fp8": partial(widened, "FP8"),
    "mxfp4": partial(widened, "MXFP4"),
    "inspect": many_tensors,
    "671B": metadata_only,
    "1.2GB-on-1": partial(training_state, "1.2GB", 1, 1),
    "1.2GB-on-8": partial(training_state, "1.2GB", 1, 8),
    "6GB-on-1": partial(training_state, "6GB", 3, 1),
    "6GB-on-8": partial(training_state, "6GB", 3, 8),
    "leaves": partial(small_leaves, 1),
    "50-saves": creep,
}
