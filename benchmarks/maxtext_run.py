"""Times the checkpoint calls of a real MaxText run, on its own and through the launcher.

As a script it makes each run in a child: python -m benchmarks.maxtext_run REPEATS FOLDER CACHE [FLAG...]
Its last line is JSON: for each job and contender, the seconds and the process's peak MiB during the call.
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
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.bench import Bench, Groups, Row
from benchmarks.measure import Measure, remove, run, summary
from benchmarks.resident import Growth, resident_mib

# 85 million float32 weights and AdamW's two moments. The tied head gives every one a gradient.
STATE_BYTES = 1_025_000_000
FLAGS = (
    "model_name=qwen3-0.6b base_num_decoder_layers=4 vocab_size=22016 dataset_type=synthetic dtype=float32 "
    "attention=dot_product per_device_batch_size=1 max_target_length=16 max_prefill_predict_length=4 "
    "run_name=run async_checkpointing=False learning_rate_schedule_steps=10 steps=10"
)
TRAIN = "maxtext.trainers.pre_train.train"
SAVE, RESUME, SET_UP = "save until durable", "resume", "resume, with MaxText's set-up"


def in_a_run(bench: Bench) -> Iterator[Row]:
    python = (*peers.OFFLINE, *bench.python)
    printed = run([*python, "-m", __name__, bench.repeats, bench.output, bench.inputs.folder / "jax-cache"])
    for job, runs in json.loads(printed.splitlines()[-1]).items():
        ours, stock = (summary([Measure(*each) for each in runs[name]]) for name in ("ours", "stock"))
        targets = () if job == SET_UP else (1 / 3, stock.peak_mib)
        yield Row(f"MaxText run of {STATE_BYTES / 1e9:.2f} GB, {job}", ours, "stock MaxText", stock, *targets)


GROUPS: Groups = {"maxtext-run": in_a_run}


def main(repeats: str, folder: str, cache: str, *more: str) -> None:
    importlib.import_module(TRAIN)
    flags = [flag for flag in peers.LOCAL if not flag.startswith("jax_cache_dir")]
    flags += [*FLAGS.split(), f"base_output_directory={folder}", f"jax_cache_dir={cache}", *more]
    runs: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for contender in ["ours", "stock"] * int(repeats):
        remove(Path(folder))
        for last_job in (SAVE, SET_UP):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                for job, measured in pool.submit(train, contender, flags, last_job).result().items():
                    runs[job][contender].append(measured)
    remove(Path(folder))
    print(json.dumps(runs))


def train(contender: str, args: list[str], last_job: str) -> dict[str, tuple[float, float]]:
    """Runs MaxText until that job is done: one step and its save, or no step at all."""
    import jax

    measured: dict[str, tuple[float, float]] = {}

    def clock(job: str, owner: str, name: str) -> None:
        module = pkgutil.resolve_name(owner)
        function = getattr(module, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            jax.block_until_ready(args[2] if job == SAVE else None)
            if job != RESUME:  # which lies inside the set-up
                os.sync()
                # A virtual machine hands idle memory back to its host, and the first touch is then slow.
                warm_up()
                Growth()  # The peak is this call's, not the compiler's or the step's.
            start = time.perf_counter()
            result = jax.block_until_ready(function(*args, **kwargs))
            if job == SAVE:
                os.sync()
            measured[job] = time.perf_counter() - start, resident_mib("VmHWM")
            if job == last_job:
                assert result if job == SAVE else result[0].optimizer.step[...] == 1, f"no {job} took place"
                sys.exit()
            return result

        setattr(module, name, timed)

    restore = "maxtext.common.checkpointing", "load_state_if_possible"
    if contender == "ours":
        from tensorferry.maxtext._launch import patch_maxtext

        patch_maxtext()
        restore = "tensorferry.maxtext._training", "_restore"
    if last_job == SAVE:
        clock(SAVE, "maxtext.common.checkpointing", "save_checkpoint")
    else:
        clock(RESUME, *restore)
        clock(SET_UP, "maxtext.utils.maxtext_utils", "setup_initial_state")
    sys.argv = ["train", *args]
    with contextlib.suppress(SystemExit):
        runpy.run_module(TRAIN, run_name="__main__", alter_sys=True)
    assert last_job in measured, f"MaxText ended before its {last_job}"
    return measured


def warm_up() -> None:
    """In another process, so that it adds nothing to this one's peak."""
    run([sys.executable, "-c", f"import numpy; numpy.ones({2 * STATE_BYTES}, 'uint8')"])


if __name__ == "__main__":
    main(*sys.argv[1:])
