"""A merge carries what was trained, onto the base that it was trained on."""

import json
import re

import numpy as np
import pytest

import tensorferry
from support import cli, stock_peft
from support.weights import (
    adapter_of,
    assert_same_weights,
    edited,
    flatten,
    nest,
    one_value_changed,
    read_weights,
    write_weights,
)

IDS = [[5, 17, 40, 3, 88, 61]]
RULE = dict(enable_lora=True, lora_rank=2, lora_alpha=4.0, lora_weight_qtype=None, lora_tile_size=None)
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.normal(0, 0.2, shape).astype("f4")


def peft_folder(folder, tensors, prefix="base_model.model.", **fields):
    folder.mkdir()
    write_weights(
        folder / "adapter_model.safetensors", {prefix + name: each for name, each in tensors.items()}
    )
    (folder / "adapter_config.json").write_text(
        json.dumps(dict(peft_type="LORA", r=2, lora_alpha=2) | fields)
    )
    return folder


def merged(base, adapter, out, *flags):
    cli.convert(base, out, "--adapter", adapter, "--to", "hf", "--dtype", "float32", *flags)
    return read_weights(out)


def adapter_run(base, folder, layout="unscanned", model=None):
    """Saves a step of a run that adapts each query. Returns the run and its target."""
    tensorferry.convert(base, folder / "start", layout=layout, model=model)
    weights = flatten(tensorferry.restore(folder / "start"))
    for name in [name for name in weights if name.endswith("query/kernel")]:
        inputs, *layers, heads, size = weights[name].shape
        weights |= {
            name + "_lora_a": noise(inputs, *layers, 2),
            name + "_lora_b": noise(2, *layers, heads * size),
        }
    with tensorferry.CheckpointManager(folder / "run") as manager:
        loaded = tensorferry.load_state(nest(weights), hf_path=base, lora=RULE, model=model)
        manager.save(1, loaded.state, lora=loaded.lora)
    return folder / "run", nest(weights)


def layers_swapped(weights):
    for name in [name for name in weights if ".0." in name]:
        other = name.replace(".0.", ".1.")
        weights[name], weights[other] = weights[other], weights[name]


def rows_swapped(weights):
    weight = weights["model.layers.1.self_attn.q_proj.weight"]
    weight[[0, 1]] = weight[[1, 0]]


@pytest.mark.parametrize("change", [layers_swapped, rows_swapped, one_value_changed])
def test_another_base_stops_a_merge_and_a_resume(tiny, tmp_path, change):
    run, target = adapter_run(tiny("llama2"), tmp_path)
    other = edited(tiny("llama2"), tmp_path / "other", change)
    cli.convert(other, tmp_path / "other-maxtext")
    for base in (other, tmp_path / "other-maxtext"):
        assert "--allow base" in cli.refusal(base, tmp_path / "out", "--adapter", run)
    assert cli.convert(other, tmp_path / "out", "--adapter", run, "--allow", "base")["warnings"]
    with (
        tensorferry.CheckpointManager(run) as manager,
        pytest.raises(tensorferry.MismatchError, match="other weights"),
    ):
        tensorferry.load_state(target, manager=manager, hf_path=other, lora=RULE)


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
@pytest.mark.parametrize("family", ["llama2", "gemma2", "qwen3-moe", "gpt-oss"])
def test_the_same_base_passes_in_every_form(tiny, tmp_path, family, layout):
    run, _ = adapter_run(tiny(family), tmp_path, layout)
    cli.convert(tiny(family), tmp_path / "scanned")
    for i, base in enumerate([tiny(family), tmp_path / "scanned", tmp_path / "start"]):
        assert cli.convert(base, tmp_path / f"out{i}", "--adapter", run, "--to", "hf")["warnings"] == []


