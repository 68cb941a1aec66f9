"""`convert --scheme` writes what llm-compressor writes, and transformers loads it right or not at all."""

import json

import numpy as np
import pytest

import tensorferry
from support import cli, m3_models, named_class, stock_compressor, stock_peft, towers
from support.conditions import assert_mentions
from support.families import TOKENS, families
from support.stock_compressor import KEPT, SCHEMES
from support.weights import BF16, digests, edited, read_config, read_weights

full = pytest.mark.full
SIZES = dict(hidden_size=256, num_hidden_layers=2, head_dim=32, num_attention_heads=4, num_key_value_heads=2)
DENSE = SIZES | dict(intermediate_size=384)
MIXTURE = SIZES | dict(moe_intermediate_size=128)
# Two blocks of 100 would divide 200 too, which is how transformers misreads it.
UNEVEN = dict(hidden_size=300, intermediate_size=200, num_hidden_layers=2)
UP = "model.layers.0.mlp.up_proj.weight"


def with_hard_values(dtype=BF16):
    """Blocks of zeros, negative zeros, a weight of zeros, and magnitudes over the dtype's whole range."""

    def change(weights):
        rng = np.random.default_rng(0)
        for name in weights:
            weights[name] = weights[name].astype(dtype)
        names = sorted(name for name in weights if name.endswith("_proj.weight"))
        for name in names[::2]:
            weights[name][:128, :128] = 0
            weights[name][-1, ::3] = -0.0
        weights[names[1]][:] = 0
        least, most = (-26, 12) if dtype is np.float16 else (-60, 30)
        for name, shape in zip(
            names[3:5], [weights[names[3]].shape, (len(weights[names[4]]), 1)], strict=True
        ):
            weights[name] = (weights[name] * np.exp2(rng.integers(least, most, shape))).astype(dtype)

    return change


def under_one_spelling(folder):
    return digests({name.removesuffix("_inv"): array for name, array in read_weights(folder).items()})


def assert_like_the_peer(source, model, scheme, tmp_path, *flags, ignore=KEPT):
    """`source` holds the weights of `model`, in any form. Returns the report."""
    report = cli.convert(source, tmp_path / "ours", "--scheme", scheme, *flags)
    theirs = stock_compressor.quantize(model, tmp_path / "theirs", scheme, ignore)
    assert under_one_spelling(tmp_path / "ours") == under_one_spelling(theirs)
    assert cli.report("check", tmp_path / "ours")["ok"]
    return report


