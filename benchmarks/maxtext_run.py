"""Times the checkpoint calls of a real MaxText run, on its own and through the launcher.

As a script it is one such run: python -m benchmarks.maxtext_run stock|ours ARGS...
Its last line is JSON: the seconds of each call, and the peak memory of the process.
"""

import contextlib
import json
import os
import pkgutil
import runpy
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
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
STATE_BYTES = 1_150_000_000


def one_run(bench: Bench, contender: str, steps: int) -> dict[str, Measure]:
    python = (*peers.OFFLINE, f"PYTHONPATH={bench.inputs.program.parent}/python", sys.executable)
    local = [flag for flag in peers.LOCAL if not flag.startswith("jax_cache_dir")]
    job = f"steps={steps} base_output_directory={bench.output} jax_cache_dir={bench.inputs.folder}/jax-cache"
    printed = run([*python, "-m", __name__, contender, *local, *FLAGS.split(), *job.split()])
    seconds, peak_mib = json.loads(printed.splitlines()[-1])
    return {call: Measure(seconds[call], peak_mib) for call in seconds}


def in_a_run(bench: Bench) -> Iterator[Row]:
    runs: dict[str, dict[str, list[Measure]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(bench.repeats):
        for contender in ("ours", "stock"):
            remove(bench.output)
            first, second = one_run(bench, contender, steps=2), one_run(bench, contender, steps=3)
            runs["save until durable"][contender] += first["save"], second["save"]
            runs["resume"][contender].append(second["restore"])
            runs["resume, with MaxText's set-up"][contender].append(second["set-up"])
    remove(bench.output)
    for job, measures in runs.items():
        ours, stock = summary(measures["ours"]), summary(measures["stock"])
        met = ours.seconds <= stock.seconds / 3 and ours.peak_mib <= stock.peak_mib
        target = ("", None) if "set-up" in job else ("0.33x, no more MiB", met)
        yield Row(f"MaxText run of 1.15 GB, {job}", ours, *target, "stock MaxText", stock)


GROUPS: dict[str, Callable[[Bench], Iterator[Row]]] = {"maxtext-run": in_a_run}


def main(contender: str, *args: str) -> None:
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
        runpy.run_module("maxtext.trainers.pre_train.train", run_name="__main__", alter_sys=True)
    print(json.dumps([seconds, resident_mib("VmHWM")]))


def warm_up() -> None:
    """In another process, so that it adds nothing to this one's peak."""
    run([sys.executable, "-c", f"import numpy; numpy.ones({2 * STATE_BYTES}, 'uint8')"])


if __name__ == "__main__":
    main(*sys.argv[1:])
