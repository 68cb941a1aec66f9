"""The models of support/stream_models.py, judged by transformers and by MaxText."""

import functools
import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

import tensorferry
from support import cli, named_class, stock_converter, stock_maxtext, stock_orbax, stock_peft
from support import stock_transformers as transformers
from support.conditions import assert_mentions, devices_of_kind, full
from support.families import TOKENS
from support.forked import forked
from support.logits import assert_close
from support.stream_models import CONFIGS, LONG_PROMPT, MODEL_NAMES, deepseek4, make_model
from support.weights import (
    BF16,
    assert_same_weights,
    digests,
    edited,
    flatten,
    nest,
    read_config,
    read_weights,
    write_model,
)

LAYOUTS = ("scanned", "unscanned")
BEYOND_THE_FORWARD_PASS = ("glm5.2", "deepseek4", "hy4", "deepseek4.1")
IN_TRANSFORMERS = [family for family in CONFIGS if family != "deepseek4.1"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: make_model(tmp_path_factory.mktemp(family), CONFIGS[family]))


def cases(families, *quick):
    """Each family in each layout. `make test` runs those that are named, scanned."""
    return [
        (family, layout) if family in quick and layout == "scanned" else full(family, layout)
        for family in families
        for layout in LAYOUTS
    ]


def maxtext_logits(report, ids=LONG_PROMPT):
    return stock_maxtext.logits(report["maxtext_args"], ids, max_target_length=len(ids[0]))


def for_transformers(model, folder):
    """transformers expects a prediction layer of DeepSeek V3's kind only at the published depth."""
    last = f"model.layers.{read_config(model)['num_hidden_layers']}."
    weights = {name: array for name, array in read_weights(model).items() if not name.startswith(last)}
    return write_model(folder, read_config(model), weights)


def transformers_logits(model, folder, ids=LONG_PROMPT):
    return named_class.logits(for_transformers(model, folder), ids)


@forked
def save_as_loaded(model, folder):
    named_class.load(model).save_pretrained(folder, save_original_format=False)
    return folder


@pytest.mark.parametrize(("family", "layout"), cases(IN_TRANSFORMERS, "glm5.2", "deepseek4", "hy4"))
def test_maxtext_meets_the_logits_of_transformers(models, tmp_path, family, layout):
    report = cli.convert(models(family), tmp_path / "maxtext", "--layout", layout)
    assert report["warnings"] == []
    ours, theirs = maxtext_logits(report), transformers_logits(models(family), tmp_path / "text")
    print(f"{family}, {layout}: the largest difference is {np.abs(ours - theirs).max():.1e}")
    assert_close(ours, theirs)


@pytest.mark.full
def test_maxtext_runs_deepseek_4_1_alike_in_both_layouts(models, tmp_path):
    reports = [cli.convert(models("deepseek4.1"), tmp_path / each, "--layout", each) for each in LAYOUTS]
    assert_close(*(maxtext_logits(report, TOKENS) for report in reports))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", CONFIGS)
def test_the_round_trip_is_bit_for_bit(models, tmp_path, family, layout):
    model, other = models(family), LAYOUTS[layout == "scanned"]
    there = cli.convert(model, tmp_path / "maxtext", "--layout", layout)
    assert all(each["reason"].startswith("a copy of") for each in there["left_out"])
    cli.run("check", tmp_path / "maxtext", "--against", model, "--layout", layout)
    assert cli.report("check", tmp_path / "maxtext", "--against", model, "--layout", other, status=1)["fix"]
    cli.run("diff", model, tmp_path / "maxtext")
    relaid = cli.imported(tmp_path / "maxtext", tmp_path / "relaid", "--layout", other)
    assert relaid == cli.imported(model, tmp_path / "direct", "--layout", other)
    back = cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert there["rounded"] == back["rounded"] == []
    assert_same_weights(tmp_path / "back", model)
    assert read_config(tmp_path / "back") == read_config(model)


