"""LoRA adapters between PEFT and MaxText, judged by both."""

import functools
import json
import shutil

import numpy as np
import pytest
from flax import linen, nnx
from maxtext.configs import pyconfig
from maxtext.utils import lora_utils, maxtext_utils, model_creation_utils

import tensorferry
from support import cli, stock_maxtext, stock_orbax, stock_peft, stock_transformers
from support.conditions import assert_mentions
from support.families import FAMILIES, TOKENS, layouts_of
from support.forked import forked
from support.quantized import fp8_twins, mxfp4_twins
from support.weights import (
    BF16,
    assert_same_weights,
    edited,
    flatten,
    nest,
    read_config,
    read_weights,
    write_weights,
)
from tensorferry import _tree
from tensorferry._fingerprint import Fingerprint

PATTERNS = dict(
    use_rslora=True,
    rank_pattern={"q_proj": 6, "layers.1.mlp.down_proj": 2},
    alpha_pattern={
        "v_proj": 3,
        r"layers\.[02]\.mlp\.up_proj": 20,
        "^o_proj": 5,
        r".*.*.*.*.*1.*\u006b_proj": 7,
        "^model.layers.1.mlp.gate_proj": 0,
    },
)
full = functools.partial(pytest.param, marks=pytest.mark.full)


def adapter_for(base, folder, **config):
    return folder, stock_peft.make_adapter(base, folder, TOKENS, **config)


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    """A Qwen3, a PEFT adapter of rank 4 and alpha 8 for it, and their logits."""
    return tiny("qwen3"), *adapter_for(tiny("qwen3"), tmp_path_factory.mktemp("plain") / "peft")


@pytest.fixture(scope="module")
def unrecorded(plain, tmp_path_factory):
    """That adapter as MaxText's fine-tuning saves it: with no settings."""
    folder = tmp_path_factory.mktemp("unrecorded")
    item = cli.convert(plain[1], folder / "import", "--config", plain[0])["destination"]
    return stock_orbax.save(folder / "model_params", stock_orbax.restore(item))


def peft_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def changed(adapter, folder, change=None, **config):
    shutil.copytree(adapter, folder)
    (folder / "adapter_config.json").write_text(json.dumps(peft_config(adapter) | config))
    weights = read_weights(adapter)
    if change:
        change(weights)
    write_weights(folder / "adapter_model.safetensors", weights)
    return folder


def assert_logits(model, wanted):
    np.testing.assert_allclose(stock_transformers.logits(model, TOKENS), wanted, rtol=0, atol=2e-4)


def merge(base, folder, adapter, *flags):
    return cli.convert(base, folder, "--adapter", adapter, "--to", "hf", "--dtype", "float32", *flags)


@forked
def maxtext_logits(args):
    stock_maxtext.tune_compiler(args)
    config = pyconfig.initialize(stock_maxtext.command_line(args, **stock_maxtext.FLOAT32))
    mesh = maxtext_utils.get_mesh_from_config(config)
    ids = np.asarray(TOKENS, np.int32)
    positions = np.arange(ids.shape[1], dtype=np.int32)[None]
    with linen.logical_axis_rules(config.logical_axis_rules):
        model = lora_utils.apply_lora_to_model(
            model_creation_utils.from_pretrained(config, mesh), mesh, config
        )
        lora_utils.restore_lora_from_path(model, config)
        return np.asarray(
            nnx.jit(lambda model: model(ids, positions, np.ones_like(ids), enable_dropout=False))(model)
        )


@pytest.mark.parametrize(
    ("family", "layout", "config"),
    [
        full("qwen3", "scanned", {}),
        ("llama3.1", "scanned", PATTERNS | dict(layers_to_transform=[0, 1, 2, 4])),
        full("qwen3", "unscanned", PATTERNS),
        full("llama3.1", "unscanned", dict(target_modules=r".*\.[13]\..*[qko]_proj")),
        full("gemma2", "scanned", {}),
        full("deepseek3", "unscanned", dict(target_modules=stock_peft.dense_layers)),
    ],
)
def test_stock_maxtext_loads_the_import_and_meets_the_logits_of_peft(tiny, tmp_path, family, layout, config):
    adapter, wanted = adapter_for(tiny(family), tmp_path / "peft", **config)
    base = cli.convert(tiny(family), tmp_path / "base", "--layout", layout)
    report = cli.convert(adapter, tmp_path / "adapter", "--layout", layout, "--config", tiny(family))
    tolerance = 0.02 if family.startswith("gemma") else 1e-3
    logits = maxtext_logits(base["maxtext_args"] + report["maxtext_args"])
    np.testing.assert_allclose(logits, wanted, rtol=0, atol=tolerance)


