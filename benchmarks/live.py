"""The rows for converting a tree in memory. Their MiB are what a job took beyond the tree.

As a program it times them in one process: python -m benchmarks.live MODEL CHECKPOINT DEVICES REPEATS FOLDER
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.bench import Bench, Groups, Row, memory_bound
from benchmarks.measure import remove
from benchmarks.saving import jobs_of

RAW = "write + fsync"
# The caller of hf_weights holds one tensor while the next is made, and the largest is the embedding.
EMBEDDING_MIB = 297


def live_state(bench: Bench) -> Iterator[Row]:
    model, checkpoint, bound = bench.inputs.hf("0.6B"), bench.inputs.converted("0.6B"), memory_bound("0.6B")
    for devices in (1, 8):
        jobs = jobs_of(bench, "live", model, checkpoint, devices, bench.repeats, bench.output)
        label, written, yielded = f"live 1.2GB on {devices}", jobs["convert"], jobs["hf_weights"]
        yield Row(f"{label} to Hugging Face", written["in place"], RAW, written[RAW], 1.15, bound)
        yield Row(
            f"{label} to Hugging Face, device copies", written["copies"], RAW, written[RAW], None, bound
        )
        yield Row(f"{label}, hf_weights", yielded["in place"], most_mib=bound + EMBEDDING_MIB)
        yield Row(f"{label}, hf_weights, device copies", yielded["copies"], most_mib=bound + EMBEDDING_MIB)
    remove(checkpoint)


GROUPS: Groups = {"live": live_state}


def main(model: str, checkpoint: str, devices: str, repeats: str, folder: str) -> None:
    # The process that prints the table imports this file too, and has no use for these.
    import jax

    import tensorferry
    from benchmarks.checkpointers import write_bytes
    from benchmarks.checkpointing import start_race

    race = start_race("1.2GB", devices, folder)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    params = jax.block_until_ready(jax.device_put(tensorferry.restore(checkpoint)["params"], rows))
    state, output = dict(params=params, step=0), Path(folder) / "output"
    for _ in range(int(repeats)):
        with race.timed("convert", RAW):
            write_bytes(output, {str(i): leaf for i, leaf in enumerate(jax.tree.leaves(params))})
        remove(output)
        for way, flag in {"in place": "0", "copies": "1"}.items():
            with mock.patch.dict(os.environ, TENSORFERRY_FORCE_DEVICE_COPIES=flag):
                with race.timed("convert", way):
                    tensorferry.convert(state, output, config=model)
                remove(output)
                with race.timed("hf_weights", way):
                    for _name, _array in tensorferry.hf_weights(state, config=model):
                        pass
    race.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
