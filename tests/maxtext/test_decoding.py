"""The way that decoding loads a model, and the two utilities."""

import re

import numpy as np
import pytest
from flax import nnx
from maxtext.configs import pyconfig
from maxtext.utils import model_creation_utils

from support import cli, launched, rewrite, stock_maxtext, stock_transformers, weights
from support.conditions import full
from support.families import TOKENS
from support.forked import forked
from support.launched import run, sized
from tensorferry.maxtext._launch import patch_maxtext

PARAM_ONLY = "maxtext.utils.generate_param_only_checkpoint"
STANDALONE = "maxtext.utils.standalone_checkpointer"
LLAMA = sized("llama2-7b")


@forked
def logits(args, **flags):
    launched.prepare(ours=True)
    patch_maxtext()
    return stock_maxtext.logits.__wrapped__(
        args, TOKENS, jax_cache_dir=launched.SHORT["jax_cache_dir"], **flags
    )


def old_name(name):
    return re.sub(r"/layers_(\d+)/", r"/layers/\1/", re.sub(r"/(dense|moe)_layers_", r"/\1_layer_", name))


@pytest.mark.parametrize("family", ["deepseek2", full("gpt-oss"), full("llama4")])
@pytest.mark.parametrize("path", ["old", full("new/0/items")])
def test_unscanned_models_give_the_logits_of_transformers_under_old_names_too(tiny, tmp_path, family, path):
    args = cli.convert(tiny(family), tmp_path / "new", "--layout", "unscanned")["maxtext_args"]
    leaves = rewrite.leaves(tmp_path / "new/0/items")
    assert sum(old_name(name) != name for name in leaves) > len(leaves) / 2
    rewrite.save(tmp_path / "old", leaves, old_name)
    expected = stock_transformers.logits(tiny(family), TOKENS)
    np.testing.assert_allclose(
        logits(args, load_parameters_path=tmp_path / path), expected, rtol=0, atol=1e-3
    )


@pytest.mark.full
def test_the_layout_is_the_flags_or_else_the_checkpoints(tiny, tmp_path):
    args = cli.convert(tiny("llama2"), tmp_path / "unscanned", "--layout", "unscanned")["maxtext_args"]
    expected = stock_transformers.logits(tiny("llama2"), TOKENS)
    np.testing.assert_allclose(logits(args, scan_layers=True), expected, rtol=0, atol=1e-3)

    @forked
    def for_decoding(ours):
        launched.prepare(ours)
        if ours:
            patch_maxtext()
        words = stock_maxtext.command_line([arg for arg in args if not arg.startswith("scan_layers")])
        model, _ = model_creation_utils.from_pretrained(
            pyconfig.initialize(words), model_mode="autoregressive"
        )
        state = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngKey)))
        assert any(isinstance(variable, nnx.Cache) for _, variable in state)
        return {path: np.asarray(variable[...]).tobytes() for path, variable in state}

    assert for_decoding(ours=True) == for_decoding(ours=False)


def test_a_param_only_checkpoint_is_stocks_and_trains(reference, grain, tmp_path):
    item = reference(**LLAMA | grain).checkpoints / "2/items"
    flags = LLAMA | dict(load_full_state_path=item, force_unroll=True)
    ours, stock = (run(PARAM_ONLY, tmp_path / str(ours), ours=ours, **flags) for ours in (True, False))
    assert ours.steps == [0]
    made = ours.checkpoints / "0/items"
    assert stock_digests(made) == stock_digests(stock.checkpoints / "0/items")
    # Stock pre-training refuses this tree, for its wrapping and for its layout.
    trained = run(launched.TRAIN, tmp_path / "train", steps=1, load_parameters_path=made, **LLAMA | grain)
    assert list(trained.losses) == [0]


def stock_digests(item):
    return weights.digests(rewrite.leaves(item))


@pytest.mark.full
def test_the_standalone_checkpointer_saves_reads_back_and_resumes(tmp_path):
    stock = run(STANDALONE, tmp_path / "stock", ours=False, steps=3, **LLAMA)
    ours = run(STANDALONE, tmp_path / "ours", steps=3, **LLAMA)
    assert ours.steps == stock.steps == [0, 2]
    assert set(re.findall(r"Checkpoint restored in .*step (\d+)", ours.log)) == {"0", "2"}
    assert cli.digests(ours.checkpoints / "2") == cli.digests(stock.checkpoints / "2")
    again = run(
        STANDALONE, tmp_path / "ours", steps=5, standalone_checkpointer_start_from_checkpoint=True, **LLAMA
    )
    assert again.steps == [0, 2, 4]