def test_an_adapter_alone_goes_to_hf_as_the_merged_model(tiny, tmp_path):
    base = edited(tiny("llama2"), tmp_path / "base")
    run, _ = adapter_run(base, tmp_path, model="llama3.1-8b")
    cli.convert(run, tmp_path / "peft")
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base
    )
    cli.convert(run, tmp_path / "out", "--to", "hf", "--dtype", "float32")
    expected = stock_peft.merged_weights(base, tmp_path / "peft")
    for name, weight in read_weights(tmp_path / "out").items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-6)
    # The run's record says `pairs`, where this config alone would give `halves`.
    cli.convert(base, tmp_path / "direct", "--adapter", tmp_path / "peft", "--model", "llama3.1-8b")
    cli.convert(tmp_path / "start", tmp_path / "stacked", "--adapter", run, "--to", "maxtext")
    assert cli.report("diff", tmp_path / "direct", tmp_path / "stacked", "--atol", 1e-2)["equal"]
    base.rename(tmp_path / "moved")
    assert "--to peft" in cli.refusal(run, tmp_path / "none", "--to", "hf")


def test_the_adapters_tokenizer_replaces_the_bases_as_a_set(tiny, tmp_path):
    base, adapter = edited(tiny("qwen3"), tmp_path / "base"), tmp_path / "lora"
    stock_peft.make_adapter(base, adapter, IDS)
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "chat_template.jinja", "LICENSE"):
        (base / name).write_text("{}")
    (adapter / "tokenizer.json").write_text('{"trained": 1}')
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "trained"}')
    cli.convert(base, tmp_path / "maxtext", "--adapter", adapter)
    for words in ([base, tmp_path / "a", "--adapter", adapter], [tmp_path / "maxtext", tmp_path / "b"]):
        report = cli.convert(*words, "--to", "hf", "--config", base)
        assert report["files"] == ["LICENSE", "config.json", "tokenizer.json", "tokenizer_config.json"]
        assert "trained" in (words[1] / "tokenizer_config.json").read_text()


def test_wrappers_in_the_adapter_and_in_the_base(tiny, tmp_path):
    name, a, b = "model.layers.0.self_attn.q_proj", noise(2, 48), noise(56, 2)
    stem = name.replace(".self", "._checkpoint_wrapped_module.self")
    tensors = {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b, "v_head.summary.bias": noise(1)}
    adapter = peft_folder(tmp_path / "lora", tensors, "module.base_model.model._orig_mod.")
    plain = read_weights(tiny("qwen3"))
    base = edited(tiny("qwen3"), tmp_path / "base")
    write_weights(base / "model.safetensors", {"_orig_mod." + key: each for key, each in plain.items()})
    weights = merged(base, adapter, tmp_path / "out", "--drop", "v_head")
    assert weights.keys() == plain.keys()
    np.testing.assert_allclose(
        weights[f"{name}.weight"], plain[f"{name}.weight"].astype("f4") + b @ a, atol=1e-6
    )


@pytest.mark.parametrize(("layout", "order"), [("rank_major", (1, 2, 0)), ("grouped_by_expert", (1, 0, 2))])
def test_unsloths_layouts_of_fused_experts(tiny, tmp_path, layout, order):
    base, stem = read_weights(tiny("qwen3-moe")), "model.layers.0.mlp.experts."
    experts = sum(name.startswith(stem) for name in base) // 3
    outputs, inputs = base[stem + "0.down_proj.weight"].shape
    a, b = noise(experts, 2, inputs), noise(experts, outputs, 2)
    tensors = {
        stem + "lora_A.weight": a.reshape(-1, inputs),
        stem + "lora_B.weight": b.transpose(order).reshape(outputs, -1),
    }
    fields = dict(target_parameters=["mlp.experts.down_proj"], lora_B_layout=layout)
    weights = merged(tiny("qwen3-moe"), peft_folder(tmp_path / "lora", tensors, **fields), tmp_path / "out")
    for i in range(experts):
        name = f"{stem}{i}.down_proj.weight"
        np.testing.assert_allclose(weights[name], base[name].astype("f4") + b[i] @ a[i], atol=1e-6)


