"""Merging onto a base as QLoRA saw it, judged by qwix, and merging under any budget."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from qwix._src.core import numerics

from support import cli, stock_orbax
from support.conditions import assert_mentions
from support.families import FAMILIES
from support.forked import forked
from support.weights import BF16, flatten, read_weights, write_model, write_weights

QTYPES = ("int8", "int4", "nf4", "float8_e4m3fn")
PROJECTIONS = tuple(f"{name}_proj.weight" for name in ("q", "k", "v", "o", "gate", "up", "down"))


def write_adapter(folder, weights, strength, rank=3):
    rng, factors = np.random.default_rng(1), {}
    for name, weight in weights.items():
        if name.endswith(PROJECTIONS):
            module = "base_model.model." + name.removesuffix(".weight")
            factors[f"{module}.lora_A.weight"] = rng.normal(0, 0.1, (rank, weight.shape[1])).astype("f4")
            factors[f"{module}.lora_B.weight"] = rng.normal(0, strength, (weight.shape[0], rank)).astype("f4")
    folder.mkdir()
    write_weights(folder / "adapter_model.safetensors", factors)
    (folder / "adapter_config.json").write_text(
        json.dumps(dict(peft_type="LORA", r=rank, lora_alpha=2 * rank))
    )
    return folder


@forked
def as_qwix_has_them(kernels, dtype, qtype, tile):
    """Scanned kernels, quantized and dequantized again. They are cast first, as MaxText's layers do it."""
    result = {}
    for name, kernel in kernels.items():
        inputs = (0, 2) if "/out/" in name else (0,)
        array = qwix.quantize(
            jnp.asarray(kernel).astype(dtype),
            qtype if qtype == "nf4" else getattr(jnp, qtype),
            channelwise_axes=[axis for axis in range(kernel.ndim) if axis not in inputs],
            tiled_axes={inputs[-1]: tile} if tile else {},
        )
        result[name] = np.asarray(qwix.dequantize(array), np.float32)
    return result


def kernels_of(report):
    tree = flatten(stock_orbax.restore(report["destination"]))
    return {name: tree[name] for name in tree if "/layers/" in name and name.endswith("kernel")}


QUICK = [
    ("nf4", 4, "bfloat16"),
    ("int8", 0, "bfloat16"),
    ("int4", 2, "float32"),
    ("float8_e4m3fn", 4, "float32"),
]
CASES = [
    pytest.param(qtype, tile, dtype, marks=() if (qtype, tile, dtype) in QUICK else pytest.mark.full)
    for qtype, own, _ in QUICK
    for tile in sorted({0, own or 4})
    for dtype in ("bfloat16", "float32")
]


@pytest.mark.parametrize(("qtype", "tile", "dtype"), CASES)
def test_the_base_is_that_of_qwix_bit_for_bit(tiny, tmp_path, qtype, tile, dtype):
    rng, weights = np.random.default_rng(0), read_weights(tiny("llama3.1"))
    weights = {name: rng.normal(0, 0.1, weights[name].shape).astype(jnp.dtype(dtype)) for name in weights}
    weights["model.layers.0.mlp.up_proj.weight"][:2] = [[0], [1e-20]]
    hf = write_model(tmp_path / "hf", FAMILIES["llama3.1"], weights)
    wanted = as_qwix_has_them(kernels_of(cli.convert(hf, tmp_path / "maxtext")), dtype, qtype, tile)
    quantize = f"{qtype}:{tile}" if tile else qtype
    flags = ("--adapter", write_adapter(tmp_path / "peft", weights, 0), "--quantize", quantize)
    for i, base in enumerate((tmp_path / "maxtext", hf)):
        found = kernels_of(
            cli.convert(base, tmp_path / f"merged{i}", *flags, "--to", "maxtext", "--dtype", "float32")
        )
        for name, kernel in wanted.items():
            # Under Hugging Face's names, the query's scale is divided out and folded in again.
            rtol = 2e-7 if base == hf and "query" in name else 0
            np.testing.assert_allclose(found[name], kernel, rtol=rtol, atol=0, err_msg=name)


