"""A model that stock MaxText holds in memory becomes one that transformers computes the same with."""

import numpy as np
import pytest
from flax import nnx
from maxtext.configs import pyconfig
from maxtext.utils import maxtext_utils, model_creation_utils

import tensorferry
from support import cli, stock_maxtext, stock_transformers
from support.conditions import full
from support.families import TOKENS
from support.forked import forked
from support.weights import digests, read_weights


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", "scanned"),
        full("llama3.1", "unscanned"),
        full("gemma3", "scanned"),
        full("deepseek3", "scanned"),
    ],
)
def test_a_live_model_is_exported(tiny, tmp_path, family, layout):
    model = tiny(family)
    args = cli.convert(model, tmp_path / "maxtext", "--layout", layout)["maxtext_args"]

    @forked
    def export():
        stock_maxtext.tune_compiler(args)
        config = pyconfig.initialize(stock_maxtext.command_line(args, **stock_maxtext.FLOAT32))
        live = model_creation_utils.from_pretrained(config, maxtext_utils.get_mesh_from_config(config))
        tensorferry.convert(live, tmp_path / "hf", config=model)
        return digests(dict(tensorferry.hf_weights(nnx.state(live), config=model)))

    assert export(devices=2) == digests(read_weights(tmp_path / "hf"))
    ours, theirs = (stock_transformers.logits(folder, TOKENS) for folder in (tmp_path / "hf", model))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