QUICK = ("llama3.1", "gemma3-vision", "qwen3.5-moe")


@pytest.mark.parametrize("family", [each if each in QUICK else full(each) for each in FAMILIES])
def test_every_way_of_a_family_gives_the_logits_of_peft(tiny, tmp_path, family):
    base = tiny(family)
    peft, wanted = adapter_for(base, tmp_path / "peft", target_modules=stock_peft.dense_layers)
    merge(base, tmp_path / "merged", peft)
    assert_logits(tmp_path / "merged", wanted)
    for layout, other in zip(layouts_of(family), reversed(layouts_of(family)), strict=True):
        here = tmp_path / layout
        cli.convert(peft, here / "adapter", "--layout", layout, "--config", base)
        cli.convert(base, here / "base", "--layout", other)
        cli.convert(here / "adapter", here / "back")
        cli.run("diff", peft, here / "adapter")
        cli.run("diff", here / "back", here / "adapter")
        if not family.startswith(
            ("llama2", "llama3", "mi", "gemma2", "qwen3.5")
        ):  # Nothing is folded or joined.
            assert_same_weights(here / "back", peft)
        for i, (model, adapter) in enumerate(
            [(base, here / "adapter"), (here / "base", peft), (here / "base", here / "adapter")]
        ):
            cli.convert(
                model, here / f"merged{i}", "--adapter", adapter, "--to", "maxtext", "--dtype", "float32"
            )
            cli.run("diff", tmp_path / "merged", here / f"merged{i}", "--atol", "1e-6")
    # Without our record of the names that it came with, as from a training run.
    for sidecar in (here / "adapter").rglob("tensorferry.json"):
        sidecar.unlink()
    cli.convert(here / "adapter", here / "export", "--config", here / "base" if "llama" in family else base)
    np.testing.assert_allclose(stock_peft.logits(base, here / "export", TOKENS), wanted, rtol=0, atol=2e-4)


def test_folded_bfloat16_factors_come_back_bit_for_bit(tiny, tmp_path):
    peft, _ = adapter_for(tiny("llama3.1"), tmp_path / "float32", layers_to_transform=[1, 3])
    peft = changed(peft, tmp_path / "peft", lambda all: all.update({n: all[n].astype(BF16) for n in all}))
    assert cli.convert(peft, tmp_path / "maxtext")["rounded"] == []
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", peft)
    assert len(peft_config(tmp_path / "back")["target_modules"]) == 14


