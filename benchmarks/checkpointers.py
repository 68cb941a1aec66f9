"""tensorferry and its peers, as ways to save and restore a flat dict of JAX arrays."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors
import safetensors.numpy

import tensorferry

Tree = dict[str, Any]
Finish = Callable[[], object]


@dataclass
class Checkpointer:
    save: Callable[[Path, Tree], object]  # durable on return
    restore: Callable[[Path, Tree], Tree] | None = None


def ours(context: Callable[[], AbstractContextManager[object]] = nullcontext) -> Checkpointer:
    def save(path: Path, tree: Tree) -> None:
        with context():
            tensorferry.save(path, tree)

    def restore(path: Path, target: Tree) -> Tree:
        with context():
            restored: Tree = tensorferry.restore(path, target)
        return restored

    return Checkpointer(save, restore)


def begin_our_save(path: Path, tree: Tree) -> Finish:
    manager = tensorferry.CheckpointManager(path)
    manager.save(0, tree)
    return manager.close


def device_copies() -> AbstractContextManager[object]:
    return mock.patch.dict(os.environ, TENSORFERRY_FORCE_DEVICE_COPIES="1")


def orbax(**options: bool) -> Checkpointer:
    def save(path: Path, tree: Tree) -> None:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)
        os.sync()

    def restore(path: Path, target: Tree) -> Tree:
        args = ocp.args.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target))
        restored: Tree = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).restore(path, args=args)
        return restored

    return Checkpointer(save, restore)


def begin_orbax_save(path: Path, tree: Tree) -> Finish:
    manager = ocp.CheckpointManager(path)
    manager.save(0, args=ocp.args.StandardSave(tree))
    finish: Finish = manager.close
    return finish


def write_bytes(path: Path, tree: Tree) -> None:
    with path.open("wb") as file:
        for array in tree.values():
            for shard in array.addressable_shards:
                file.write(np.asarray(shard.data).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())


def save_safetensors(path: Path, tree: Tree) -> None:
    # A new view of each array, as JAX would keep the copy that it gathers.
    safetensors.numpy.save_file({name: np.asarray(array.copy()) for name, array in tree.items()}, path)
    os.sync()


def load_safetensors(path: Path, target: Tree) -> Tree:
    with safetensors.safe_open(path, "numpy") as file:
        return {name: jax.device_put(file.get_tensor(name), leaf.sharding) for name, leaf in target.items()}


CHECKPOINTERS = {
    "tensorferry": ours(),
    "device copies": ours(device_copies),
    "write + fsync": Checkpointer(write_bytes),
    "Orbax": orbax(),
    "Orbax, no zstd": orbax(use_compression=False),
    "safetensors": Checkpointer(save_safetensors, load_safetensors),
}
# Each returns once the arrays may be donated, with a function that waits for the rest.
BEGIN_SAVE = {"tensorferry": begin_our_save, "Orbax": begin_orbax_save}