@forked
def stock_conversion(family, model, out, args):
    config, weights = read_config(model), read_weights(model)
    args = [*args, f"mtp_num_layers={config.get('num_nextn_predict_layers', 0)}"]
    with tempfile.TemporaryDirectory() as staging:
        stock_converter.convert_by_mapping(
            MODEL_NAMES[family], config, weights, Path(staging) / "hf", out, args
        )
    return out


@pytest.mark.parametrize(("family", "layout"), cases(CONFIGS, "deepseek4.1"))
def test_our_tensors_are_those_of_maxtexts_converter(models, tmp_path, family, layout):
    model = models(family)
    args = cli.convert(model, tmp_path / "ours", "--layout", layout)["maxtext_args"]
    stock = stock_conversion(family, model, tmp_path / "stock", args, devices=16)
    ours, theirs = (
        flatten(stock_orbax.restore(each / "0/items")["params"]) for each in (tmp_path / "ours", stock)
    )
    assert ours.keys() == theirs.keys()
    # It rounds most of what is published in float32.
    assert digests({name: ours[name].astype(theirs[name].dtype) for name in ours}) == digests(theirs)

    cli.convert(stock, tmp_path / "back", "--config", model)
    back, source = read_weights(tmp_path / "back"), read_weights(model)
    assert digests({name: back[name].astype(BF16) for name in back}) == digests(
        {name: source[name].astype(BF16) for name in source}
    )


@pytest.mark.parametrize("family", ["deepseek4", "hy4"])
def test_what_transformers_saves_is_the_same_model(models, tmp_path, family):
    saved = transformers.make_model(tmp_path / "saved", CONFIGS[family])
    saved = edited(
        saved, tmp_path / "hf", lambda weights: weights.update(tables_of(models(family), "model."))
    )
    (saved / "config.json").write_text(json.dumps(transformers.respelled_config(saved)))
    expected = cli.convert(models(family), tmp_path / "maxtext", "--dry-run")["maxtext_args"]
    assert cli.convert(saved, tmp_path / "maxtext")["maxtext_args"] == expected
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", saved)

    # transformers renames both spellings as it loads them, and can save the names that it has in memory.
    for i, model in enumerate((saved, models(family))):
        cli.run(
            "diff",
            save_as_loaded(model, tmp_path / f"loaded{i}"),
            imported(model, tmp_path / f"{i}"),
            "--atol",
            "0",
        )


def tables_of(model, prefix=""):
    return {prefix + name: array for name, array in read_weights(model).items() if name.endswith("tid2eid")}


def imported(model, folder):
    cli.convert(model, folder)
    return folder


@pytest.mark.parametrize("family", ["deepseek4", full("hy4"), full("glm5.2")])
def test_an_adapter_converts_and_merges(models, tmp_path, family):
    base = models(family)
    text, peft = for_transformers(base, tmp_path / "text"), tmp_path / "peft"
    wanted = stock_peft.make_adapter(text, peft, TOKENS, target_modules=stock_peft.dense_layers)
    flags = ("--to", "hf", "--dtype", "float32")
    cli.convert(base, tmp_path / "merged", "--adapter", peft, *flags)
    assert read_weights(tmp_path / "merged").keys() == read_weights(base).keys()
    assert_close(transformers_logits(tmp_path / "merged", tmp_path / "merged-text", TOKENS), wanted)
    for layout, other in zip(LAYOUTS, reversed(LAYOUTS), strict=True):
        here = tmp_path / layout
        cli.convert(peft, here / "adapter", "--layout", layout, "--config", base)
        cli.convert(base, here / "base", "--layout", other)
        cli.convert(here / "adapter", here / "back")
        assert_same_weights(here / "back", peft)
        pairs = [(base, here / "adapter"), (here / "base", peft), (here / "base", here / "adapter")]
        for i, (model, adapter) in enumerate(pairs):
            cli.convert(model, here / f"merged{i}", "--adapter", adapter, *flags)
            cli.run("diff", tmp_path / "merged", here / f"merged{i}", "--atol", "1e-6")


