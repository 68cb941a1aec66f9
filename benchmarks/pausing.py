"""Times the pause of a save from devices: python -m benchmarks.pausing TREE DEVICES REPEATS FOLDER

Device copies are forced. It prints JSON, as benchmarks.checkpointing does.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

import jax
import numpy as np
import orbax.checkpoint as ocp

import tensorferry
from benchmarks import servers
from benchmarks.checkpointers import Tree
from benchmarks.checkpointing import TREES, Race, make_tree, small_leaves, start_race
from benchmarks.measure import remove, run

NEGATE = jax.jit(lambda array: -array, donate_argnums=0)


def next_step(tree: Tree) -> Tree:
    stepped: Tree = jax.block_until_ready(jax.tree.map(NEGATE, tree))
    return stepped


@contextlib.contextmanager
def stalled_manager(proxy: servers.Proxy) -> Iterator[tensorferry.CheckpointManager]:
    """Its store answers nothing during the block, and then refuses the save."""
    proxy.fault = lambda _: None
    manager, is_over = tensorferry.CheckpointManager("s3://runs/run"), threading.Event()
    proxy.fault = lambda _: 403 if is_over.wait() else None
    yield manager
    is_over.set()
    with contextlib.suppress(tensorferry.Error):
        manager.close()


def lap(race: Race, tree: Tree, proxy: servers.Proxy) -> Tree:
    folder = race.folder / "run"
    with race.timed("save", "copying the shards"):
        copies = [np.array(shard.data) for array in tree.values() for shard in array.addressable_shards]
    del copies
    tree = next_step(tree)
    with stalled_manager(proxy) as manager, race.timed("save", "a store that stalls"):
        manager.save(0, tree)
    tree = next_step(tree)
    with tensorferry.CheckpointManager(folder) as manager, race.timed("save", "tensorferry"):
        manager.save(0, tree)
    remove(folder)
    tree = next_step(tree)
    with tensorferry.CheckpointManager(folder) as manager, race.timed("pause", "tensorferry"):
        manager.save(0, tree)
        tree = next_step(tree)
    remove(folder)
    with ocp.CheckpointManager(folder) as stock, race.timed("pause", "Orbax"):
        stock.save(0, args=ocp.args.StandardSave(tree))
        tree = next_step(tree)
    remove(folder)
    return tree


def main(name: str, devices: str, repeats: str, folder: str) -> None:
    os.environ["TENSORFERRY_FORCE_DEVICE_COPIES"] = "1"
    race = start_race(name, devices, folder)
    with servers.own_s3(race.folder) as url, servers.Proxy(url) as proxy:
        run(servers.rclone("mkdir", "s3:runs"))
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        lap(Race(small_leaves(2), race.folder), make_tree(small_leaves(2)), proxy)
        tree = next_step(make_tree(TREES[name]))
        for _ in range(int(repeats)):
            tree = lap(race, tree, proxy)
    race.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