def assert_transformers_loads(quantized, tmp_path):
    cli.convert(quantized, tmp_path / "dequantized", "--to", "hf", "--dtype", "bfloat16")
    found, wanted = map(stock_compressor.loaded_weights, (quantized, tmp_path / "dequantized"))
    assert digests(found) == digests(wanted)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scanned_checkpoint_gives_the_peer_s_bytes(tiny, tmp_path, scheme, family):
    model = tiny(family, **MIXTURE if "moe" in family else DENSE)
    model = edited(model, tmp_path / "model", with_hard_values())
    cli.convert(model, tmp_path / "maxtext")
    report = assert_like_the_peer(tmp_path / "maxtext", model, scheme, tmp_path)
    stored = read_weights(tmp_path / "ours")
    assert (report["scheme"], report["to"], report["tensors"]) == (scheme, "hf", len(stored))
    assert report["bytes"] == sum(array.nbytes for array in stored.values())
    if scheme == "FP8_BLOCK":
        assert read_config(tmp_path / "ours")["quantization_config"]["quant_method"] == "fp8"
        return
    ours, theirs = (stock_compressor.understood_config(tmp_path / name) for name in ("ours", "theirs"))
    (group,) = theirs["config_groups"].values()
    assert (ours["format"], ours["config_groups"][scheme]) == (theirs["format"], group)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=full)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_other_dtypes_round_as_the_peer_s_do(tiny, tmp_path, scheme, dtype):
    def change(weights):
        with_hard_values(dtype)(weights)
        weights[UP] = np.random.default_rng(0).normal(0, 0.02, weights[UP].shape).astype(dtype)

    model = edited(tiny("qwen3", **DENSE), tmp_path / "model", change, torch_dtype=np.dtype(dtype).name)
    assert_like_the_peer(model, model, scheme, tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_partial_blocks_get_the_spelling_that_is_read_right(tiny, tmp_path, scheme):
    model = tiny("qwen3", **UNEVEN)
    assert_like_the_peer(model, model, scheme, tmp_path)
    assert read_config(tmp_path / "ours")["quantization_config"]["quant_method"] == "compressed-tensors"
    assert_transformers_loads(tmp_path / "ours", tmp_path)


@pytest.mark.parametrize("width", [200, pytest.param(201, marks=full)])
def test_a_mixture_with_partial_blocks_is_not_misread(tiny, tmp_path, width):
    model = tiny("qwen3-moe", **SIZES, moe_intermediate_size=width)
    report = assert_like_the_peer(model, model, "FP8_BLOCK", tmp_path)
    assert "partial blocks" in report["warnings"][0]
    with pytest.raises(ChildProcessError):
        stock_compressor.loaded_weights(tmp_path / "ours")


@pytest.mark.parametrize("family", [pytest.param("qwen3", marks=full), "qwen3-moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_loads_it_or_stops(tiny, tmp_path, scheme, family):
    model = tiny(family, **MIXTURE if "moe" in family else DENSE)
    report = cli.convert(model, tmp_path / "ours", "--scheme", scheme)
    if (scheme, family) != ("NVFP4A16", "qwen3-moe"):
        assert report["warnings"] == []
        return assert_transformers_loads(tmp_path / "ours", tmp_path)
    assert "global scales" in report["warnings"][0]
    with pytest.raises(ChildProcessError, match="conversion"):
        stock_compressor.loaded_weights(tmp_path / "ours")
    # The group that stops transformers is nothing to compressed-tensors, or to us.
    twin = stock_compressor.dequantize(tmp_path / "ours", tmp_path / "twin")
    assert cli.report("diff", tmp_path / "ours", twin)["equal"]
    cli.convert(model, tmp_path / "bare", "--scheme", scheme, "--allow", "inexact")
    assert list(read_config(tmp_path / "bare")["quantization_config"]["config_groups"]) == [scheme]


@pytest.mark.parametrize("scheme", SCHEMES[:2])
@pytest.mark.parametrize("family", families())
def test_every_family_loads_in_transformers(tiny, tmp_path, family, scheme):
    report = cli.convert(tiny(family), tmp_path / "ours", "--scheme", scheme)
    if any("stops with an error" in warning for warning in report["warnings"]):
        with pytest.raises(ChildProcessError):
            stock_compressor.loaded_weights(tmp_path / "ours")
        return
    cli.convert(tmp_path / "ours", tmp_path / "dequantized", "--to", "hf", "--dtype", "bfloat16")
    found, wanted = map(stock_compressor.loaded_weights, (tmp_path / "ours", tmp_path / "dequantized"))
    # Llama 4 holds quantized experts in other tensors than plain ones, so only the values are compared.
    values = [np.sort(np.concatenate([each.ravel() for each in side.values()])) for side in (found, wanted)]
    np.testing.assert_array_equal(*values)
    assert (
        digests({name: found[name] for name in found.keys() & wanted.keys()}).items()
        <= digests(wanted).items()
    )


@full
@pytest.mark.parametrize("name", towers.WHOLE)
def test_transformers_finds_every_tensor_of_a_whole_model(tmp_path, name):
    model = named_class.make_model(tmp_path / "hf", towers.WHOLE[name])
    cli.convert(model, tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "ours", "--scheme", "FP8_DYNAMIC")
    assert stock_compressor.loading_problems(tmp_path / "ours") == {}


@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3.5", pytest.param("deepseek3.2", marks=full)])
def test_only_the_decoder_s_linear_layers_are_quantized(tiny, tmp_path, family):
    extra = {"mtp.layers.0.mlp.up_proj.weight": np.ones((4, 4), BF16)} if "qwen" in family else {}
    model = edited(tiny(family), tmp_path / "model", lambda weights: weights.update(extra))
    cli.convert(model, tmp_path / "ours", "--scheme", "FP8_DYNAMIC")
    ignore = [*KEPT, "re:.*(visual|mtp|indexer|conv1d|in_proj_[ab]$|_gate$)"]
    theirs = stock_compressor.quantize(model, tmp_path / "theirs", "FP8_DYNAMIC", ignore)
    assert under_one_spelling(tmp_path / "ours") == under_one_spelling(theirs)
    # The config's own list chooses the same weights.
    ignore = read_config(tmp_path / "ours")["quantization_config"]["ignore"]
    again = stock_compressor.quantize(model, tmp_path / "again", "FP8_DYNAMIC", ignore)
    assert under_one_spelling(again) == under_one_spelling(theirs)


def test_experts_that_transformers_would_not_find_stay_unless_that_is_allowed(tiny, tmp_path):
    model, flags = tiny("gemma4-moe"), ("--scheme", "FP8_DYNAMIC")
    assert "--allow inexact" in cli.convert(model, tmp_path / "safe", *flags)["warnings"][0]
    assert not [name for name in read_weights(tmp_path / "safe") if "experts" in name and "_scale" in name]
    ignore = [*KEPT, "re:.*router", "re:.*layernorm"]
    report = assert_like_the_peer(model, model, "FP8_DYNAMIC", tmp_path, "--allow", "inexact", ignore=ignore)
    assert "random" in report["warnings"][0]


def test_granite_s_experts_stay_and_loaders_are_told(tiny, tmp_path):
    (warning,) = cli.convert(tiny("granite-moe"), tmp_path / "ours", "--scheme", "FP8_BLOCK")["warnings"]
    assert_mentions(warning, "input_linear", "not quantized")
    assert stock_compressor.loading_problems_in_fp8(tmp_path / "ours") == {}


def test_the_experts_of_qwen3_8_are_quantized(tmp_path):
    model = m3_models.make_model(tmp_path / "hf", m3_models.CONFIGS["qwen3.8-flash-next"])
    flags = ("--scheme", "FP8_DYNAMIC", "--drop", "mtp.*")
    assert cli.convert(model, tmp_path / "ours", *flags)["warnings"] == []
    assert "model.language_model.layers.7.mlp.experts.4.up_proj.weight_scale" in read_weights(
        tmp_path / "ours"
    )
    assert_transformers_loads(tmp_path / "ours", tmp_path)


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "W4A16", pytest.param("FP8_DYNAMIC", marks=full)])
def test_a_recipe_keeps_all_of_a_layer_s_experts_or_none(tiny, tmp_path, scheme):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "{version: 1, name: mine, model_types: [qwen3_moe], include: [qwen3-moe],"
        " let: {unquantized: ['*.layers.0.*.experts.2.down_proj.weight']}}"
    )
    model, ignore = tiny("qwen3-moe", **MIXTURE), [*KEPT, "re:.*layers.0.mlp.experts"]
    report = assert_like_the_peer(model, model, scheme, tmp_path, "--recipe", recipe, ignore=ignore)
    if scheme == "W4A16":
        assert "stops with an error" in report["warnings"][0]
        with pytest.raises(ChildProcessError, match="conversion"):
            stock_compressor.loaded_weights(tmp_path / "ours")
        return
    assert_transformers_loads(tmp_path / "ours", tmp_path)
    if scheme == "FP8_BLOCK":
        assert stock_compressor.loading_problems_in_fp8(tmp_path / "ours") == {}


