"""Runs MaxText's entry points, on their own or through the launcher, each in a forked child."""

import json
import os
import runpy
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import absl.logging
import jax
import maxtext.trainers.pre_train.train  # Imported once, for all children.
import numpy as np
import pyarrow
import pyarrow.parquet
import tensorstore

from support.cli import ROOT
from support.forked import start
from support.stock_maxtext import LOCAL, parse

TRAIN = "maxtext.trainers.pre_train.train"
SFT = "maxtext.trainers.post_train.sft.train_sft"
DPO = "maxtext.trainers.post_train.dpo.train_dpo"
DISTILL = "maxtext.trainers.post_train.distillation.train_distill"
VOCABULARY = 96

# The schedule's length would otherwise follow `steps`, which a run that stops early lowers.
SHORT = dict(
    override_model_config=True,
    per_device_batch_size=2,
    max_target_length=16,
    learning_rate=1e-2,
    learning_rate_schedule_steps=8,
    checkpoint_period=2,
    dataset_type="synthetic",
    sharding_tolerance=1.0,
    jax_cache_dir=ROOT / "build/jax-cache",
)


def sized(model_name, hidden=32, heads=4, kv_heads=2, head_dim=8, mlp=48, layers=2):
    sizes = dict(base_emb_dim=hidden, base_num_query_heads=heads, base_num_kv_heads=kv_heads)
    sizes |= dict(head_dim=head_dim, base_mlp_dim=mlp, base_num_decoder_layers=layers)
    return dict(model_name=model_name, vocab_size=VOCABULARY, **sizes)


def flags_of(report):
    """The flags that load what a conversion wrote."""
    return parse(report["maxtext_args"])


def grain_data(folder, seed=0):
    """The flags that read rows of token ids, all different, from a file that this writes."""
    random = np.random.default_rng(seed)
    rows = [random.integers(3, VOCABULARY, random.integers(4, 15)).tolist() for _ in range(400)]
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), folder / "data.parquet")
    # MaxText loads a tokenizer even for token ids.
    tokenizer = Path(maxtext.__file__).parent / "assets/tokenizers/tokenizer.llama2"
    flags = dict(dataset_type="grain", grain_file_type="parquet", grain_train_files=folder / "data.parquet")
    flags |= dict(grain_worker_count=0, tokenize_train_data=False, train_data_columns="[text]")
    return flags | dict(tokenizer_type="sentencepiece", tokenizer_path=tokenizer)


def preference_data(folder):
    """The flags that turn those of `grain_data` to rows for DPO, from a file that this writes."""
    random, file = np.random.default_rng(0), folder / "preferences.parquet"
    names = ("prompt", "chosen", "rejected")
    columns = {name: random.integers(3, VOCABULARY, (100, 6)).tolist() for name in names}
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return dict(grain_train_files=file, train_data_columns=f"[{','.join(names)}]", eval_interval=-1)


@dataclass
class Run:
    losses: dict  # by step, of this run alone
    log: str
    checkpoints: Path

    @property
    def steps(self):
        return sorted(int(step.name) for step in self.checkpoints.iterdir() if step.name.isdigit())


def prepare(ours):
    """For use inside a forked function."""
    os.environ.update(HF_HUB_OFFLINE="1", DECOUPLE_GCLOUD="TRUE", WANDB_MODE="disabled")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if ours:
        # Orbax reads and writes every array with these. Under the hook it still opens some for their shapes.
        tensorstore.TensorStore.read = tensorstore.TensorStore.write = None


def enter(entry, words, ours, log, before):
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    absl.logging.get_absl_handler().python_handler.setStream(sys.stderr)
    prepare(ours)
    if before:
        before()
    sys.argv = ["python", *[entry] * ours, *words]
    try:
        runpy.run_module("tensorferry.maxtext" if ours else entry, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        return stop.code or 0
    return 0


def run(entry, folder, *, ours=True, devices=1, status=0, before=None, file=None, **flags):
    """Saves to folder/run/checkpoints. `before` is called in the child, which must exit with `status`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("")
    words = [*[str(file)] * bool(file), *command_line(folder, **flags)]
    with tempfile.NamedTemporaryFile("a+", errors="replace") as output:
        try:
            ended = start(enter, entry, words, ours, output.fileno(), before, devices=devices)()
        finally:
            log = Path(output.name).read_text(errors="replace")
            print(log)
    assert ended == status, log[-4000:]
    return Run(losses_in(folder), log, folder / "run/checkpoints")


def command_line(folder, **flags):
    places = dict(run_name="run", base_output_directory=folder, metrics_file=folder / "metrics.jsonl")
    return [f"{key}={value}" for key, value in (LOCAL | SHORT | places | flags).items() if value is not None]


def losses_in(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {int(line["step"]): line["learning/loss"] for line in lines if "learning/loss" in line}


def assert_hooked(run, *items):
    """The engine has written the items of the run's last step, and nothing was left to stock Orbax."""
    assert "to stock Orbax" not in run.log
    for item in items:
        assert (run.checkpoints / str(run.steps[-1]) / item / "tensorferry.json").exists()
