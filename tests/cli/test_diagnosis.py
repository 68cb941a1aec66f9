"""`check --against`: one diagnosis, and a command that repairs the checkpoint when it is pasted."""

import json
import math
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support import cli
from support.families import FAMILIES
from support.rewrite import WEIGHTS, imported, leaves, save, weight_digests, wrapped
from support.weights import read_config, read_weights, write_model

OTHER = dict(scanned="unscanned", unscanned="scanned")


def diagnosis(checkpoint, model, *flags):
    return cli.run("check", checkpoint, "--against", model, *flags, status=1).stdout


def repair(text):
    """Pastes the printed command into a shell, and returns the folder that it wrote."""
    (command,) = re.findall(r"tensorferry convert .*", text)
    path = f"{cli.PROGRAM.parent}:{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, env=os.environ | dict(PATH=path))
    return Path(shlex.split(command)[3])


@pytest.mark.parametrize(
    ("family", "old", "rename"),
    [
        ("deepseek3", "dense_layer_0", lambda name: re.sub(r"_layers_(\d)", r"_layer_\1", name)),
        ("gpt-oss", "layers.0", lambda name: name.replace("/layers_", "/layers.")),
        ("llama4", "layers/0", lambda name: name.replace("/layers_", "/layers/")),
    ],
)
def test_older_unscanned_naming_is_diagnosed_and_mended(tiny, tmp_path, family, old, rename):
    good = imported(tiny(family), tmp_path / "good", "unscanned")
    faulty = save(tmp_path / "an old run's/0/items", leaves(good), rename)
    text = diagnosis(faulty, tiny(family))
    assert re.search(rf"older naming \(({old}|moe_layer_0)\)", text)
    assert len(text.splitlines()) < 20
    repaired = repair(text)
    assert weight_digests(repaired) == weight_digests(good)
    cli.run("check", repaired, "--against", tiny(family), "--layout", "unscanned")


@pytest.mark.parametrize("root", ["layers", "scanned_blocks"])
def test_older_gemma4_blocks_are_diagnosed_and_mended(tiny, tmp_path, root):
    model = tiny("gemma4-moe")
    unscanned = leaves(imported(model, tmp_path / "unscanned", "unscanned"))
    old = {name: leaf for name, leaf in unscanned.items() if "/layers_" not in name}
    for name, leaf in unscanned.items():
        if position := re.search(r"/layers_([0-5])/", name):
            later = unscanned[name.replace(position[0], f"/layers_{int(position[1]) + 6}/")]
            old[name.replace(position[0], f"/{root}{position[0]}")] = np.stack([leaf, later], axis=1)
    faulty = save(tmp_path / "faulty/0/items", old, use_ocdbt=False, use_zarr3=False)
    text = diagnosis(faulty, model / "config.json")
    assert f"older naming ({root}/layers_0)" in text
    assert "scanned_blocks/local_layers" in text
    assert weight_digests(repair(text)) == weight_digests(imported(model, tmp_path / "good"))


def test_other_layer_axes_are_diagnosed_and_mended(tiny, tmp_path):
    model = tiny("deepseek3")
    good = imported(model, tmp_path / "good")
    stored = leaves(good)
    stacked = [name for name in stored if name.startswith(WEIGHTS) and "_layers/" in name]
    (bias,) = (name for name in stored if "MoEBiasVar" in name)
    layers_first = stored | {name: stored[name].swapaxes(0, 1).copy() for name in stacked}
    as_parameter = stored | {bias: stored[bias].T.copy()}
    cases = {
        "param_scan_axis=0": save(tmp_path / "first", layers_first),
        "has its layers on axis 1": save(
            tmp_path / "bias", as_parameter, lambda name: name.replace("MoEBiasVar", "params")
        ),
    }
    for problem, faulty in cases.items():
        text = diagnosis(faulty, model)
        assert problem in text
        repaired = repair(text)
        cli.run("check", repaired, "--against", model)
        assert sorted(weight_digests(repaired).values()) == sorted(weight_digests(good).values())