def test_square_experts_of_gpt_oss(tiny, tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    size = read_weights(tiny("gpt-oss"))[name].shape[2]
    base = tiny("gpt-oss", intermediate_size=size)
    targets = dict(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    stock_peft.make_adapter(base, tmp_path / "lora", IDS, **targets)
    expected = stock_peft.merged_weights(base, tmp_path / "lora")[name]
    np.testing.assert_allclose(merged(base, tmp_path / "lora", tmp_path / "out")[name], expected, atol=1e-6)
    # Unsloth gives each expert a module.
    a, b, expected = noise(2, size), noise(size, 2), read_weights(base)[name].astype("f4")
    adapter = peft_folder(
        tmp_path / "unsloth", {f"{name}s.1.lora_A.weight": a, f"{name}s.1.lora_B.weight": b}
    )
    expected[1] += (b @ a).T
    np.testing.assert_allclose(merged(base, adapter, tmp_path / "apart")[name], expected, atol=1e-6)


def test_an_unknown_field_is_refused_by_name_if_it_is_set(tiny, tmp_path):
    stem = "model.layers.0.self_attn.q_proj.lora_"
    tensors = {stem + "A.weight": noise(2, 48), stem + "B.weight": noise(56, 2)}
    adapter = peft_folder(tmp_path / "set", tensors, lora_gain=0.5)
    assert "its config has lora_gain" in cli.refusal(tiny("qwen3"), tmp_path / "out", "--adapter", adapter)
    merged(tiny("qwen3"), peft_folder(tmp_path / "unset", tensors, lora_gain=None), tmp_path / "out")


@pytest.mark.parametrize("shape", [None, (0,)])
def test_check_fails_an_adapter_with_no_values(tmp_path, shape):
    stem = "model.layers.0.self_attn.q_proj.lora_"
    tensors = {stem + end: noise(*shape) for end in ("A.weight", "B.weight")} if shape else {}
    assert cli.report("check", peft_folder(tmp_path / "lora", tensors), status=1)["diagnosis"]


def test_a_peft_export_names_only_a_base_that_the_sums_confirm(tiny, tmp_path):
    base = edited(tiny("qwen3"), tmp_path / "base", one_value_changed)
    run, _ = adapter_run(base, tmp_path)
    moved = base.rename(tmp_path / "moved")
    for name, config in ((None, tiny("qwen3")), (str(moved), moved)):
        cli.convert(run, tmp_path / "peft", "--config", config, "--overwrite")
        assert (
            json.loads((tmp_path / "peft/adapter_config.json").read_text())["base_model_name_or_path"] == name
        )


@pytest.mark.parametrize(
    ("name", "revision", "kept"),
    [("org/model", each, each) for each in (None, "v1", "refs/pr/3", "try/2")]
    + [(path, "v1", None) for path in ("../base", "models/my base", "gs://b/base", "out/sft/final", "/base")],
)
def test_the_revision_of_a_base_on_the_hub_survives_a_round_trip(tiny, tmp_path, name, revision, kept):
    stem = "model.layers.0.self_attn.q_proj.lora_"
    tensors = {stem + "A.weight": noise(2, 48), stem + "B.weight": noise(56, 2)}
    base = dict(base_model_name_or_path=name, revision=revision)
    cli.convert(
        peft_folder(tmp_path / "lora", tensors, **base), tmp_path / "maxtext", "--config", tiny("qwen3")
    )
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    exported = json.loads((tmp_path / "back/adapter_config.json").read_text())
    assert (exported["base_model_name_or_path"], exported["revision"]) == (name, kept)


def test_an_adapter_does_not_replace_its_base(tiny, tmp_path):
    base = edited(tiny("qwen3"), tmp_path / "base")
    run, target = adapter_run(base, tmp_path)
    cli.convert(run, tmp_path / "peft", "--to", "peft")
    with tensorferry.CheckpointManager(tmp_path / "factors") as manager:
        loaded = tensorferry.load_state(target, hf_path=base, lora=RULE)
        factors = {name: value for name, value in flatten(loaded.state).items() if "_lora_" in name}
        manager.save(1, nest(factors), lora=loaded.lora)
    targets = [("run", "peft"), ("peft", "maxtext"), *(("factors", to) for to in ("peft", "orbax", "hf"))]
    for adapter, to in targets:
        assert re.search(
            "the (adapter's base|source)", cli.refusal(tmp_path / adapter, base, "--to", to, "--overwrite")
        )
    assert "adapter's base" in cli.refusal(tmp_path / "factors", base / "model.safetensors", "--overwrite")
    merge = ["--adapter", tmp_path / "factors", "--to", "hf", "--overwrite"]
    assert "adapter's base" in cli.refusal(tmp_path / "start", base, *merge)
    assert_same_weights(base, tiny("qwen3"))
    cli.convert(run, base / "adapter", "--to", "peft")


def test_a_base_that_lacks_a_weight_is_checked_too(tiny, tmp_path):
    run, _ = adapter_run(tiny("llama2"), tmp_path)
    other = edited(
        tiny("llama2"), tmp_path / "other", lambda all: (all.pop("lm_head.weight"), rows_swapped(all))
    )
    assert "query/kernel" in cli.refusal(other, tmp_path / "out", "--adapter", run, "--to", "safetensors")


@pytest.mark.parametrize(
    "field", [dict(modules_to_save=["norm"]), dict(layers_to_transform=[1]), dict(_scaling=4)]
)
def test_a_config_that_the_factors_do_not_bear_out_is_refused(tiny, tmp_path, field):
    stem = "model.layers.0.self_attn.q_proj.lora_"
    adapter = peft_folder(
        tmp_path / "lora", {stem + "A.weight": noise(2, 48), stem + "B.weight": noise(56, 2)}, **field
    )
    assert next(iter(field)) in cli.refusal(tiny("qwen3"), tmp_path / "out", "--adapter", adapter)


def base_and_adapter(tiny, folder):
    base = edited(tiny("llama2"), folder / "base")
    (base / "tokenizer.json").write_text('{"of": "base"}')
    return base, adapter_of(base, folder / "adapter", ["model.layers.0.self_attn.o_proj"])


def test_an_adapters_template_goes_with_the_vocabulary_that_config_names(tiny, tmp_path):
    base, adapter = base_and_adapter(tiny, tmp_path)
    named = edited(base, tmp_path / "named")
    (named / "tokenizer.json").write_text('{"of": "config"}')
    (adapter / "chat_template.jinja").write_text("trained")
    cli.convert(base, tmp_path / "out", "--to", "hf", "--adapter", adapter, "--config", named)
    assert (tmp_path / "out/tokenizer.json").read_text() == '{"of": "config"}'
    assert (tmp_path / "out/chat_template.jinja").read_text() == "trained"


@pytest.mark.parametrize("content", ["", "something else"], ids=["empty", "unrecognized"])
@pytest.mark.parametrize(
    "name", ["tokenizer.json", "chat_template.jinja", "generation_config.json", "preprocessor_config.json"]
)
def test_the_base_does_not_stand_in_for_a_bad_link_of_the_adapter(tiny, tmp_path, name, content):
    base, adapter = base_and_adapter(tiny, tmp_path)
    (tmp_path / "elsewhere").write_text(content)
    (adapter / name).symlink_to(tmp_path / "elsewhere")
    message = cli.error("convert", base, tmp_path / "out", "--to", "hf", "--adapter", adapter)
    assert f"{adapter / name} is left behind" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_the_base_does_not_stand_in_for_an_empty_file_of_the_adapters_tokenizer(tiny, tmp_path, name):
    base, adapter = base_and_adapter(tiny, tmp_path)
    (adapter / name).touch()
    words = (base, tmp_path / "out", "--to", "hf", "--adapter", adapter)
    assert f"{adapter / name} is left behind: it is empty" in cli.error("convert", *words)
    (tmp_path / "template").mkdir()
    (tmp_path / "template/chat_template.jinja").write_text("named")
    assert "it is empty" in cli.error("convert", *words, "--tokenizer", tmp_path / "template")
    assert not (tmp_path / "out").exists()
    cli.convert(*words, "--tokenizer", base)
    assert (tmp_path / "out/tokenizer.json").read_text() == '{"of": "base"}'
