"""A quantized source gives the same tensors as its twin, which a reference decoder has dequantized."""

import os

import numpy as np
import pytest

from support import cli, stock_transformers
from support.families import TOKENS
from support.quantized import fp8_twins, mxfp4_twins
from support.weights import FP8, assert_same_weights, edited, read_config, read_weights, write_model

# Its MLP weights are 200 x 300, so the last blocks are short on both axes.
UNEVEN = dict(hidden_size=300, intermediate_size=200, num_hidden_layers=2)


def assert_twins_convert_alike(folder, packed, plain, *flags):
    scratch = folder / "scratch"
    scratch.mkdir()
    os.utime(scratch, (0, 0))
    report = cli.convert(packed, folder / "from-packed", "--scratch", scratch, *flags)
    assert (report["scratch_bytes"], scratch.stat().st_mtime, report["left_out"]) == (0, 0, [])
    assert cli.digests(folder / "from-packed") == cli.imported(plain, folder / "from-plain", *flags)

    cli.convert(folder / "from-packed", folder / "back")
    assert_same_weights(folder / "back", plain)
    assert "quantization_config" not in read_config(folder / "back")
    assert np.isfinite(stock_transformers.logits(folder / "back", TOKENS)).all()


@pytest.mark.parametrize("scale_name", ["weight_scale", "weight_scale_inv"])
def test_fp8_with_short_edge_blocks(tiny, tmp_path, scale_name):
    assert_twins_convert_alike(tmp_path, *fp8_twins(tmp_path, tiny("qwen3", **UNEVEN), scale_name))


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
def test_fp8_deepseek(tiny, tmp_path, layout):
    model = tiny("deepseek3", hidden_size=144, kv_lora_rank=132, intermediate_size=272)
    assert_twins_convert_alike(tmp_path, *fp8_twins(tmp_path, model), "--layout", layout)


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
def test_mxfp4_gpt_oss(tiny, tmp_path, layout):
    assert_twins_convert_alike(tmp_path, *mxfp4_twins(tmp_path, tiny("gpt-oss")), "--layout", layout)


@pytest.mark.parametrize("scale_name", ["weight_scale", "weight_scale_inv"])
def test_a_change_of_format_keeps_fp8_as_it_is(tiny, tmp_path, scale_name):
    packed, _ = fp8_twins(tmp_path, tiny("qwen3", **UNEVEN), scale_name)
    cli.convert(packed, tmp_path / "orbax", "--to", "orbax")
    cli.convert(tmp_path / "orbax", tmp_path / "back", "--to", "safetensors")
    assert_same_weights(tmp_path / "back", packed)


def test_a_missing_fp8_scale_is_an_error(tiny, tmp_path):
    packed, _ = fp8_twins(tmp_path, tiny("qwen3", **UNEVEN))
    name = "model.layers.1.mlp.up_proj.weight"
    broken = edited(packed, tmp_path / "broken", lambda weights: weights.pop(f"{name}_scale_inv"))
    message = cli.refusal(broken, tmp_path / "output")
    assert name in message
    assert "scale" in message


def test_a_missing_mxfp4_scale_is_an_error(tiny, tmp_path):
    packed, _ = mxfp4_twins(tmp_path, tiny("gpt-oss"))
    name = "model.layers.1.mlp.experts.down_proj"
    broken = edited(packed, tmp_path / "broken", lambda weights: weights.pop(f"{name}_scales"))
    assert name in cli.refusal(broken, tmp_path / "output")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("to", ["hf", "maxtext"])
def test_fp8_is_rounded_once_to_the_dtype_that_is_asked_for(tiny, tmp_path, dtype, to):
    model, name, scale = tiny("llama2"), "model.layers.0.mlp.up_proj.weight", np.float32(0.0123457)
    weights = read_weights(model)
    codes = (weights[name].astype("f4") / scale).astype(FP8)
    config = read_config(model) | dict(quantization_config=dict(quant_method="fp8"))
    source = write_model(tmp_path / "fp8", config, weights | {name: codes, name + "_scale": np.array(scale)})
    report = cli.convert(source, tmp_path / "out", "--to", to, "--dtype", np.dtype(dtype).name)
    assert bool(report["rounded"]) == (dtype is np.float16)
    cli.convert(tmp_path / "out", tmp_path / "back", "--to", "hf")
    wanted = (codes.astype("f4") * scale).astype(dtype)
    np.testing.assert_array_equal(read_weights(tmp_path / "back")[name], wanted, strict=True)
    config = read_config(tmp_path / "back")
    assert config.get("dtype", config.get("torch_dtype")) == np.dtype(dtype).name
    assert cli.report("diff", source, tmp_path / "out", "--atol", 0 if dtype is np.float32 else 0.01)["equal"]