@pytest.mark.parametrize(("config", "alpha"), [({}, 16), (dict(use_rslora=True), 64), (PATTERNS, 64)])
def test_the_scale_matches_peft_and_survives_a_round_trip(tiny, tmp_path, config, alpha):
    base = tiny("qwen3")
    peft, _ = adapter_for(base, tmp_path / "peft", r=16, lora_alpha=16, **config)
    wanted = stock_peft.merged_weights(base, peft)
    assert f"lora.lora_alpha={alpha}" in cli.convert(peft, tmp_path / "maxtext")["maxtext_args"]
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    merge(base, tmp_path / "merged", peft)
    cli.convert(base, tmp_path / "rounded", "--adapter", peft, "--to", "hf")
    back, rounded = stock_peft.merged_weights(base, tmp_path / "back"), read_weights(tmp_path / "rounded")
    for name, weight in read_weights(tmp_path / "merged").items():
        np.testing.assert_allclose(weight, wanted[name], rtol=0, atol=2e-7)
        np.testing.assert_allclose(back[name], wanted[name], rtol=0, atol=2e-7)
        np.testing.assert_array_equal(rounded[name], weight.astype(BF16))


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "config", "tied"),
    [
        ("qwen3", dict(target_modules=["embed_tokens", "q_proj"]), False),
        ("gemma2", dict(target_modules=["lm_head"]), False),
        ("qwen3", dict(modules_to_save=["embed_tokens", "input_layernorm"]), False),
        ("qwen3", dict(tokens=120), True),
        ("qwen2.5", dict(bias="all"), False),
        ("qwen3-moe", dict(target_modules="all-linear"), False),
        full("qwen3", dict(modules_to_save=["embed_tokens"], ensure_weight_tying=True), True),
        full("qwen3", dict(target_modules=["embed_tokens"], ensure_weight_tying=True), False),
        full("qwen3", dict(modules_to_save=["embed_tokens", "lm_head"], tokens=120), False),
        full("llama2", dict(target_modules=["embed_tokens", "lm_head"], fan_in_fan_out=True), False),
        full("mixtral", dict(target_modules="all-linear"), False),
        full("gpt-oss", dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"]), False),
        full("llama4", dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"]), False),
    ],
)
def test_what_maxtext_cannot_hold_is_refused_by_name_and_merges(tiny, tmp_path, family, config, tied):
    peft, wanted = adapter_for(tiny(family), tmp_path / "peft", **config)
    assert "--adapter" in cli.refusal(peft, tmp_path / "adapter")
    cli.convert(tiny(family), tmp_path / "maxtext")
    for i, base in enumerate((tiny(family), tmp_path / "maxtext")):
        merge(base, tmp_path / f"merged{i}", peft)
        assert_logits(tmp_path / f"merged{i}", wanted)
        assert read_config(tmp_path / f"merged{i}")["tie_word_embeddings"] == tied


def test_factors_of_single_experts_merge_into_fused_ones(tiny, tmp_path):
    base, rng = tiny("qwen3-moe"), np.random.default_rng(0)
    module = "model.layers.1.mlp.experts.2.up_proj"
    a, b = rng.normal(size=(2, 48)).astype("f4"), rng.normal(size=(28, 2)).astype("f4")
    file = write_weights(
        tmp_path / "a.safetensors", {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    )
    weight = f"{module}.weight"
    wanted = edited(base, tmp_path / "wanted", lambda all: all.update({weight: all[weight] + 3 * b @ a}))
    cli.convert(wanted, tmp_path / "maxtext", "--dtype", "float32")
    for i, model in enumerate((base, stock_transformers.save_fused(base, tmp_path / "fused"))):
        merge(model, tmp_path / f"merged{i}", file, "--lora-alpha", "6")
        cli.run("diff", tmp_path / f"merged{i}", tmp_path / "maxtext", "--atol", "1e-5")


@pytest.mark.parametrize("packing", ["fp8", "mxfp4"])
def test_a_packed_base_is_widened_first(tiny, tmp_path, packing):
    if packing == "fp8":
        twins, config = fp8_twins(tmp_path, tiny("qwen3")), {}
    else:
        twins = mxfp4_twins(tmp_path, tiny("gpt-oss"))
        config = dict(target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    peft, _ = adapter_for(twins[1], tmp_path / "peft", **config)
    for i, base in enumerate(twins):
        cli.convert(base, tmp_path / f"merged{i}", "--adapter", peft, "--to", "hf", "--quantize", "int8")
    assert_same_weights(tmp_path / "merged0", tmp_path / "merged1")
    assert read_config(tmp_path / "merged0") == read_config(twins[1])


def test_a_base_with_its_layers_on_axis_0(plain, tmp_path):
    base, peft, wanted = plain
    weights = flatten(stock_orbax.restore(cli.convert(base, tmp_path / "base")["destination"]))
    weights |= {name: weights[name].swapaxes(0, 1) for name in weights if "/layers/" in name}
    merge(stock_orbax.save(tmp_path / "axis0", nest(weights)), tmp_path / "merged", peft, "--config", base)
    assert_logits(tmp_path / "merged", wanted)


def test_a_model_without_a_recipe_merges_also_where_its_weights_are_transposed(tmp_path):
    config = dict(model_type="gpt2", hidden_size=32, n_head=2, n_layer=2, vocab_size=112)
    base = stock_transformers.make_model(tmp_path / "base", config)
    peft, wanted = adapter_for(base, tmp_path / "peft", target_modules=["c_attn", "c_proj", "wte"])
    merge(base, tmp_path / "merged", peft)
    assert_logits(tmp_path / "merged", wanted)


FACTOR = "base_model.model.model.layers.1.mlp.up_proj.lora_{}.weight"


@pytest.mark.parametrize(
    ("change", "config", "named"),
    [
        (None, dict(use_dora=True), "DoRA"),
        (None, dict(lora_bias=True), "lora_bias"),
        (None, dict(peft_type="IA3"), "IA3"),
        (None, dict(init_lora_weights="pissa"), "pissa"),
        (None, dict(layer_replication=[[0, 2]]), "layer_replication"),
        (None, dict(lora_alpha=None), "--lora-alpha"),
        (None, dict(lora_alpha="8"), 'its lora_alpha is "8"'),
        (None, dict(r=8), "rank 4"),
        (None, dict(rank_pattern={"(": 4}), "regular expression"),
        (lambda all: all.pop(FACTOR.format("B")), {}, "layers.1.mlp.up_proj"),
        (lambda all: all.update({FACTOR.format("A"): np.ones((4, 7), "f4")}), {}, "[80, 7]"),
        (
            lambda all: all.update({"base_model.model.score.weight": np.ones((2, 48), "f4")}),
            {},
            "score.weight",
        ),
    ],
)
def test_what_is_not_exact_is_refused_by_name(plain, tmp_path, change, config, named):
    peft = changed(plain[1], tmp_path / "peft", change, **config)
    assert named in cli.refusal(peft, tmp_path / "output")
    assert named in cli.refusal(plain[0], tmp_path / "output", "--adapter", peft)


def test_alpha_is_recorded_or_asked_for_and_never_guessed(plain, unrecorded, tmp_path):
    base, peft, _ = plain
    assert "--lora-alpha" in cli.refusal(unrecorded, tmp_path / "output", "--config", base)
    assert "--lora-alpha" in cli.refusal(base, tmp_path / "output", "--adapter", unrecorded)
    assert "--config" in cli.refusal(unrecorded, tmp_path / "output", "--lora-alpha", "8")
    cli.convert(unrecorded, tmp_path / "recorded", "--to", "maxtext", "--lora-alpha", "8", "--config", base)
    record = json.loads((tmp_path / "recorded/0/_CHECKPOINT_METADATA").read_text())["custom_metadata"]["lora"]
    assert (record["lora_rank"], record["lora_alpha"]) == (4, 8)
    assert "records 8" in cli.refusal(tmp_path / "recorded", tmp_path / "output", "--lora-alpha", "16")
    assert cli.convert(tmp_path / "recorded", tmp_path / "back")["to"] == "peft"
    assert_same_weights(tmp_path / "back", peft)
    config = peft_config(tmp_path / "back")
    assert (config["r"], config["lora_alpha"], set(config["target_modules"])) == (
        4,
        8,
        set(stock_peft.PROJECTIONS),
    )
    assert "--adapter" in cli.refusal(base, tmp_path / "output", "--lora-alpha", "8")


def test_a_trainers_folder_keeps_its_scale_and_its_chat_template(plain, tmp_path):
    base = plain[0]
    peft = changed(plain[1], tmp_path / "peft", use_rslora=True)
    shutil.copy(base / "config.json", peft)
    (peft / "chat_template.jinja").write_text("{{ messages }}")
    notes = merge(base, tmp_path / "merged", peft)["notes"]
    assert_mentions(notes, "alpha 8, use_rslora")
    assert (tmp_path / "merged/chat_template.jinja").read_text() == "{{ messages }}"
    for to in ("orbax", "safetensors"):
        cli.convert(peft, tmp_path / to, "--to", to)
        merge(base, tmp_path / f"from-{to}", tmp_path / to)
        assert_same_weights(tmp_path / f"from-{to}", tmp_path / "merged")


def test_an_adapter_that_is_not_there_never_gives_the_base(plain, tmp_path):
    base, peft, _ = plain
    step = stock_orbax.save(tmp_path / "step", dict(step=np.int32(3)))
    assert "--adapter: its value is empty" in cli.refusal(base, tmp_path / "output", "--adapter", "")
    assert "pre-training makes no adapter" in cli.refusal(base, tmp_path / "output", "--adapter", step)
    assert "base model first" in cli.refusal(peft, tmp_path / "output", "--adapter", base)


def test_an_export_that_meets_factors_merges_them_exports_them_or_stops(plain, unrecorded, tmp_path):
    base, peft, wanted = plain
    weights = flatten(stock_orbax.restore(cli.convert(base, tmp_path / "base")["destination"]))
    factors = flatten(stock_orbax.restore(unrecorded))
    factors = {"params/params/" + name.removesuffix("/value"): factors[name] for name in factors}
    both = stock_orbax.save(tmp_path / "both", nest(weights | factors))
    assert "--lora-alpha" in cli.refusal(both, tmp_path / "output", "--config", base)
    flags = ("--config", base, "--lora-alpha", "8")
    cli.convert(both, tmp_path / "merged", *flags, "--dtype", "float32")
    assert_logits(tmp_path / "merged", wanted)
    logits = write_weights(tmp_path / "logits.safetensors", dict(input_ids=np.array(TOKENS), logits=wanted))
    assert cli.report("verify", both, "--logits", logits, *flags)["max_abs"] < 1e-4
    assert "--lora-alpha" in cli.error("generate", both, "--ids", "1", "--config", base)
    assert len(cli.convert(both, tmp_path / "peft", *flags, "--to", "peft")["left_out"]) == len(weights)
    assert_same_weights(tmp_path / "peft", peft)

    norm = "params/params/decoder/decoder_norm/scale"
    more = stock_orbax.save(tmp_path / "more", nest(factors | {norm: weights[norm]}))
    assert "decoder_norm" in cli.refusal(base, tmp_path / "output", "--adapter", more, *flags)
    shallow = stock_orbax.save(tmp_path / "shallow", nest({name: factors[name][:, :2] for name in factors}))
    assert "only 2 of its 3 layers" in cli.refusal(base, tmp_path / "output", "--adapter", shallow, *flags)

    # A run of MaxText's own loop has the factors under params/params, where its loader does not look.
    moments = {name.replace("params/", "opt_state/mu/", 1): factors[name] for name in factors}
    run = stock_orbax.save(tmp_path / "run", nest(factors | moments))
    assert "--to maxtext" in cli.report("check", run, "--against", base, status=1)["fix"]
    assert len(cli.convert(run, tmp_path / "alone", "--params-only")["left_out"]) == len(moments)
    assert cli.digests(tmp_path / "alone") == cli.digests(unrecorded)


def test_a_record_with_only_unordered_sums_still_tells_another_base(plain, tmp_path):
    base, peft, _ = plain
    scanned = cli.convert(base, tmp_path / "scanned")["destination"]
    weights = _tree.flatten(stock_orbax.restore(scanned)["params"])[0]
    fingerprint = Fingerprint(weights)
    for leaf in weights:
        fingerprint.add(leaf.path, leaf.value)
    sums = fingerprint.as_fields()["sums"]
    factors = stock_orbax.restore(cli.convert(peft, tmp_path / "import")["destination"])
    adapter = tmp_path / "adapter"
    tensorferry.save(adapter, factors, metadata=dict(lora=dict(lora_alpha=8, base=dict(sums=sums))))
    cli.run("check", adapter, "--against", base / "config.json")

    norm = "model.layers.1.input_layernorm.weight"
    other = edited(base, tmp_path / "other", lambda weights: weights.update({norm: -weights[norm]}))
    assert (
        "pre_self_attention_layer_norm"
        in cli.report("check", adapter, "--against", other, status=1)["diagnosis"]
    )
    for to, source in dict(hf=base, maxtext=scanned).items():
        once, twice = tmp_path / f"once-{to}", tmp_path / f"twice-{to}"
        assert cli.convert(source, once, "--adapter", adapter, "--to", to)["warnings"] == []
        assert "differ in key/kernel" in cli.refusal(once, twice, "--adapter", adapter)
        assert "key/kernel" in cli.error("generate", once, "--adapter", adapter, "--ids", "1")


def test_inspect_check_and_diff_know_an_adapter(tiny, plain, unrecorded, tmp_path):
    base, peft, _ = plain
    found = cli.report("inspect", peft)["adapter"]
    assert (found["form"], found["rank"], found["alpha"], found["base"]) == ("peft", 4, 8, str(base))
    assert found["targets"] == sorted(stock_peft.PROJECTIONS)
    assert "rank 4, alpha not recorded" in cli.run("inspect", unrecorded).stdout
    assert cli.report("inspect", base)["adapter"] is None

    cli.convert(base, tmp_path / "base", "--layout", "unscanned")
    for adapter in (peft, unrecorded):
        cli.run("check", adapter)
        cli.run("check", adapter, "--against", base / "config.json")
        for other in (tiny("llama2"), "qwen3-0.6b"):
            assert "another model" in cli.report("check", adapter, "--against", other, status=1)["diagnosis"]
    fix = cli.report("check", unrecorded, "--against", tmp_path / "base", status=1)["fix"].split()
    cli.run(*fix[1:])
    cli.run("check", fix[3], "--against", tmp_path / "base")
    halved = changed(peft, tmp_path / "halved", lambda all: all.pop(FACTOR.format("A")))
    assert "no lora_A" in cli.report("check", halved, status=1)["diagnosis"]

    cli.run("diff", peft, unrecorded)
    stronger = changed(peft, tmp_path / "stronger", lora_alpha=16)
    cli.convert(peft, tmp_path / "maxtext")
    for other in (peft, tmp_path / "maxtext"):
        assert [each["name"] for each in cli.report("diff", stronger, other, status=1)["differing"]] == [
            "lora/scale"
        ]