@pytest.mark.parametrize("stored", OTHER)
def test_the_other_layout_gets_one_message_and_the_way_to_switch(tiny, tmp_path, stored):
    model = tiny("llama2")
    checkpoint = imported(model, tmp_path / "stored", stored)
    wanted = imported(model, tmp_path / "wanted", OTHER[stored])
    cli.run("check", checkpoint, "--against", model)
    for against in ([model, "--layout", OTHER[stored]], [wanted]):
        text = diagnosis(checkpoint, *against)
        assert f"its layers are {stored}, but the model expects them {OTHER[stored]}" in text
        assert "layers_{0..2}/" in text
        assert "scan_layers=" in text
        assert weight_digests(repair(text)) == weight_digests(wanted)


@pytest.mark.parametrize("form", ["hf", "scanned", "unscanned"])
@pytest.mark.parametrize(("have", "want", "heading"), [(2, 3, "missing"), (3, 2, "surplus")])
def test_another_layer_count_lists_the_tensors(tiny, tmp_path, form, have, want, heading):
    models = {2: tiny("llama2", num_hidden_layers=2), 3: tiny("llama2")}
    checkpoint = models[have] if form == "hf" else imported(models[have], tmp_path / "checkpoint", form)
    text = diagnosis(checkpoint, models[want])
    assert f"it has {have} layers, but the model has {want}" in text
    assert f"{heading} (9 tensors)" in text
    assert len(re.findall(r"layers[._]2[./]", text)) == 9
    assert "tensorferry convert" not in text


def test_a_missing_or_misshapen_weight_is_named_with_its_type(tiny, tmp_path):
    model = tiny("llama2")
    good = leaves(imported(model, tmp_path / "good", "unscanned"))
    name = WEIGHTS + "decoder/layers_1/mlp/wo/kernel"
    lacking = save(tmp_path / "lacking", good, lambda each: each != name and each)
    assert "decoder/layers_1/mlp/wo/kernel  bfloat16[72, 48]" in diagnosis(lacking, model)
    transposed = save(tmp_path / "transposed", good | {name: good[name].T.copy()})
    assert "bfloat16[48, 72], but the model has bfloat16[72, 48]" in diagnosis(transposed, model)


def test_zero_matches_is_never_success(tiny, tmp_path):
    nothing = save(tmp_path / "nothing", {"step": np.zeros((), np.int32)})
    assert "nothing matches" in diagnosis(nothing, tiny("llama2"))
    assert "nothing matches" in diagnosis(nothing, imported(tiny("llama2"), tmp_path / "model"))


def test_a_model_name_stands_for_its_published_sizes(tiny, tmp_path):
    checkpoint = imported(tiny("qwen3"), tmp_path / "checkpoint")
    assert "it has 3 layers, but the model has 28" in diagnosis(checkpoint, "qwen3-0.6b")
    assert "qwen3-0.6b" in cli.error("check", checkpoint, "--against", "qwen3-0.6")


def test_a_wrapping_that_pretraining_cannot_load_is_mended_from_the_chosen_step(tiny, tmp_path):
    model = tiny("llama2")
    good = imported(model, tmp_path / "good")
    weights = leaves(good)
    save(tmp_path / "run/2/model_params", weights, wrapped("base/", "/value"))
    save(tmp_path / "run/4/model_params", {name: leaf * 0 for name, leaf in weights.items()})
    text = diagnosis(tmp_path / "run", model, "--step", 2)
    assert "under base, with an NNX `value` key" in text
    assert weight_digests(repair(text)) == weight_digests(good)
    cli.run("check", tmp_path / "run", "--step", 2, "--against", tmp_path / "run/2")


def test_hugging_face_weights_are_not_what_maxtext_loads(tiny, tmp_path):
    model = write_model(tmp_path / "hf", read_config(tiny("llama2")), read_weights(tiny("llama2")))
    cli.run("check", model, "--against", tiny("llama2"))
    wanted = imported(model, tmp_path / "wanted", "unscanned")
    for against in ([model, "--layout", "unscanned"], [wanted]):
        text = diagnosis(model, *against)
        assert "under Hugging Face's names" in text
        assert weight_digests(repair(text)) == weight_digests(wanted)


