"""Each tool's quantized models are read as that tool reads them, or refused by name."""

import ml_dtypes
import numpy as np
import pytest

from support import cli, stock_compressor, stock_transformers
from support.families import TOKENS, nested
from support.stock_compressor import KEPT, SCHEMES
from support.weights import BF16, FP8, assert_same_weights, edited, read_config, read_weights, write_model

DENSE = dict(hidden_size=256, intermediate_size=384, num_hidden_layers=2, head_dim=32, num_attention_heads=4)
UP = "model.layers.0.mlp.up_proj.weight"
E8M0 = ml_dtypes.float8_e8m0fnu


def weights_as(num_bits=4, type="int", **fields):
    return dict(weights=dict(num_bits=num_bits, type=type, **fields))


def assert_read_as(packed, twin, tmp_path):
    cli.convert(packed, tmp_path / "plain", "--to", "hf", "--dtype", "bfloat16")
    assert_same_weights(tmp_path / "plain", twin)
    assert "quantization_config" not in read_config(tmp_path / "plain")
    assert cli.imported(packed, tmp_path / "from-packed") == cli.imported(twin, tmp_path / "from-twin")
    assert cli.report("diff", packed, twin)["equal"]
    assert cli.report("diff", packed, tmp_path / "from-twin")["equal"]
    assert cli.report("check", packed, "--against", twin / "config.json")["ok"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(tiny, tmp_path, scheme):
    packed = stock_compressor.quantize(tiny("qwen3", **DENSE), tmp_path / "packed", scheme)
    twin = stock_compressor.dequantize(packed, tmp_path / "twin")
    assert_read_as(packed, twin, tmp_path)
    # In Orbax the codes are in compressed chunks.
    cli.convert(packed, tmp_path / "orbax", "--to", "orbax", "--compress", "zstd")
    assert cli.imported(tmp_path / "orbax", tmp_path / "from-orbax") == cli.digests(tmp_path / "from-twin")
    cli.convert(packed, tmp_path / "copy", "--to", "hf")
    assert_same_weights(tmp_path / "copy", packed)
    if scheme == "NVFP4A16":
        reference = stock_transformers.record(twin, tmp_path / "reference.safetensors", TOKENS)
        assert cli.report("verify", packed, "--logits", reference)["ok"]


@pytest.mark.parametrize(
    "scheme",
    [
        weights_as(strategy="group", group_size=4),
        weights_as(strategy="channel"),
        pytest.param(weights_as(strategy="tensor"), marks=pytest.mark.full),
        pytest.param(
            weights_as(8, "float", strategy="block", block_structure=[16, 32]), marks=pytest.mark.full
        ),
        pytest.param(weights_as(8, "float", strategy="group", group_size=4), marks=pytest.mark.full),
    ],
    ids=lambda scheme: "-".join(map(str, scheme["weights"].values())),
)
def test_other_groups_and_rows_that_end_inside_a_word(tiny, tmp_path, scheme):
    packed = stock_compressor.quantize(tiny("qwen3", hidden_size=44), tmp_path / "packed", scheme)
    assert_read_as(packed, stock_compressor.dequantize(packed, tmp_path / "twin"), tmp_path)


def test_kimi_s_experts_with_and_without_the_wrapper_of_k2_5(tiny, tmp_path):
    model = tiny("deepseek3", hidden_size=64, moe_intermediate_size=32)
    ignore = [*KEPT, "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"]
    packed = stock_compressor.quantize(
        model, tmp_path / "k2", weights_as(strategy="group", group_size=32), ignore
    )
    wanted = cli.imported(stock_compressor.dequantize(packed, tmp_path / "twin"), tmp_path / "from-twin")
    bias = next(name for name in wanted if "MoEBiasVar" in name)

    text = read_config(packed) | dict(model_type="kimi_k2")
    config = nested(
        "kimi_k25", text, vision_config=dict(depth=1), architectures=["KimiK25ForConditionalGeneration"]
    )
    weights = {f"language_model.{name}": array for name, array in read_weights(packed).items()}
    tower = {
        name: np.ones((4, 4), BF16) for name in ("vision_tower.blocks.0.weight", "mm_projector.proj.0.weight")
    }
    wrapped = write_model(tmp_path / "k2.5", config, weights | tower)
    # The twin has rounded the router's bias, which is float32.
    for source in (packed, wrapped):
        found = cli.imported(source, tmp_path / f"from-{source.name}")
        assert found | {bias: wanted[bias]} == wanted
    assert cli.digests(tmp_path / "from-k2.5") == cli.digests(tmp_path / "from-k2")


def float4_values(packed):
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return codes.view(ml_dtypes.float4_e2m1fn).astype("f4")


@pytest.mark.parametrize("marker", ["file", "field"])
def test_modelopt_nvfp4(tiny, tmp_path, marker):
    model, rng = tiny("qwen3", **DENSE), np.random.default_rng(0)
    packed, plain = read_weights(model), read_weights(model)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        rows, columns = plain[name].shape
        codes = packed[name] = rng.integers(0, 256, (rows, columns // 2), np.uint8)
        scales = packed[name + "_scale"] = rng.uniform(0, 448, (rows, columns // 16)).astype(FP8)
        factor = packed[name + "_scale_2"] = np.float32(rng.uniform(1e-5, 1e-4))
        packed[name.replace(".weight", ".input_scale")] = np.float32(1)
        values = float4_values(codes) + 0  # ModelOpt has no negative zero.
        plain[name] = (values * (scales.astype("f4") * factor).repeat(16, axis=1)).astype(BF16)
    stated = (
        dict(quantization_config=dict(quant_method="modelopt", quant_algo="NVFP4"))
        if marker == "field"
        else {}
    )
    source = write_model(tmp_path / "packed", read_config(model) | stated, packed)
    if marker == "file":
        (source / "hf_quant_config.json").write_text(
            '{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}'
        )
    assert_read_as(source, write_model(tmp_path / "twin", read_config(model), plain), tmp_path)


def test_modelopt_mxfp8(tiny, tmp_path):
    model, rng = tiny("qwen3", **DENSE), np.random.default_rng(0)
    packed, plain = read_weights(model), read_weights(model)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        rows, columns = plain[name].shape
        codes = packed[name] = rng.uniform(-448, 448, (rows, columns)).astype(FP8)
        exponents = packed[name + "_scale"] = rng.integers(110, 120, (rows, columns // 32), np.uint8)
        plain[name] = (codes.astype("f4") * exponents.view(E8M0).astype("f4").repeat(32, axis=1)).astype(BF16)
    stated = dict(quantization_config=dict(quant_method="modelopt", quant_algo="MXFP8"))
    source = write_model(tmp_path / "packed", read_config(model) | stated, packed)
    assert_read_as(source, write_model(tmp_path / "twin", read_config(model), plain), tmp_path)


@pytest.mark.parametrize("block", [128, 32])
def test_deepseek_v4_s_fp8_and_fp4_with_exponents_for_scales(tiny, tmp_path, block):
    model, rng = tiny("qwen3-moe", **DENSE, moe_intermediate_size=64), np.random.default_rng(0)
    packed = read_weights(model)
    for name in [name for name in packed if name.endswith("_proj.weight")]:
        rows, columns = packed[name].shape
        if ".experts." in name:
            packed[name], grid = rng.integers(-128, 128, (rows, columns // 2), np.int8), (rows, columns // 32)
        else:
            packed[name], grid = (
                rng.normal(0, 50, (rows, columns)).astype(FP8),
                (-(-rows // block), -(-columns // block)),
            )
        packed[name.replace(".weight", ".scale")] = rng.integers(114, 120, grid, np.uint8).view(E8M0)
    stated = dict(quant_method="fp8", scale_fmt="ue8m0", weight_block_size=[block, block])
    config = read_config(model) | dict(quantization_config=stated, expert_dtype="fp4")
    source = write_model(tmp_path / "packed", config, packed)
    cli.convert(source, tmp_path / "plain", "--to", "hf", "--dtype", "bfloat16")
    found, wanted = map(stock_compressor.loaded_weights, (tmp_path / "plain", source))
    np.testing.assert_equal(found, wanted)
    assert cli.imported(source, tmp_path / "from-packed") == cli.imported(
        tmp_path / "plain", tmp_path / "from-plain"
    )


@pytest.fixture(scope="module")
def int4(tiny, tmp_path_factory):
    return stock_compressor.quantize(
        tiny("qwen3", **DENSE), tmp_path_factory.mktemp("int4") / "packed", "W4A16"
    )


@pytest.mark.parametrize(
    ("group", "outer", "tensors", "words"),
    [
        (dict(symmetric=False), {}, {}, "zero points"),
        (dict(actorder="group"), {}, {}, "activation ordering"),
        (dict(num_bits=8), {}, {}, "int8"),
        (dict(group_size=64), {}, {}, "no groups of int4"),
        ({}, dict(transform_config=dict(config_groups=dict(u={}))), {}, "transform_config"),
        ({}, dict(sparsity_config=dict(format="sparse-24-bitmask")), {}, "sparse-24-bitmask"),
        ({}, dict(format="marlin-24"), {}, "marlin-24"),
        ({}, {}, {UP + "_g_idx": np.zeros(256, "i4")}, "weight_g_idx"),
        ({}, {}, {UP + "_zero_point": np.zeros((48, 2), "i4")}, "weight_zero_point"),
        ({}, {}, {UP + "_scale": None}, "scales are missing"),
        ({}, {}, {UP: np.zeros((384, 256), BF16)}, "both packed"),
    ],
)
def test_what_cannot_be_undone_is_refused_by_name(int4, tmp_path, group, outer, tensors, words):
    def change(weights):
        weights.update(tensors)
        for name in [name for name in tensors if tensors[name] is None]:
            del weights[name]

    stated = read_config(int4)["quantization_config"] | outer
    next(iter(stated["config_groups"].values()))["weights"].update(group)
    source = edited(int4, tmp_path / "source", change, quantization_config=stated)
    for flags in ((), ("--to", "hf", "--dtype", "bfloat16"), ("--scheme", "FP8_BLOCK")):
        assert words in cli.refusal(source, tmp_path / "out", *flags)