@forked
def probed_by_qwix(weight, tile):
    """By type: the matrix with each group's scale as that group's first weight, and qwix's array for it."""
    result = {}
    for qtype in QTYPES:
        how = dict(qtype=qtype, channelwise_axes=[0], tiled_axes={1: tile})
        probed = jnp.asarray(weight).at[:, ::tile].set(0)
        probed = probed.at[:, ::tile].set(qwix.quantize(probed, **how).scale)
        array = qwix.quantize(probed, **how)
        result[qtype] = [np.asarray(each) for each in (probed, array.qvalue.astype("f4"), array.scale)]
    return result, np.asarray(numerics.get_nf4_buckets())


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [("bfloat16", 16), *(pytest.param(*each, marks=pytest.mark.full) for each in [("f4", 80), ("f2", 8)])],
)
def test_values_and_scales_are_those_of_qwix_bit_for_bit(tiny, tmp_path, dtype, tile):
    """A merge stores neither. But each type has the level 1, so a weight near its scale becomes that."""
    weights, name = read_weights(tiny("qwen3")), "model.layers.1.mlp.down_proj.weight"
    weights = {each: weights[each].astype(jnp.dtype(dtype)) for each in weights}
    weight = np.random.default_rng(0).normal(0, 4, weights[name].shape).astype(jnp.dtype(dtype))
    peft = write_adapter(tmp_path / "peft", {name: weight}, 0)
    cases, nf4_levels = probed_by_qwix(weight, tile)
    for qtype, (probed, values, scales) in cases.items():
        base = write_model(tmp_path / qtype, FAMILIES["qwen3"], weights | {name: probed})
        flags = ("--adapter", peft, "--to", "hf", "--quantize", f"{qtype}:{tile}", "--overwrite")
        cli.convert(base, tmp_path / "merged", *flags)
        merged = read_weights(tmp_path / "merged")[name]
        assert merged[:, ::tile].tobytes() == scales.tobytes()
        levels = merged.astype("f4") / merged[:, ::tile].astype("f4").repeat(tile, 1)
        if qtype == "nf4":
            found = np.abs(levels[..., None] - nf4_levels).argmin(-1)
        else:
            found = np.rint(levels) if "int" in qtype else levels.astype(jnp.dtype(qtype)).astype("f4")
        np.testing.assert_array_equal(found, values, err_msg=qtype)


@pytest.mark.parametrize(
    "record",
    [
        dict(lora_weight_qtype="float8_e5m2"),
        dict(lora_weight_qtype="int8", weight_calibration_method="minmax"),
    ],
)
def test_a_quantization_that_cannot_be_repeated_stops_only_the_merge(tiny, tmp_path, record):
    base = tiny("qwen3")
    peft = write_adapter(tmp_path / "peft", read_weights(base), 0.1)
    cli.convert(peft, tmp_path / "run", "--config", base)
    file = tmp_path / "run/0/_CHECKPOINT_METADATA"
    metadata = json.loads(file.read_text())
    metadata["custom_metadata"]["lora"] |= record
    file.write_text(json.dumps(metadata))
    (tmp_path / "run/0/items/tensorferry.json").unlink()
    message = cli.refusal(base, tmp_path / "merged", "--adapter", tmp_path / "run")
    assert_mentions(message, *record.values(), "--quantize none")
    cli.convert(base, tmp_path / "merged", "--adapter", tmp_path / "run", "--quantize", "none")
    cli.run("check", tmp_path / "run", "--against", base)
    assert_mentions(
        cli.convert(tmp_path / "run", tmp_path / "back")["warnings"], "trained on a base quantized"
    )