def test_an_adapter_with_whole_weights_merges_under_deepseeks_names(models, tmp_path):
    modules = dict(target_modules=["q_a_proj", "lm_head"], modules_to_save=["embed_tokens", "q_a_norm"])
    wanted = stock_peft.make_adapter(models("deepseek4"), tmp_path / "peft", TOKENS, **modules)
    flags = ("--adapter", tmp_path / "peft", "--to", "hf", "--dtype", "float32")
    cli.convert(models("deepseek4"), tmp_path / "merged", *flags)
    assert read_weights(tmp_path / "merged").keys() == read_weights(models("deepseek4")).keys()
    assert_close(named_class.logits(tmp_path / "merged", TOKENS), wanted)


def trained(model, folder, change):
    """The arguments of a conversion whose weights `change` has edited, and which stock Orbax has saved."""
    report = cli.convert(model, folder / "maxtext")
    leaves = flatten(stock_orbax.restore(report["destination"]))
    leaves |= {name: change(name, array) for name, array in leaves.items() if name != "step"}
    item = stock_orbax.save(folder / "trained/0/items", nest(leaves))
    return item, dict(maxtext_args=[*report["maxtext_args"], f"load_parameters_path={item}"])


@pytest.mark.parametrize("is_run", [False, full(True)])
def test_the_norms_that_only_maxtext_has_are_folded_into_an_export(models, tmp_path, is_run):
    def train(name, array):
        return (
            np.random.default_rng(0).normal(1, 0.3, array.shape).astype(BF16) if "mhc_norm" in name else array
        )

    item, report = trained(models("deepseek4"), tmp_path, train)
    cli.convert(item, tmp_path / "back", "--config", models("deepseek4"))
    gain = flatten(stock_orbax.restore(item))["params/params/decoder/layers_0/mhc_mlp/mhc_norm/scale"]
    before, after = (
        read_weights(each)["layers.0.hc_ffn_fn"] for each in (models("deepseek4"), tmp_path / "back")
    )
    np.testing.assert_array_equal(after, before * gain.astype("f4"))
    if is_run:
        assert_close(maxtext_logits(report, TOKENS), named_class.logits(tmp_path / "back", TOKENS))


@pytest.mark.parametrize("family", ["deepseek4", "glm5.2"])
def test_a_tree_on_devices_exports_as_its_checkpoint_does(models, tmp_path, family):
    cli.convert(models(family), tmp_path / "maxtext")

    @forked
    def exported():
        tree = jax.device_put(tensorferry.restore(tmp_path / "maxtext")["params"])
        with devices_of_kind("accelerator"):
            return digests(dict(tensorferry.hf_weights(tree, config=models(family))))

    assert exported() == digests(read_weights(models(family)))


def test_glm_5_2_is_restored_in_either_layout(models, tmp_path):
    for layout in LAYOUTS:
        cli.convert(models("glm5.2"), tmp_path / layout, "--layout", layout)
    for layout, other in zip(LAYOUTS, reversed(LAYOUTS), strict=True):
        expected = tensorferry.restore(tmp_path / layout)["params"]
        for source in (models("glm5.2"), tmp_path / other):
            restored = tensorferry.restore(source, dict(params=jax.tree.map(np.zeros_like, expected)))
            assert digests(flatten(restored["params"])) == digests(flatten(expected))


def test_a_table_of_experts_comes_back_exactly_or_not_at_all(models, tmp_path):
    model, name = models("deepseek4"), "layers.0.ffn.gate.tid2eid"
    narrow = edited(
        model, tmp_path / "int32", lambda weights: weights.update({name: weights[name].astype("i4")})
    )
    cli.convert(imported(narrow, tmp_path / "from-int32"), tmp_path / "back")
    assert_same_weights(tmp_path / "back", narrow)
    huge = edited(model, tmp_path / "huge", lambda weights: weights[name].put(3, 2**24 + 1))
    assert_mentions(cli.refusal(huge, tmp_path / "output"), name, "16777217", "float32")
    item, _ = trained(model, tmp_path, lambda name, array: array + 0.5 if "tid2eid" in name else array)
    assert_mentions(cli.refusal(item, tmp_path / "output", "--config", model), "tid2eid", ".5", "int64")
    for source in (model, tmp_path / "maxtext"):
        assert "tid2eid" in cli.refusal(source, tmp_path / "output", "--to", "maxtext", "--vocab-size", "120")


