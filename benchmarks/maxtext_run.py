"""Times the checkpoint calls of a real MaxText run, on its own and through the launcher.

As a script it makes the runs, each in a child: python -m benchmarks.maxtext_run REPEATS FOLDER CACHE
Its last line is JSON: for each job and contender, the seconds and the peak MiB of the whole process.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import pkgutil
import runpy
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.measure import Measure, remove, run, summary
from benchmarks.resident import resident_mib
from benchmarks.rows import Bench, Row

# 96 million float32 weights and AdamW's two moments: 1.15 GB. The tied head gives every one a gradient.
FLAGS = (
    "model_name=qwen3-0.6b base_num_decoder_layers=4 vocab_size=32000 dataset_type=synthetic dtype=float32 "
    "attention=dot_product per_device_batch_size=1 max_target_length=16 max_prefill_predict_length=4 "
    "run_name=run checkpoint_period=1 async_checkpointing=False save_checkpoint_on_start=False "
    "learning_rate_schedule_steps=10"
)
TRAIN = "maxtext.trainers.pre_train.train"
STATE_BYTES = 1_150_000_000


def in_a_run(bench: Bench) -> Iterator[Row]:
    python = (*peers.OFFLINE, f"PYTHONPATH={bench.inputs.program.parent}/python", sys.executable)
    printed = run([*python, "-m", __name__, bench.repeats, bench.output, bench.inputs.folder / "jax-cache"])
    for job, runs in json.loads(printed.splitlines()[-1]).items():
        ours, stock = (summary([Measure(*each) for each in runs[name]]) for name in ("ours", "stock"))
        met = ours.seconds <= stock.seconds / 3 and ours.peak_mib <= stock.peak_mib
        target, result = ("", None) if "set-up" in job else ("0.33x, no more MiB", met)
        yield Row(f"MaxText run of 1.15 GB, {job}", ours, target, result, "stock MaxText", stock)


GROUPS: dict[str, Callable[[Bench], Iterator[Row]]] = {"maxtext-run": in_a_run}


def main(repeats: str, folder: str, cache: str) -> None:
    importlib.import_module(TRAIN)
    flags = [flag for flag in peers.LOCAL if not flag.startswith("jax_cache_dir")]
    flags += [*FLAGS.split(), f"base_output_directory={folder}", f"jax_cache_dir={cache}"]

    def in_child(contender: str, steps: int) -> dict[str, tuple[float, float]]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(train, contender, [*flags, f"steps={steps}"]).result()

    runs: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for contender in ["ours", "stock"] * int(repeats):
        remove(Path(folder))
        first, second = in_child(contender, 2), in_child(contender, 3)
        runs["save until durable"][contender] += first["save"], second["save"]
        runs["resume"][contender].append(second["restore"])
        runs["resume, with MaxText's set-up"][contender].append(second["set-up"])
        print(json.dumps(runs), flush=True)
    remove(Path(folder))


def train(contender: str, args: list[str]) -> dict[str, tuple[float, float]]:
    import jax

    seconds: dict[str, float] = {}

    def clock(call: str, owner: str, name: str) -> None:
        module = pkgutil.resolve_name(owner)
        function = getattr(module, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            jax.block_until_ready(args[2] if call == "save" else None)
            if call != "restore":  # which lies inside the set-up
                os.sync()
                # A virtual machine hands idle memory back to its host, and the first touch is then slow.
                warm_up()
            start = time.perf_counter()
            result = jax.block_until_ready(function(*args, **kwargs))
            if call == "save":
                os.sync()
            seconds[call] = time.perf_counter() - start
            return result

        setattr(module, name, timed)

    if contender == "ours":
        from tensorferry.maxtext._launch import join

        join(with_tunix=False)
        clock("restore", "tensorferry.maxtext._training", "_restore")
    else:
        clock("restore", "maxtext.common.checkpointing", "load_state_if_possible")
    clock("save", "maxtext.common.checkpointing", "save_checkpoint")
    clock("set-up", "maxtext.utils.maxtext_utils", "setup_initial_state")
    sys.argv = ["train", *args]
    with contextlib.suppress(SystemExit):
        runpy.run_module(TRAIN, run_name="__main__", alter_sys=True)
    return {call: (seconds[call], resident_mib("VmHWM")) for call in seconds}


def warm_up() -> None:
    """In another process, so that it adds nothing to this one's peak."""
    run([sys.executable, "-c", f"import numpy; numpy.ones({2 * STATE_BYTES}, 'uint8')"])


if __name__ == "__main__":
    main(*sys.argv[1:])
