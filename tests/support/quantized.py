"""Quantized models, each with a twin that a reference decoder has dequantized."""

import numpy as np
import torch
from maxtext.checkpoint_conversion.standalone_scripts.deepseek_dequantize import dequantize_fp8
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.forked import forked
from support.weights import BF16, FP8, read_config, read_weights, write_model

BLOCK = 128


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
        dequantized = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales))
        plain[name] = dequantized.float().numpy().astype(BF16)
    return write_twins(folder, model, packed, plain, dict(quant_method="mxfp4"))
