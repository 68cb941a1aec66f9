"""Times byte planes against Orbax's default, in one process: python -m benchmarks.planes MODEL REPEATS FOLDER

It prints JSON: each contender's size as a share of the raw bytes, and its measures of a save and a restore.
"""

import json
import sys
from dataclasses import astuple
from functools import partial
from pathlib import Path

import jax
import numpy as np

import tensorferry
from benchmarks.checkpointers import CHECKPOINTERS, Checkpointer
from benchmarks.checkpointing import Race, set_cache
from benchmarks.measure import remove, summary

CONTENDERS = {
    "planes": Checkpointer(partial(tensorferry.save, compress="planes"), tensorferry.restore),
    "Orbax": CHECKPOINTERS["Orbax"],
}


def main(model: str, repeats: str, folder: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    tree = {name: jax.device_put(array) for name, array in tensorferry.restore(model).items()}
    target = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in tree.items()}
    path = Path(folder)
    race = Race({name: (x.shape, np.dtype(x.dtype).type) for name, x in tree.items()}, path)
    shares = {}
    for _ in range(1 + int(repeats)):
        for name, contender in CONTENDERS.items():
            assert contender.restore
            remove(path)
            with race.timed("save", name):
                contender.save(path, tree)
            shares[name] = sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) / race.size
            set_cache(path, warm=True)
            with race.timed("restore", name, race.size):
                jax.block_until_ready(contender.restore(path, target))
    remove(path)
    # The first lap does what each tool does only once.
    jobs = {job: {name: astuple(summary(runs[name][1:])) for name in runs} for job, runs in race.runs.items()}
    print(json.dumps(dict(shares=shares, jobs=jobs)))


if __name__ == "__main__":
    main(*sys.argv[1:])
