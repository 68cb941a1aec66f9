"""The rows for saving and restoring JAX arrays. Their MiB are what a job took beyond the arrays."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from functools import partial

from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.inputs import MODELS
from benchmarks.measure import Measure, run

JOB_NAMES = dict(save="save", blocked="save and next step", warm="restore", cold="restore, cold cache")

Jobs = dict[str, dict[str, Measure]]  # by job and contender
Limits = Mapping[str, float | None]  # by peer, the most that we may take of its time


def checkpointing(bench: Bench, tree: str, devices: int, saves: int = 0) -> Jobs:
    repeats = 0 if saves else bench.repeats
    return jobs_of(bench, "checkpointing", tree, devices, repeats, bench.output, saves)


def jobs_of(bench: Bench, module: str, *arguments: object) -> Jobs:
    jobs = json.loads(run([*bench.python, "-m", f"benchmarks.{module}", *arguments]).splitlines()[-1])
    return {job: {name: Measure(*each) for name, each in jobs[job].items()} for job in jobs}


def against_peers(label: str, jobs: Jobs, bound: float | None, **limits: Limits) -> Iterator[Row]:
    for job, peer_limits in limits.items():
        # XLA copies the arrays that a step donates during a save, which is outside the budget.
        most_mib = None if job == "blocked" else bound
        for name, limit in peer_limits.items():
            yield Row(
                f"{label}, {JOB_NAMES[job]}", jobs[job]["tensorferry"], name, jobs[job][name], limit, most_mib
            )


def training_state(tree: str, copies: int, devices: int, bench: Bench) -> Iterator[Row]:
    """`tree` holds that many copies of the 0.6B model's tensors."""
    label, jobs = f"{tree} on {devices}", checkpointing(bench, tree, devices)
    bound = memory_bound("0.6B", copies=copies)
    yield from against_peers(
        label,
        jobs,
        bound,
        save={"write + fsync": 1.15, "Orbax": 1 / 3, "Orbax, no zstd": 1 / 1.5},
        blocked={"Orbax": 1},
        warm={"Orbax": 1 / 6, "Orbax, no zstd": 1 / 2.5, "safetensors": 1},
        cold={"Orbax": None},
    )
    for job in ("save", "warm"):
        yield Row(f"{label}, {JOB_NAMES[job]}, device copies", jobs[job]["device copies"], most_mib=bound)


def pauses(bench: Bench) -> Iterator[Row]:
    for tree, devices in itertools.product(("1.2GB", "6GB"), (1, 8)):
        label = f"{tree} on {devices}, device copies"
        jobs = jobs_of(bench, "pausing", tree, devices, bench.repeats, bench.output)
        yield Row(
            f"{label}, save and next step", jobs["pause"]["tensorferry"], "Orbax", jobs["pause"]["Orbax"], 1
        )
        copying = "copying the shards"
        for job, ours in (("save returns", "tensorferry"), ("stalled store", "a store that stalls")):
            yield Row(f"{label}, {job}", jobs["save"][ours], copying, jobs["save"][copying], 1.25)


def small_leaves(bench: Bench) -> Iterator[Row]:
    limits = {"Orbax": 0.1, "Orbax, no zstd": 0.1}
    jobs = checkpointing(bench, "10000-leaves", 1)
    yield from against_peers("10,000 leaves", jobs, None, save=limits, warm=limits)


def creep(bench: Bench) -> Iterator[Row]:
    ours = checkpointing(bench, "1.2GB", 1, saves=50)["creep"]["tensorferry"]
    yield Row("1.2GB on 1, growth over 50 saves", ours, most_mib=4)


def under_orbax(bench: Bench) -> Iterator[Row]:
    """Each contender is a process of its own, since the hook cannot be taken out again."""
    contenders = ("tensorferry", "device copies", "Orbax")
    runs = {
        name: jobs_of(bench, "hooked", name, bench.repeats, bench.repeats, bench.output)
        for name in contenders
    }
    staged_mib = sum(math.prod(shape) for _, shape in MODELS["0.6B"][0]().tensors.values()) * 10 / 2**20
    for job, most in (("save", 1 / 3), ("warm", 1 / 5)):
        ours, copied, stock = (runs[name][job][name] for name in contenders)
        label = f"6GB in an Orbax script, {JOB_NAMES[job]}"
        yield Row(label, ours, "Orbax", stock, most, 256)
        beyond_staging = Measure(copied.seconds, copied.peak_mib - staged_mib * (job == "save"))
        yield Row(f"{label}, device copies", beyond_staging, "Orbax", stock, None, 256)


def creep_under_orbax(bench: Bench) -> Iterator[Row]:
    ours = jobs_of(bench, "hooked", "device copies", 50, 0, bench.output)["creep"]["device copies"]
    yield Row("6GB in an Orbax script, device copies, growth over 50 saves", ours, most_mib=16)


GROUPS: Groups = {
    "1.2GB-on-1": partial(training_state, "1.2GB", 1, 1),
    "1.2GB-on-8": partial(training_state, "1.2GB", 1, 8),
    "6GB-on-1": partial(training_state, "6GB", 3, 1),
    "6GB-on-8": partial(training_state, "6GB", 3, 8),
    "pauses": pauses,
    "leaves": small_leaves,
    "50-saves": creep,
    "orbax-script": under_orbax,
    "orbax-script-50-saves": creep_under_orbax,
}