def test_a_recipe_keeps_more_weights(tiny, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        "{version: 1, name: mine, model_types: [qwen3], include: [qwen3],"
        " let: {unquantized: ['*.layers.0.*.down_proj.weight', '*.v_proj.weight']}}"
    )
    model = tiny("qwen3", **DENSE)
    ignore = [*KEPT, "model.layers.0.mlp.down_proj", "re:.*[qkv]_proj"]
    assert_like_the_peer(model, model, "W4A16", tmp_path, "--recipe", recipe, ignore=ignore)
    assert_transformers_loads(tmp_path / "ours", tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_report_has_the_largest_errors(tiny, tmp_path, scheme):
    model = tiny("qwen3", **DENSE)
    assert cli.convert(model, tmp_path / "ours", "--scheme", scheme, "--dry-run")["largest_errors"] == []
    report = cli.convert(model, tmp_path / "ours", "--scheme", scheme)
    cli.convert(tmp_path / "ours", tmp_path / "back", "--to", "hf", "--dtype", "float32")
    before, after = read_weights(model), read_weights(tmp_path / "back")
    norm = np.linalg.norm
    errors = {
        name: norm(after[name] - each.astype("f8")) / norm(each.astype("f8")) for name, each in before.items()
    }
    names = sorted(errors, key=errors.get, reverse=True)[:10]
    assert report["largest_errors"] == [
        dict(name=name, relative_error=pytest.approx(errors[name], rel=1e-4)) for name in names
    ]
    assert names[0] in cli.run("convert", model, tmp_path / "printed", "--scheme", scheme).stdout


def test_a_dry_run_says_how_often_the_weights_are_read(tiny, tmp_path):
    command = ("convert", tiny("qwen3", **DENSE), tmp_path / "ours", "--dry-run", "--scheme")
    assert "read twice" in cli.run(*command, "NVFP4A16").stdout
    assert "read once" in cli.run(*command, "MXFP4A16").stdout


def test_every_source_gives_the_same_bytes(tiny, tmp_path):
    model, flags = tiny("qwen3", **DENSE), ("--scheme", "NVFP4A16")
    cli.convert(model, tmp_path / "wanted", *flags)
    forms = dict(unscanned=("--layout", "unscanned"), zstd=("--compress", "zstd"), tunix=("--to", "tunix"))
    for name, form in forms.items():
        cli.convert(model, tmp_path / name, *form)
        cli.convert(tmp_path / name, tmp_path / f"from-{name}", *flags, "--threads", 1, "--memory", "2MiB")
    tree = tensorferry.restore(tmp_path / "zstd")
    tensorferry.convert(tree, tmp_path / "from-memory", config=model, scheme="NVFP4A16")
    for name in (*forms, "memory"):
        assert cli.digests(tmp_path / f"from-{name}") == cli.digests(tmp_path / "wanted"), name


def test_a_quantized_source_is_quantized_again(tiny, tmp_path):
    first = stock_compressor.quantize(tiny("qwen3", **DENSE), tmp_path / "first", "FP8_DYNAMIC")
    report = assert_like_the_peer(
        first, stock_compressor.dequantize(first, tmp_path / "twin"), "W4A16", tmp_path
    )
    assert "no quantization_config" not in str(report["notes"])
    assert list(read_config(tmp_path / "ours")["quantization_config"]["config_groups"]) == ["W4A16"]


def test_an_adapter_and_a_dtype_come_first(tiny, tmp_path):
    model = tiny("qwen3", **DENSE)
    stock_peft.make_adapter(model, tmp_path / "lora", TOKENS)
    flags = ("--adapter", tmp_path / "lora", "--dtype", "float32")
    cli.convert(model, tmp_path / "merged", "--to", "hf", *flags)
    assert_like_the_peer(model, tmp_path / "merged", "NVFP4A16", tmp_path, *flags)


def test_steps_are_averaged_first(tiny, tmp_path):
    model = tiny("qwen3", **DENSE)
    other = edited(model, tmp_path / "other", with_hard_values())
    with tensorferry.CheckpointManager(tmp_path / "run") as manager:
        for step, source in enumerate((model, other), 1):
            cli.convert(source, tmp_path / f"step-{step}")
            manager.save(step, tensorferry.restore(tmp_path / f"step-{step}"))
    flags = ("--average", "last:2", "--config", model)
    cli.convert(tmp_path / "run", tmp_path / "mean", *flags)
    assert_like_the_peer(tmp_path / "run", tmp_path / "mean", "NVFP4A16", tmp_path, *flags)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_nan_and_inf_stop_it_and_never_vanish(tiny, tmp_path, scheme, value):
    model = edited(tiny("qwen3", **DENSE), tmp_path / "model", lambda weights: weights[UP].put(777, value))
    assert_mentions(cli.refusal(model, tmp_path / "ours", "--scheme", scheme), UP, "--allow nan")
    cli.convert(model, tmp_path / "ours", "--scheme", scheme, "--allow", "nan")
    assert UP in cli.refusal(tmp_path / "ours", tmp_path / "back", "--to", "hf", "--dtype", "bfloat16")


def test_what_cannot_be_done_is_refused(tiny, tmp_path):
    model, out = tiny("qwen3", **DENSE | dict(hidden_size=96)), tmp_path / "out"
    assert_mentions(cli.refusal(model, out, "--scheme", "W4A16"), "128", "96 columns", "NVFP4A16, MXFP4A16")
    assert "--to maxtext" in cli.refusal(model, out, "--scheme", "FP8_BLOCK", "--to", "maxtext")
    assert "folder" in cli.refusal(model, tmp_path / "out.safetensors", "--scheme", "FP8_BLOCK")
    assert "FP8_DYNAMIC" in cli.refusal(model, out, "--scheme", "FP8")
    unknown = edited(model, tmp_path / "unknown", model_type="nobody_s")
    assert "needs a recipe" in cli.refusal(unknown, out, "--scheme", "FP8_BLOCK")


def test_verify_shows_what_a_scheme_costs(tiny, tmp_path):
    model = tiny("qwen3", **DENSE)
    costs = {}
    for scheme in ("FP8_BLOCK", "W4A16"):
        cli.convert(model, tmp_path / scheme, "--scheme", scheme)
        done = cli.run("verify", tmp_path / scheme, "--against", model, "--json", status=None)
        costs[scheme] = json.loads(done.stdout)["max_kl"]
    assert 0 < costs["FP8_BLOCK"] < costs["W4A16"]