def test_fused_and_pipelined_trees_are_refused_by_name(tiny, tmp_path):
    model = tiny("llama2")
    good = leaves(imported(model, tmp_path / "good"))
    parts = [f"{WEIGHTS}decoder/layers/self_attention/{part}/kernel" for part in ("query", "key", "value")]
    qkv = {parts[0].replace("query", "qkv_proj"): np.concatenate([good[part] for part in parts], axis=2)}
    fused = save(tmp_path / "fused", good | qkv, lambda name: name not in parts and name)
    staged = save(
        tmp_path / "staged", good, lambda name: name.replace("/layers/", "/pipeline_module/layers/")
    )
    for checkpoint, cause in ((fused, "fused_qkv=true"), (staged, "pipeline parallelism")):
        assert cause in diagnosis(checkpoint, model)
        assert cause in cli.refusal(checkpoint, tmp_path / "hf", "--to", "hf", "--config", model)


def test_the_metadata_of_a_very_large_model_is_checked_in_little_memory_and_few_lines(tiny, tmp_path):
    """A tiny DeepSeek's tensors, repeated over 120 layers of 256 experts in a sparse file."""
    header, size = {}, 0
    for name, array in read_weights(tiny("deepseek3")).items():
        if re.search(r"layers\.[34]\.|experts\.[1-8]\.", name):
            continue
        shape = [256, *array.shape[1:]] if ".mlp.gate." in name else array.shape
        for layer in range(2, 120) if "layers.2." in name else [2]:
            for expert in range(256) if "experts.0." in name else [0]:
                each = name.replace("layers.2.", f"layers.{layer}.").replace(
                    "experts.0.", f"experts.{expert}."
                )
                start, size = size, size + 2 * math.prod(shape)
                header[each] = dict(dtype="BF16", shape=shape, data_offsets=[start, size])
    assert len(header) > 90_000
    config = FAMILIES["deepseek3"] | dict(num_hidden_layers=120, n_routed_experts=256, n_group=4)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "deeper.json").write_text(json.dumps(config | dict(num_hidden_layers=122)))
    encoded = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + size)

    assert cli.peak_mib("check", tmp_path, "--against", tmp_path) < 300
    text = diagnosis(tmp_path, tmp_path / "deeper.json")
    assert "it has 120 layers, but the model has 122" in text
    assert len(text.splitlines()) < 40
    assert "model.layers.{120..121}.mlp.experts.{0..255}.up_proj.weight" in text


def test_a_model_with_hugging_face_s_names_in_orbax_stands_for_its_config(tiny, tmp_path):
    cli.convert(tiny("qwen3"), tmp_path / "copy", "--to", "orbax")
    cli.convert(tiny("qwen3"), tmp_path / "maxtext")
    assert cli.report("check", tmp_path / "maxtext", "--against", tmp_path / "copy")["ok"]


def test_json_lists_each_misfit_with_its_shapes_and_an_export_stops_at_them(tiny, tmp_path):
    weights = read_weights(tiny("qwen3"))
    weights["stowaway"] = weights.pop("model.norm.weight")
    write_model(tmp_path / "model", read_config(tiny("qwen3")), weights)
    report = cli.report("check", tmp_path / "model", "--against", tiny("qwen3"), status=1)
    assert report["missing"] == [dict(name="model.norm.weight", shape=None, expected=[48])]
    assert report["surplus"] == [dict(name="stowaway", shape=[48], expected=None)]
    assert "not those of its config" in cli.refusal(tmp_path / "model", tmp_path / "copy", "--to", "hf")


@pytest.mark.parametrize(
    ("name", "content"),
    [("config.json", '{"a'), ("tokenizer.model", "version https://git-lfs.github.com/spec/v1\n")],
)
def test_a_broken_model_file_is_damage_and_is_not_carried_in_silence(tiny, tmp_path, name, content):
    write_model(tmp_path / "model", read_config(tiny("qwen3")), read_weights(tiny("qwen3")))
    (tmp_path / "model" / name).write_text(content)
    (damage,) = cli.report("check", tmp_path / "model", status=1)["damaged"]
    assert name in damage["problem"]
    assert name in cli.refusal(tmp_path / "model", tmp_path / "copy", "--to", "hf")
    copied = cli.convert(tmp_path / "model", tmp_path / "copy", "--to", "safetensors")
    assert copied["warnings"] == [damage["problem"]]
