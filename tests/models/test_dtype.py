"""--dtype rounds as ml_dtypes does, and the report counts what is lost."""

import numpy as np
import pytest

from support import cli
from support.weights import BF16, digests, edited, read_config, read_weights, write_model, write_weights

FLOATS = dict(bfloat16=BF16, float16=np.float16, float32=np.float32)


def hard_values(dtype):
    """Every 16-bit value; for float32, every upper half with lower halves at and around the ties."""
    upper = np.arange(1 << 16, dtype=np.uint32)
    if dtype != "float32":
        return upper.astype(np.uint16).view(FLOATS[dtype])
    lower = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    return (upper[:, None] << 16 | lower).view(np.float32)


@pytest.mark.parametrize("to", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(over="ignore", invalid="ignore")
def test_rounding_is_to_nearest_even(tmp_path, dtype, to):
    source = dict(w=hard_values(dtype), step=np.arange(3))
    file, output = write_weights(tmp_path / "source.safetensors", source), tmp_path / "output.safetensors"
    report = cli.convert(file, output, "--to", "safetensors", "--dtype", to)

    wide, found = source["w"].astype(np.float32), read_weights(output)
    number, wanted = ~np.isnan(wide), wide.astype(FLOATS[to])
    assert digests(found | dict(w=found["w"][number])) == digests(source | dict(w=wanted[number]))
    assert np.isnan(found["w"][~number].astype(np.float32)).all()

    changed = number & (wanted.astype(np.float32) != wide)
    overflowed = changed & np.isinf(wanted.astype(np.float32))
    counts = dict(name="w", values=changed.sum(), overflowed=overflowed.sum(), total=wide.size)
    assert report["rounded"] == ([counts] if changed.any() else [])


def test_only_weights_with_a_folded_constant_are_widened(tiny, tmp_path):
    tensors = cli.imported(tiny("llama3.1"), tmp_path / "maxtext")
    wide = [name for name, (dtype, _, _) in tensors.items() if dtype == "float32"]
    assert wide == ["params/params/decoder/layers/self_attention/query/kernel"]


def test_bfloat16_rounds_those_too_and_counts_what_cannot_come_back(tiny, tmp_path):
    (rounded,) = cli.convert(tiny("llama3.1"), tmp_path / "maxtext", "--dtype", "bfloat16")["rounded"]
    assert "float32" not in {dtype for dtype, _, _ in cli.digests(tmp_path / "maxtext").values()}
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    source, back = read_weights(tiny("llama3.1")), read_weights(tmp_path / "back")
    assert rounded["name"].endswith("query/kernel")
    assert rounded["values"] == sum((source[name] != back[name]).sum() for name in source) > 0


def test_gemma_norms_too_small_to_survive_adding_one_are_counted(tiny, tmp_path):
    def shrink(weights):
        weights["model.norm.weight"][:3] = 1e-10

    (rounded,) = cli.convert(edited(tiny("gemma3"), tmp_path / "hf", shrink), tmp_path / "maxtext")["rounded"]
    assert rounded["name"].endswith("decoder_norm/scale")
    assert rounded["values"] == 3


def test_a_float16_model_comes_back_as_it_was(tiny, tmp_path):
    def narrow(weights):
        weights.update({name: array.astype(np.float16) for name, array in weights.items()})

    source = edited(tiny("llama3.1"), tmp_path / "hf", narrow, torch_dtype="float16")
    cli.convert(source, tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert digests(read_weights(tmp_path / "back")) == digests(read_weights(source))


@pytest.mark.parametrize(("short", "name"), [("bf16", "bfloat16"), ("fp16", "float16"), ("f32", "float32")])
def test_short_names_of_dtypes(tmp_path, short, name):
    file = write_weights(tmp_path / "a.safetensors", dict(w=np.ones(3)))
    found = cli.imported(file, tmp_path / "b.safetensors", "--dtype", short)
    assert found == digests(dict(w=np.ones(3, FLOATS[name])))


def test_a_users_recipe_keeps_its_pinned_dtype_from_maxtext_to_maxtext(tiny, tmp_path):
    rule = "{hf: 'model.layers.{layer}.gain', maxtext: gain/scale, axes: embed, dtype: float32}"
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        f"version: 1\nname: mine\nmodel_types: [qwen3]\ninclude: [qwen3]\ntensors:\n  - {rule}\n"
    )
    model = tiny("qwen3")
    config = read_config(model)
    gains = {
        f"model.layers.{i}.gain": np.full(config["hidden_size"], 1.001, "f4")
        for i in range(config["num_hidden_layers"])
    }
    source = write_model(tmp_path / "hf", config, read_weights(model) | gains)
    cli.convert(source, tmp_path / "first", "--recipe", recipe)
    cli.convert(tmp_path / "first", tmp_path / "second", "--layout", "unscanned", "--dtype", "float16")
    cli.convert(tmp_path / "second", tmp_path / "third", "--to", "hf", "--dtype", "bfloat16")
    cli.convert(tmp_path / "third", tmp_path / "fourth", "--to", "hf", "--dtype", "float16")
    back = read_weights(tmp_path / "fourth")
    np.testing.assert_equal({name: back[name] for name in gains}, gains)
    assert {array.dtype.name for name, array in back.items() if name not in gains} == {"float16"}