@pytest.mark.parametrize("family", ["deepseek4", "hy4", "deepseek4.1"])
def test_what_is_published_in_float32_stays_so_under_another_dtype(models, tmp_path, family):
    model = models(family)
    cli.convert(model, tmp_path / "direct", "--to", "hf", "--dtype", "bfloat16")
    cli.convert(model, tmp_path / "maxtext", "--dtype", "bfloat16")
    cli.convert(tmp_path / "maxtext", tmp_path / "relaid", "--layout", "unscanned", "--dtype", "bfloat16")
    cli.convert(tmp_path / "relaid", tmp_path / "back", "--dtype", "bfloat16")
    for each in ("direct", "back"):
        assert_same_weights(tmp_path / each, model)


@pytest.mark.full
def test_a_deepseek_v4_that_maxtext_cannot_scan_is_unscanned(tmp_path):
    sizes = dict(
        num_hidden_layers=4, num_hash_layers=2, compress_ratios=[128, 0, 4, 128], compress_rate_hca=8
    )
    model = make_model(tmp_path, deepseek4(**sizes, rope_scaling=None, num_nextn_predict_layers=0))
    assert "--layout unscanned" in cli.refusal(model, tmp_path / "maxtext", "--layout", "scanned")
    assert_close(
        maxtext_logits(cli.convert(model, tmp_path / "maxtext")), named_class.logits(model, LONG_PROMPT)
    )


@pytest.mark.parametrize(
    ("family", "names", "reason"),
    [
        ("deepseek4", ["mtp.0.main_proj.weight", "mtp.2.markov_head.head.weight"], "DSpark"),
        ("deepseek4.1", ["vision.norm.weight", "image_start", "layers.0.ffn.gate.bias_vl"], "tower"),
        ("hy4", ["model.mtp_layers.0.eh_proj.weight"], "multi-token"),
        ("glm5.2", ["model.layers.2.self_attn.indexer.wk.weight"], "not used"),
    ],
)
def test_what_maxtext_has_no_place_for_is_listed(models, tmp_path, family, names, reason):
    weights = {
        name: array for name, array in read_weights(models(family)).items() if not name.startswith("mtp.")
    }
    weights |= dict.fromkeys(names, np.ones(4, BF16))
    left_out = cli.convert(
        write_model(tmp_path / "hf", read_config(models(family)), weights), tmp_path / "out"
    )["left_out"]
    assert {each["name"] for each in left_out if reason in each["reason"]} == set(names)


@pytest.mark.parametrize(
    ("family", "fields", "word"),
    [
        ("deepseek4", dict(compress_ratios=[0, 64, 4, 128, 4]), "compress_ratios"),
        ("deepseek4", dict(layer_types=5 * ["sliding_attention"]), "ambiguous"),
        ("deepseek4", dict(mlp_layer_types=["hash_moe", "moe", "hash_moe", "moe", "moe"]), "mlp_layer_types"),
        ("deepseek4", dict(hc_eps=1e-3), "hc_eps"),
        ("deepseek4", dict(scoring_func="softmax"), "softmax"),
        ("deepseek4", dict(rope_scaling=dict(type="linear", factor=2.0)), "rotary"),
        ("glm5.2", dict(index_topk_pattern="SFSFS"), "first layer"),
        ("hy4", dict(indexer_types=[*3 * ["full"], *3 * ["shared"]]), "even intervals"),
        ("hy4", dict(hc_magnitude=1.0), "hc_magnitude"),
    ],
)
def test_a_config_that_maxtext_would_compute_otherwise_stops(models, tmp_path, family, fields, word):
    assert word in cli.refusal(edited(models(family), tmp_path / "hf", **fields), tmp_path / "output")


@pytest.mark.parametrize(
    ("family", "name"),
    list(zip(BEYOND_THE_FORWARD_PASS, ("GLM-5.2", "DeepSeek V4", "Hy4", "4.1"), strict=True)),
)
def test_the_forward_pass_refuses_by_name(models, family, name):
    assert name in cli.error("generate", models(family), "--ids", "5,6")