def test_the_change_is_added_to_that_base_and_the_report_names_it(tiny, tmp_path):
    base = tiny("qwen3")
    peft = write_adapter(tmp_path / "peft", read_weights(base), 0.1)
    wanted = as_qwix_has_them(kernels_of(cli.convert(base, tmp_path / "base")), "bfloat16", "nf4", 2)
    adapter = cli.convert(peft, tmp_path / "adapter", "--config", base, "--quantize", "nf4:2")
    assert {"lora.lora_weight_qtype=nf4", "lora.lora_tile_size=2"} < set(adapter["maxtext_args"])
    factors = flatten(stock_orbax.restore(adapter["destination"]))
    report = cli.convert(base, tmp_path / "merged", "--adapter", tmp_path / "adapter", "--dtype", "float32")
    for name, kernel in kernels_of(report).items():
        a, b = (factors[f"{name.removeprefix('params/params/')}_lora_{which}/value"] for which in "ab")
        for layer in range(3):
            change = 2 * (a[:, layer] @ b[:, layer]).reshape(kernel[:, layer].shape)
            np.testing.assert_allclose(kernel[:, layer], wanted[name][:, layer] + change, rtol=0, atol=2e-7)
    (note,) = (note for note in report["notes"] if note.startswith("merged"))
    assert all(word in note for word in (str(base), "nf4:2", "float32"))

    # The record goes along to PEFT's form.
    assert "nf4:2" in cli.convert(tmp_path / "adapter", tmp_path / "back")["warnings"][0]
    cli.convert(base, tmp_path / "again", "--adapter", tmp_path / "back", "--dtype", "float32")
    cli.run("diff", tmp_path / "again", tmp_path / "merged")
    output = tmp_path / "output"
    assert "records nf4:2" in cli.refusal(base, output, "--adapter", tmp_path / "back", "--quantize", "int8")
    assert "tiles of 5" in cli.refusal(base, output, "--adapter", peft, "--quantize", "int8:5")
    assert "float8_e4m3fn" in cli.refusal(base, output, "--adapter", peft, "--quantize", "fp8")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A Qwen3 of many chunks in four stored forms, and an adapter."""
    folder, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    sizes = dict(hidden_size=576, intermediate_size=2496, head_dim=192, num_attention_heads=6)
    shapes = {"input_layernorm": [576], "post_attention_layernorm": [576], "self_attn.o_proj": [576, 1152]}
    shapes |= {f"self_attn.{name}_proj": [rows, 576] for name, rows in dict(q=1152, k=384, v=384).items()}
    shapes |= {"self_attn.q_norm": [192], "self_attn.k_norm": [192], "mlp.down_proj": [576, 2496]}
    shapes |= {"mlp.up_proj": [2496, 576], "mlp.gate_proj": [2496, 576]}
    shapes = {f"layers.{i}.{name}": shapes[name] for name in shapes for i in range(3)}
    shapes |= {"embed_tokens": [112, 576], "norm": [576]}
    weights = {
        f"model.{name}.weight": rng.standard_normal(shapes[name], "f4").astype(BF16) for name in shapes
    }
    hf = write_model(folder / "hf", FAMILIES["qwen3"] | sizes, weights)
    cli.convert(hf, folder / "tiles", "--to", "orbax")
    item = cli.convert(hf, folder / "scanned")["destination"]
    frames = stock_orbax.save(folder / "frames", stock_orbax.restore(item))
    return [hf, folder / "tiles", folder / "scanned", frames], write_adapter(
        folder / "peft", weights, 0.1, 19
    )


@pytest.mark.parametrize("quantize", ["none", "nf4:64", "int8"])
def test_the_result_depends_on_no_stored_form_budget_or_thread_count(large, tmp_path, quantize):
    bases, peft = large
    results = []
    for base, threads, memory in zip(bases, (1, 2, 3, 2), ("1GiB", "32MiB", "64MiB", "4MiB"), strict=True):
        flags = ("--quantize", quantize, "--threads", threads, "--memory", memory, "--config", bases[0])
        cli.convert(base, tmp_path / "merged", "--adapter", peft, "--to", "hf", "--overwrite", *flags)
        results.append(cli.digests(tmp_path / "merged"))
    assert results == results[:1] * 4
    assert results[0] != cli.digests(bases[0])
