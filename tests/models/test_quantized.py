"""A packed source gives the same tensors as its twin, which a reference decoder has widened."""

import os

import numpy as np
import pytest
import torch
from maxtext.checkpoint_conversion.standalone_scripts.deepseek_dequantize import dequantize_fp8
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import cli, stock_transformers
from support.families import TOKENS
from support.forked import forked
from support.weights import BF16, FP8, assert_same_weights, edited, read_config, read_weights, write_model

BLOCK = 128
# Its MLP weights are 200 x 300, so the last blocks are short on both axes.
UNEVEN = dict(hidden_size=300, intermediate_size=200, num_hidden_layers=2)


def write_twins(folder, model, packed, plain, quantization):
    config = read_config(model)
    packed_model = write_model(
        folder / "packed", config | dict(quantization_config=quantization), packed, shards=3
    )
    return packed_model, write_model(folder / "plain", config, plain)


@forked
def fp8_twins(folder, model, scale_name="weight_scale_inv"):
    packed, plain, rng = read_weights(model), read_weights(model), np.random.default_rng(0)
    for name in sorted(name for name in plain if "proj" in name):
        shape = plain[name].shape
        codes = packed[name] = rng.normal(0, 100, shape).clip(-448, 448).astype(FP8)
        scales = rng.uniform(5e-4, 15e-4, [-(-size // BLOCK) for size in shape]).astype(np.float32)
        packed[name.removesuffix("weight") + scale_name] = scales
        weight = torch.from_numpy(codes.view(np.uint8)).view(torch.float8_e4m3fn)
        plain[name] = dequantize_fp8(weight, torch.from_numpy(scales), BLOCK).float().numpy().astype(BF16)
    quantization = dict(quant_method="fp8", fmt="e4m3", weight_block_size=[BLOCK, BLOCK])
    return write_twins(folder, model, packed, plain, quantization)


@forked
def mxfp4_twins(folder, model):
    packed, plain, rng = read_weights(model), read_weights(model), np.random.default_rng(0)
    for name in sorted(name for name in plain if name.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = rng.integers(
            0, 256, (experts, outputs, inputs // 32, 16), np.uint8
        )
        scales = packed[f"{name}_scales"] = rng.integers(119, 124, blocks.shape[:-1], np.uint8)
        widened = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales))
        plain[name] = widened.float().numpy().astype(BF16)
    return write_twins(folder, model, packed, plain, dict(quant_method="mxfp4"))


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
