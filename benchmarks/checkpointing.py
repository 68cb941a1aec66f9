"""Times saves and restores in one process: python -m benchmarks.checkpointing TREE DEVICES REPEATS FOLDER

With one more argument it ends with that many saves in a row.
It prints JSON: for each job and contender, the seconds and the MiB by which resident memory grew.
"""

import functools
import gc
import json
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

import tensorferry
from benchmarks.checkpointers import BEGIN_SAVE, CHECKPOINTERS, Tree
from benchmarks.generate import POOL_VALUES
from benchmarks.inputs import MODELS
from benchmarks.measure import Measure, remove, summary
from benchmarks.resident import Growth, resident_mib

Layout = dict[str, tuple[tuple[int, ...], type]]


def qwen3(**parts: type) -> Layout:
    tensors = MODELS["0.6B"][0]().tensors
    return {f"{part}.{name}": (tensors[name][1], dtype) for part, dtype in parts.items() for name in tensors}


def small_leaves(count: int) -> Layout:
    return {f"leaf_{i}": ((256,), np.float32) for i in range(count)}


TREES = {
    "1.2GB": qwen3(params=ml_dtypes.bfloat16),
    "6GB": qwen3(params=ml_dtypes.bfloat16, mu=np.float32, nu=np.float32),
    "10000-leaves": small_leaves(10_000),
}


def make_tree(layout: Layout) -> Tree:
    """Normal values, cut among the devices on the first axis."""
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    normal = 0.02 * np.random.default_rng(0).standard_normal(POOL_VALUES, np.float32)
    pool = functools.cache(normal.astype)
    return {
        name: jax.device_put(np.resize(pool(dtype)[i:][: math.prod(shape)], shape), rows).copy()
        for i, (name, (shape, dtype)) in enumerate(layout.items())
    }


def set_cache(path: Path, warm: bool) -> None:
    for file in (each for each in (path, *path.rglob("*")) if each.is_file()):
        with file.open("rb", buffering=0) as stream:
            if not warm:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and stream.read(1 << 20):
                pass


class Race:
    def __init__(self, layout: Layout, folder: Path) -> None:
        self.layout, self.folder = layout, folder
        self.size = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())
        self.runs: dict[str, dict[str, list[Measure]]] = defaultdict(lambda: defaultdict(list))

    @contextmanager
    def timed(self, job: str, contender: str, result_bytes: int = 0) -> Iterator[None]:
        gc.collect()
        os.sync()
        # A virtual machine hands idle memory back to its host, and the first touch can be 30 times slower.
        np.ones(self.size, np.uint8)
        growth, start = Growth(), time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.runs[job][contender].append(Measure(seconds, growth.peak_mib() - result_bytes / 2**20))

    def blocked(self, tree: Tree) -> Tree:
        """A save holds up the loop until the next step, which donates the arrays, is done too."""
        negate = jax.jit(lambda array: -array, donate_argnums=0)
        tree = jax.block_until_ready(jax.tree.map(negate, tree))
        for name, begin_save in BEGIN_SAVE.items():
            with self.timed("blocked", name):
                finish = begin_save(self.folder / "run", tree)
                tree = jax.block_until_ready(jax.tree.map(negate, tree))
            finish()
            remove(self.folder / "run")
        return tree

    def lap(self) -> None:
        """The contenders take turns. One checkpoint is on disk at a time."""
        tree = self.blocked(make_tree(self.layout))
        target = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in tree.items()
        }
        path = self.folder / "checkpoint"
        for name, checkpointer in CHECKPOINTERS.items():
            with self.timed("save", name):
                checkpointer.save(path, tree)
            for cache in ("cold", "warm") if checkpointer.restore else ():
                assert checkpointer.restore
                tree = {}  # Leaves room for the result and the cache.
                set_cache(path, warm=cache == "warm")
                with self.timed(cache, name, self.size):
                    tree = jax.block_until_ready(checkpointer.restore(path, target))
            remove(path)

    def creep(self, saves: int) -> None:
        tree, resident, start = make_tree(self.layout), [], time.perf_counter()
        with tensorferry.CheckpointManager(self.folder / "run", max_to_keep=1) as manager:
            for step in range(saves):
                manager.save(step, tree)
                manager.wait_until_finished()
                resident.append(resident_mib())
        growth = min(resident[-5:]) - max(resident[:5])
        self.runs["creep"]["tensorferry"].append(Measure(time.perf_counter() - start, growth))

    def report(self) -> None:
        remove(self.folder)
        jobs = self.runs.items()
        print(json.dumps({job: {name: astuple(summary(runs[name])) for name in runs} for job, runs in jobs}))


def start_race(tree: str, devices: str, folder: str) -> Race:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    race = Race(TREES[tree], Path(folder))
    remove(race.folder)
    race.folder.mkdir(parents=True)
    return race


def main(tree: str, devices: str, repeats: str, folder: str, saves: str = "0") -> None:
    race = start_race(tree, devices, folder)
    Race(small_leaves(2), race.folder).lap()  # Whatever each tool does only once.
    for _ in range(int(repeats)):
        race.lap()
    if int(saves):
        race.creep(int(saves))
    race.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
