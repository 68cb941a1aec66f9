"""The models of MaxText's m3 code, and Kimi K3. Granite is also among the families of test_families.py."""

import functools
import itertools

import numpy as np
import pytest

import tensorferry
from support import cli, launched, m3_models, stock_maxtext, stock_orbax, stock_peft, stock_transformers
from support.conditions import assert_mentions, full
from support.families import TOKENS, nested
from support.forked import forked
from support.m3_models import CONFIGS, flash_next, glm5_3, kimi_k3, maxtext_logits
from support.weights import (
    assert_same_weights,
    digests,
    edited,
    flatten,
    read_config,
    read_weights,
    write_model,
)
from tensorferry.maxtext._launch import patch_maxtext

QWEN, GLM, KIMI = CONFIGS
FROZEN = dict(learning_rate=0, checkpoint_period=1)
LAYOUTS = ("scanned", "unscanned")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(
        lambda name: m3_models.make_model(tmp_path_factory.mktemp(name) / "hf", CONFIGS[name])
    )


def assert_close(ours, theirs):
    print("largest difference in a logit:", np.abs(ours - theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


def text_weights(model):
    return {name: array for name, array in read_weights(model).items() if ".visual." not in name}


def stored_values(item):
    """The weights of an item in float32, whatever their collections."""
    tree = stock_orbax.restore(item)
    parts = tree["params"].values() if "params" in tree else [tree]
    return digests({name: array.astype("f4") for part in parts for name, array in flatten(part).items()})


@pytest.mark.parametrize(
    ("name", "layout"), [(QWEN, "scanned"), full(QWEN, "unscanned"), *(full(GLM, each) for each in LAYOUTS)]
)
def test_maxtext_meets_the_logits_of_transformers(published, tmp_path, name, layout):
    report = cli.convert(published(name), tmp_path / "maxtext", "--layout", layout)
    assert "mtp_num_layers=1" in report["maxtext_args"]
    assert report["warnings"] == []
    assert_close(maxtext_logits(report["maxtext_args"], TOKENS), m3_models.reference_logits(published(name)))


@forked
def launcher_logits(args):
    launched.prepare(ours=True)
    patch_maxtext()
    return maxtext_logits.__wrapped__(args, TOKENS)


@pytest.mark.full
@pytest.mark.parametrize("name", ["granite-moe", QWEN, GLM])
def test_the_launcher_loads_a_hugging_face_folder_for_decoding(tiny, published, name):
    model = published(name) if name in CONFIGS else tiny(name)
    wanted = (
        m3_models.reference_logits(model) if name in CONFIGS else stock_transformers.logits(model, TOKENS)
    )
    assert_close(launcher_logits([f"load_parameters_path={model}"]), wanted)


@pytest.mark.full
def test_kimi_k3_computes_the_same_in_both_layouts(published, tmp_path):
    reports = [cli.convert(published(KIMI), tmp_path / layout, "--layout", layout) for layout in LAYOUTS]
    scanned, unscanned = (maxtext_logits(report["maxtext_args"], TOKENS) for report in reports)
    assert scanned.std() > 0.1
    assert_close(scanned, unscanned)


@pytest.mark.full
@pytest.mark.parametrize(("name", "layout"), [*itertools.product((QWEN, KIMI), LAYOUTS), (GLM, "scanned")])
def test_both_converters_agree_in_both_directions(published, tmp_path, name, layout):
    args = cli.convert(published(name), tmp_path / "ours", "--layout", layout)["maxtext_args"]
    stock = m3_models.stock_conversion(name, published(name), tmp_path / "stock", args, devices=16)
    ours, theirs = stored_values(tmp_path / "ours/0/items"), stored_values(stock)
    assert ours.keys() == theirs.keys()
    # MaxText's converter rounds to bfloat16 what was published in float32.
    assert [key for key in ours if ours[key] != theirs[key] and not key.endswith(("A_log", "bias"))] == []
    cli.convert(stock, tmp_path / "back", "--config", published(name))
    back = read_weights(tmp_path / "back")
    for key, array in text_weights(published(name)).items():
        np.testing.assert_allclose(back[key].astype("f8"), array.astype("f8"), rtol=2**-8, err_msg=key)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_round_trip_is_bit_for_bit(published, tmp_path, name, layout):
    cli.convert(published(name), tmp_path / "maxtext", "--layout", layout)
    cli.run("check", tmp_path / "maxtext", "--against", published(name), "--layout", layout)
    cli.run("diff", published(name), tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", published(name))
    assert read_config(tmp_path / "back") == read_config(published(name))


@pytest.mark.parametrize("name", [QWEN, KIMI])
def test_a_scanned_tree_needs_no_config_to_be_unscanned(published, tmp_path, name):
    for layout in LAYOUTS:
        cli.convert(published(name), tmp_path / layout, "--layout", layout)
    cli.convert(tmp_path / "scanned", tmp_path / "bare.safetensors", "--to", "safetensors")
    cli.convert(
        tmp_path / "bare.safetensors", tmp_path / "relaid", "--to", "maxtext", "--layout", "unscanned"
    )
    assert stored_values(tmp_path / "relaid/0/items") == stored_values(tmp_path / "unscanned/0/items")


def test_a_flash_next_without_its_original_is_a_text_model_that_transformers_loads(published, tmp_path):
    gone = edited(published(QWEN), tmp_path / "hf")
    cli.convert(gone, tmp_path / "maxtext")
    gone.rename(tmp_path / "elsewhere")
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert read_config(tmp_path / "back")["architectures"] == ["Qwen4ExpForCausalLM"]
    assert_close(
        stock_transformers.logits(tmp_path / "back", TOKENS), m3_models.reference_logits(published(QWEN))
    )


@pytest.mark.full
def test_a_flash_next_that_maxtext_cannot_scan_and_that_predicts_nothing(tmp_path):
    config = flash_next(num_hidden_layers=5, layer_types=None, ple_layer_ids=[3], mtp_num_hidden_layers=0)
    model = m3_models.make_model(tmp_path / "hf", config)
    args = cli.convert(model, tmp_path / "maxtext")["maxtext_args"]
    assert {"scan_layers=false", "mtp_num_layers=0"} <= set(args)
    assert_close(maxtext_logits(args, TOKENS), stock_transformers.logits(model, TOKENS))


@pytest.mark.parametrize(
    ("name", "ending", "words"),
    [(QWEN, "layer_multipliers", "follow from the config"), (KIMI, "A_log", "zeros")],
)
def test_values_that_maxtext_would_not_use_stop_an_import(published, tmp_path, name, ending, words):
    def change(weights):
        next(array for key, array in weights.items() if key.endswith(ending))[-1] += 2

    message = cli.refusal(edited(published(name), tmp_path / "hf", change), tmp_path / "maxtext")
    assert_mentions(message, ending, words)


def test_kimi_k3_comes_back_with_the_length_that_its_decays_had(published, tmp_path):
    weights = read_weights(published(KIMI))
    weights = {name: array[:4] if name.endswith("A_log") else array for name, array in weights.items()}
    model = write_model(tmp_path / "hf", CONFIGS[KIMI], weights)
    cli.convert(model, tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model)


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        (QWEN, nested("qwen4_exp", flash_next(ple_layer_ids=[2, 3])), "ple_layer_ids"),
        (GLM, glm5_3(linear_lower_bound=-3.0), "lower bound"),
        (GLM, glm5_3(hc_eps=1e-4), "hc_eps"),
        (GLM, glm5_3(index_topk_freq=4), "share an indexer"),
        (KIMI, kimi_k3(activation_situ_beta=1.0), "SiTU"),
        (KIMI, kimi_k3(attn_res_block_size=None), "only Kimi K3's form"),
    ],
)
def test_a_config_that_maxtext_would_compute_otherwise_is_refused(published, tmp_path, name, config, words):
    model = write_model(tmp_path / "hf", config, read_weights(published(name)))
    assert words in cli.refusal(model, tmp_path / "maxtext")


@pytest.mark.parametrize(
    ("name", "title"), [(QWEN, "Qwen3.8-Flash-Next"), (GLM, "GLM-5.3"), (KIMI, "Kimi K3")]
)
def test_the_forward_pass_refuses_them_by_name(published, name, title):
    with pytest.raises(tensorferry.Error, match=title):
        tensorferry.verify(published(name), against=published(name))


@pytest.mark.parametrize("name", [QWEN, full(GLM)])
def test_an_adapter_converts_and_merges(published, tmp_path, name):
    base = m3_models.without_predictions(published(name), tmp_path / "hf")
    targets = r".*language_model.*\.(q_proj|o_proj|out_proj|q_b_proj|key_proj|shared_experts?\.up_proj)"
    wanted = stock_peft.make_adapter(base, tmp_path / "peft", TOKENS, target_modules=targets)
    cli.convert(tmp_path / "peft", tmp_path / "adapter", "--config", base)
    cli.convert(tmp_path / "adapter", tmp_path / "back")
    assert_same_weights(tmp_path / "back", tmp_path / "peft")
    cli.convert(base, tmp_path / "base")
    flags = ("--adapter", tmp_path / "adapter", "--dtype", "float32", "--to", "hf")
    cli.convert(tmp_path / "base", tmp_path / "merged", *flags)
    assert_close(stock_transformers.logits(tmp_path / "merged", TOKENS), wanted)


def test_an_adapter_of_kimi_k3_converts_and_merges(published, tmp_path):
    weights, rng = read_weights(published(KIMI)), np.random.default_rng(0)
    modules = [name.removesuffix(".weight") for name in weights if name.endswith("o_proj.weight")]
    factors = {}
    for module in modules:
        rows, columns = weights[f"{module}.weight"].shape
        a, b = rng.normal(size=(2, columns)).astype("f4"), rng.normal(size=(rows, 2)).astype("f4")
        factors |= {
            f"base_model.model.{module}.lora_A.weight": a,
            f"base_model.model.{module}.lora_B.weight": b,
        }
        weights[f"{module}.weight"] = weights[f"{module}.weight"].astype("f4") + 3 * b @ a
    peft = m3_models.write_adapter(tmp_path / "peft", factors, r=2, lora_alpha=6, target_modules=["o_proj"])
    cli.convert(peft, tmp_path / "adapter", "--config", published(KIMI))
    cli.convert(published(KIMI), tmp_path / "base")
    flags = ("--adapter", tmp_path / "adapter", "--dtype", "float32", "--to", "hf")
    cli.convert(tmp_path / "base", tmp_path / "merged", *flags)
    for name, array in read_weights(tmp_path / "merged").items():
        np.testing.assert_allclose(array, weights[name].astype("f4"), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("tied", [True, full(False)])
def test_granites_other_multipliers_are_folded_into_its_weights(tiny, tmp_path, tied):
    changes = dict(embedding_multiplier=5.0, attention_multiplier=0.3, residual_multiplier=0.7)
    changes |= dict(logits_scaling=2.5, tie_word_embeddings=tied, attention_bias=not tied)
    model = tiny("granite-moe", **changes)
    args = cli.convert(model, tmp_path / "maxtext")["maxtext_args"]
    assert_close(stock_maxtext.logits(args, TOKENS), stock_transformers.logits(model, TOKENS))
    cli.run(
        "verify", model, "--logits", stock_transformers.record(model, tmp_path / "logits.safetensors", TOKENS)
    )
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model)


def test_granite_converts_under_the_names_that_transformers_5_holds(tiny, tmp_path):
    fused = stock_transformers.save_fused(tiny("granite-moe"), tmp_path / "fused")
    assert any(name.endswith("experts.gate_up_proj") for name in read_weights(fused))
    assert cli.imported(fused, tmp_path / "a") == cli.imported(tiny("granite-moe"), tmp_path / "b")


def test_granite_as_stock_maxtext_saves_it_exports_and_resumes_under_the_launcher(tiny, tmp_path):
    model = tiny("granite-moe")
    flags = launched.flags_of(cli.convert(model, tmp_path / "maxtext")) | FROZEN
    stock = launched.run(launched.TRAIN, tmp_path, ours=False, steps=1, **flags)
    cli.run("check", stock.checkpoints, "--against", model, "--layout", "unscanned")
    cli.convert(stock.checkpoints, tmp_path / "back", "--config", model, "--dtype", "bfloat16")
    assert_same_weights(tmp_path / "back", model)
    resumed = launched.run(launched.TRAIN, tmp_path, steps=2, **flags)
    assert resumed.losses == {1: pytest.approx(stock.losses[0])}


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3", "qwen3-vl"])
def test_a_qwen3_goes_through_runs_with_use_m3_model(tiny, tmp_path, family):
    report = cli.convert(tiny(family), tmp_path / "maxtext", "--layout", "unscanned")
    flags = launched.flags_of(report) | FROZEN | dict(use_m3_model=True)
    first = launched.run(launched.TRAIN, tmp_path, steps=1, **flags)
    stock = launched.run(launched.TRAIN, tmp_path, ours=False, steps=2, **flags)
    assert stock.losses == {1: pytest.approx(first.losses[0])}
    assert "use_m3_model" in cli.run("check", stock.checkpoints, "--against", tiny(family), status=1).stdout
    cli.convert(stock.checkpoints, tmp_path / "back", "--config", tiny(family), "--dtype", "bfloat16")
    assert_same_weights(tmp_path / "back", tiny(family))


@pytest.mark.full
@pytest.mark.parametrize("name", ["granite-moe", QWEN, KIMI])  # MaxText's pre-training cannot run GLM-5.3.
def test_the_launcher_trains_from_hugging_face_and_its_step_exports(tiny, published, tmp_path, name):
    model = published(name) if name in CONFIGS else tiny(name)
    flags = dict(load_parameters_path=model, steps=1, **FROZEN)
    run = launched.run(launched.TRAIN, tmp_path, before=m3_models.use_portable_kernel, **flags)
    assert np.isfinite(run.losses[0])
    cli.convert(run.checkpoints, tmp_path / "back", "--dtype", "float32")
    back = read_weights(tmp_path / "back")
    for key, array in text_weights(model).items():
        np.testing.assert_array_equal(back[key].astype("f8"), array.astype("f8"), err_msg=key)


def test_a_class_that_needs_its_tower_is_not_exported_without_it(published, tmp_path):
    """transformers has no class for GLM-5.3's text model alone."""
    model = edited(published(GLM), tmp_path / "hf")
    cli.convert(model, tmp_path / "maxtext")
    moved = model.rename(tmp_path / "moved")
    message = cli.refusal(tmp_path / "maxtext", tmp_path / "no")
    assert all(word in message for word in ("vision tower", "--config", "--text-only"))
    assert_mentions(cli.convert(tmp_path / "maxtext", tmp_path / "text", "--text-only")["warnings"], "tower")
    assert cli.convert(tmp_path / "maxtext", tmp_path / "whole", "--config", moved)["warnings"] == []
    assert_same_weights(tmp_path / "whole", moved)
