"""Times a script like openpi's: python -m benchmarks.hooked CONTENDER SAVES RESTORES FOLDER

The state is 6 GB, in two trees and a third item of assets. The script makes that many saves, and then
that many restores. It prints JSON, as benchmarks.checkpointing does.
"""

import asyncio
import contextlib
import os
import sys
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

import tensorferry
from benchmarks.checkpointers import Tree
from benchmarks.checkpointing import Race, make_tree, set_cache, start_race
from benchmarks.measure import Measure, remove
from benchmarks.resident import resident_mib


class AssetsHandler(ocp.AsyncCheckpointHandler):  # type: ignore[misc]
    """Stands for a script's own handler."""

    def save(self, directory: Any, args: Any) -> None:
        (directory / "statistics.json").write_text(args.text)

    async def async_save(self, directory: Any, args: Any) -> list[Any]:
        writing = asyncio.to_thread(self.save, directory, args)
        return [ocp.future.CommitFutureAwaitingContractedSignals(writing)]

    def restore(self, directory: Any, args: Any) -> str:
        return str((directory / "statistics.json").read_text())


@ocp.args.register_with_handler(AssetsHandler, for_save=True, for_restore=True)
@dataclass
class Assets(ocp.args.CheckpointArgs):  # type: ignore[misc]
    text: str = "{}"


def restore_args(tree: Tree) -> Any:
    target = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in tree.items()}
    return ocp.args.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target))


def script(race: Race, contender: str, saves: int, restores: int) -> None:
    whole = make_tree(race.layout)
    items = {
        item: {name: whole.pop(name) for name in list(whole) if name.startswith(prefixes)}
        for item, prefixes in dict(params=("params.",), train_state=("mu.", "nu.")).items()
    }
    handlers = {item: ocp.PyTreeCheckpointHandler() for item in items} | dict(assets=AssetsHandler())
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    resident = []
    with ocp.CheckpointManager(race.folder / "run", item_handlers=handlers, options=options) as manager:
        for step in range(saves):
            # A long run is for the memory, and needs no warm-up before each save.
            with race.timed("save", contender) if restores else contextlib.nullcontext():
                trees = {item: ocp.args.PyTreeSave(tree) for item, tree in items.items()}
                manager.save(step, args=ocp.args.Composite(assets=Assets(), **trees))
                manager.wait_until_finished()
                os.sync()
            del trees
            resident.append(resident_mib())
        targets = {item: restore_args(items.pop(item)) for item in list(items)}
        set_cache(race.folder / "run", warm=True)
        for _ in range(restores):
            with race.timed("warm", contender, race.size):
                jax.block_until_ready(dict(manager.restore(saves - 1, args=ocp.args.Composite(**targets))))
    race.runs["creep"][contender].append(Measure(0, min(resident[-5:]) - max(resident[:5])))
    remove(race.folder / "run")


def main(contender: str, saves: str, restores: str, folder: str) -> None:
    if contender != "Orbax":
        tensorferry.orbax.install()
    if contender == "device copies":
        os.environ["TENSORFERRY_FORCE_DEVICE_COPIES"] = "1"
    race = start_race("6GB", "1", folder)
    # Whatever each tool does only once.
    script(Race(dict.fromkeys(("params.w", "mu.w"), ((8,), np.float32)), race.folder), contender, 1, 1)
    script(race, contender, int(saves), int(restores))
    race.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
