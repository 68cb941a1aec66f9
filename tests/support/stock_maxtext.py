"""Stock MaxText on a CPU. `args` is always the `maxtext_args` of a conversion's report."""

import json
import runpy
import sys

import jax
import numpy as np
from flax import linen, nnx
from maxtext.configs import pyconfig
from maxtext.utils import maxtext_utils, model_creation_utils

from support.forked import forked

# These say where and how to run, never what the model is. Without them MaxText calls Google Cloud.
LOCAL = dict(
    hardware="cpu",
    skip_jax_distributed_system=True,
    log_config=False,
    jax_cache_dir="",
    enable_tensorboard=False,
    enable_goodput_recording=False,
    monitor_goodput=False,
    enable_gcp_goodput_metrics=False,
    enable_gcp_step_deviation_metrics=False,
    attention="dot_product",
    sparse_matmul=False,
    megablox=False,
    per_device_batch_size=1,
    max_target_length=24,
    max_prefill_predict_length=4,
)
FLOAT32 = dict(dtype="float32", weight_dtype="float32", matmul_precision="highest")


def parse(args):
    return dict(arg.split("=", 1) for arg in args)


def command_line(args, **flags):
    return ["maxtext", *(f"{key}={value}" for key, value in (parse(args) | LOCAL | flags).items())]


def tune_compiler(args):
    """A tiny model takes longer to compile than to run; a real one is slower without the optimisations."""
    jax.config.update("jax_disable_most_optimizations", int(parse(args).get("base_emb_dim", 0)) < 256)


def load(args, **flags):
    """The config, and the model in float32 as MaxText loads it for decoding and fine-tuning."""
    tune_compiler(args)
    config = pyconfig.initialize(command_line(args, **FLOAT32 | flags))
    return config, model_creation_utils.from_pretrained(config, maxtext_utils.get_mesh_from_config(config))


@forked
def image_features(args, image):
    """What the tower makes of one image: its tokens, and then those of each deepstack layer."""
    config, model = load(args, dtype_mm="float32")
    with linen.logical_axis_rules(config.logical_axis_rules):
        tokens, deep = nnx.jit(lambda model: model.vision_encoder(image, deterministic=True))(model)
    return np.concatenate([tokens, *(deep or ())])


@forked
def audio_features(args, spectrograms):
    config, model = load(args, dtype_mm="float32")
    with linen.logical_axis_rules(config.logical_axis_rules):
        return np.asarray(nnx.jit(lambda model: model.audio_encoder(spectrograms, deterministic=True))(model))


@forked
def logits(args, ids, **flags):
    config, model = load(args, **flags)
    ids = np.asarray(ids, np.int32)
    positions = np.indices(ids.shape, np.int32)[1]
    with linen.logical_axis_rules(config.logical_axis_rules):
        forward = nnx.jit(lambda model: model(ids, positions, np.ones_like(ids), enable_dropout=False))
        return np.asarray(forward(model))


@forked
def train(args, folder, **flags):
    """Pre-trains on synthetic data and returns each step's loss. Saves go to folder/run/checkpoints."""
    tune_compiler(args)
    folder.mkdir(parents=True, exist_ok=True)
    metrics = folder / "metrics.jsonl"
    run = dict(run_name="run", base_output_directory=folder, metrics_file=metrics, dataset_type="synthetic")
    sys.argv = command_line(args, **run | dict(steps=1) | flags)
    try:
        runpy.run_module("maxtext.trainers.pre_train.train", run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if stop.code:
            raise
    return [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]
