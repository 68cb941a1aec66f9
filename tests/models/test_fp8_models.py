"""MaxText's -fp8 models get the FP8 kernels and scales of a Hugging Face model as they are."""

import shutil

import numpy as np
import pytest

from support import cli, stock_converter, stock_maxtext, stock_orbax, stock_transformers
from support.conditions import assert_mentions
from support.families import FAMILIES, TOKENS, cycle
from support.weights import (
    BF16,
    FP8,
    assert_same_weights,
    digests,
    edited,
    flatten,
    read_config,
    read_weights,
)

NAME = ("--model", "qwen3.5-35b-a3b-fp8")
FLOAT32 = ("--to", "hf", "--dtype", "float32")


def with_text(**fields):
    config = FAMILIES["qwen3.5-moe"]
    return config | dict(text_config=config["text_config"] | fields)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    sizes = dict(hidden_size=256, head_dim=128, num_attention_heads=2, num_experts=3)
    sizes |= dict(moe_intermediate_size=128, shared_expert_intermediate_size=128)
    sizes |= dict(linear_key_head_dim=128, linear_value_head_dim=256)
    sizes |= dict(linear_num_key_heads=2, linear_num_value_heads=4)
    sizes |= dict(num_hidden_layers=4, layer_types=cycle(4, 4, "linear_attention"))
    config = with_text(**sizes)
    config["text_config"]["rope_parameters"] = config["text_config"]["rope_parameters"] | dict(
        mrope_section=[6, 5, 5]
    )
    cli.convert(
        stock_transformers.make_model(folder / "plain", config), folder / "hf", "--scheme", "FP8_BLOCK"
    )
    return folder / "hf"


def values_of(arrays):
    return digests({name: array.astype("f4") for name, array in arrays.items()})


def stored(checkpoint):
    return flatten(stock_orbax.restore(checkpoint / "0/items")["params"])


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
def test_there_and_back(fp8, tmp_path, layout):
    args = cli.convert(fp8, tmp_path / "maxtext", *NAME, "--layout", layout)["maxtext_args"]
    assert "model_name=qwen3.5-35b-a3b-fp8" in args
    kernels = {
        name for name, (dtype, *_) in cli.digests(tmp_path / "maxtext").items() if dtype == "float8_e4m3fn"
    }
    assert kernels
    assert {f"{name}_scale" for name in kernels} < cli.digests(tmp_path / "maxtext").keys()
    assert cli.report("diff", fp8, tmp_path / "maxtext")["equal"]
    assert cli.report("check", tmp_path / "maxtext", "--against", NAME[1], "--config", fp8)["ok"]

    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", fp8)
    assert read_config(tmp_path / "back") == read_config(fp8)
    for source in (fp8, tmp_path / "maxtext"):
        cli.convert(source, tmp_path / f"plain-{source.name}", *FLOAT32)
    assert cli.report("diff", tmp_path / "plain-hf", tmp_path / "plain-maxtext")["equal"]

    other = "unscanned" if layout == "scanned" else "scanned"
    assert (
        "model_name=qwen3.5-35b-a3b-fp8"
        in cli.convert(tmp_path / "maxtext", tmp_path / "other", "--layout", other)["maxtext_args"]
    )
    assert cli.digests(tmp_path / "other") == cli.imported(fp8, tmp_path / "direct", *NAME, "--layout", other)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
def test_stock_maxtext_has_the_same_tree_and_computes_the_model(fp8, tmp_path, layout, monkeypatch):
    args = cli.convert(fp8, tmp_path / "ours", *NAME, "--layout", layout)["maxtext_args"]
    cli.convert(fp8, tmp_path / "plain", *FLOAT32)
    expected = stock_transformers.logits(tmp_path / "plain", TOKENS)
    found = stock_maxtext.logits(args, TOKENS, weight_dtype="float8_e4m3fn")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)

    monkeypatch.setitem(stock_converter.MODEL_NAMES, "fp8", NAME[1])
    stock = stock_converter.convert(
        "fp8", fp8, tmp_path / "stock", [*args, "save_dtype=float8_e4m3fn"], devices=16
    )
    ours, theirs = stored(tmp_path / "ours"), stored(stock)
    assert {name for name in ours if ours[name].dtype == FP8} == {
        name for name in theirs if theirs[name].dtype == FP8
    }
    assert values_of(ours) == values_of(theirs)
    cli.convert(stock, tmp_path / "back", "--config", fp8)
    # Without our record the scales come back as MaxText has them, in float32.
    assert values_of(read_weights(tmp_path / "back")) == values_of(read_weights(fp8))
    assert read_config(tmp_path / "back")["quantization_config"] == read_config(fp8)["quantization_config"]
    shutil.rmtree(tmp_path)


def test_a_prediction_layer_comes_back_from_the_original_in_fp8(fp8, tmp_path):
    name = "mtp.layers.0.mlp.shared_expert.up_proj.weight"
    extra = {name: np.ones((128, 256), FP8), f"{name}_scale_inv": np.full((1, 2), 0.3, BF16)}
    source = edited(fp8, tmp_path / "source", lambda weights: weights.update(extra))
    cli.convert(source, tmp_path / "maxtext", *NAME)
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", source)
    assert read_config(tmp_path / "back") == read_config(source)


def test_weights_that_maxtext_cannot_take_as_they_are_are_refused(fp8, tiny, tmp_path):
    plain = fp8.parent / "plain"
    assert_mentions(cli.refusal(plain, tmp_path / "out", *NAME), "square blocks", "--scheme FP8_BLOCK")
    cli.convert(plain, tmp_path / "by-row", "--scheme", "FP8_DYNAMIC")
    assert "square blocks" in cli.refusal(tmp_path / "by-row", tmp_path / "out", *NAME)
    cli.convert(tiny("qwen3.5-moe"), tmp_path / "small", "--scheme", "FP8_BLOCK")
    assert "blocks" in cli.refusal(tmp_path / "small", tmp_path / "out", *NAME)
    cli.convert(plain, tmp_path / "maxtext")
    assert "has none" in cli.refusal(tmp_path / "maxtext", tmp_path / "out", *NAME, "--to", "maxtext")
