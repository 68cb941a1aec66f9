"""An export takes what its checkpoint never held from the original."""

import shutil

import numpy as np
import pytest

import tensorferry
from support import cli, m3_models, named_class, stream_models
from support.families import TOKENS
from support.weights import (
    BF16,
    adapter_of,
    assert_same_weights,
    edited,
    read_config,
    read_weights,
    unrecorded,
)

TOWER = "model.visual.blocks.1.mlp.linear_fc1.weight"
PREDICTION = {"mtp.fc.weight": np.arange(48 * 96).reshape(48, 96).astype(BF16)}


@pytest.fixture
def original(tiny, tmp_path):
    """A Qwen3.5 with a tower and a prediction layer."""
    text = read_config(tiny("qwen3.5"))["text_config"] | dict(mtp_num_hidden_layers=1)
    return edited(tiny("qwen3.5"), tmp_path / "original", lambda w: w.update(PREDICTION), text_config=text)


@pytest.fixture
def checkpoint(original, tmp_path):
    cli.convert(original, tmp_path / "maxtext")
    return tmp_path / "maxtext"


def with_last_value_changed(weights):
    weights[TOWER] = weights[TOWER].copy()
    weights[TOWER][-1, -1] += 1


def assert_whole(folder, original):
    assert_same_weights(folder, original)
    assert (folder / "config.json").read_bytes() == (original / "config.json").read_bytes()


def assert_text_model(folder, report):
    assert report["original"] is None
    assert read_config(folder)["architectures"] == ["Qwen3_5ForCausalLM"]
    assert read_config(folder)["mtp_num_hidden_layers"] == 0
    assert not any("visual" in name or "mtp" in name for name in read_weights(folder))


@pytest.mark.parametrize("flags", [[], ["--multimodal"]], ids=["text", "multimodal"])
def test_the_record_leads_to_the_original(original, tmp_path, flags):
    cli.convert(original, tmp_path / "maxtext", *flags)
    cli.convert(tmp_path / "maxtext", tmp_path / "unscanned", "--layout", "unscanned", *flags)
    report = cli.convert(tmp_path / "unscanned", tmp_path / "back")
    assert (report["original"], report["warnings"]) == (str(original), [])
    assert_whole(tmp_path / "back", original)


@pytest.mark.parametrize("flags", [[], ["--multimodal"]], ids=["text", "multimodal"])
@pytest.mark.parametrize("name", ["", "config.json"])
def test_config_names_the_original_of_a_stock_checkpoint(original, tmp_path, flags, name):
    cli.convert(original, tmp_path / "maxtext", *flags)
    report = cli.convert(unrecorded(tmp_path / "maxtext"), tmp_path / "back", "--config", original / name)
    assert (report["original"], [each["name"] for each in report["left_out"]]) == (str(original), ["step"])
    assert_whole(tmp_path / "back", original)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_tower_of_its_own_is_never_replaced(original, tmp_path, is_recorded):
    tuned = edited(original, tmp_path / "tuned", with_last_value_changed)
    cli.convert(tuned, tmp_path / "maxtext", "--multimodal")
    if not is_recorded:
        unrecorded(tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "back", "--config", original)
    assert_same_weights(tmp_path / "back", tuned)


def test_an_original_that_has_moved_is_asked_for(original, checkpoint, tmp_path):
    moved = original.rename(tmp_path / "moved")
    report = cli.convert(checkpoint, tmp_path / "text")
    assert_text_model(tmp_path / "text", report)
    assert all(any(word in note for note in report["notes"]) for word in (str(original), "--config"))
    cli.convert(checkpoint, tmp_path / "back", "--config", moved)
    assert_whole(tmp_path / "back", moved)


def test_a_config_without_weights_leaves_the_record_in_force(original, checkpoint, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(original / "config.json", tmp_path / "bare")
    cli.convert(checkpoint, tmp_path / "back", "--config", tmp_path / "bare")
    assert_whole(tmp_path / "back", original)


def test_a_text_models_config_gets_no_tower(checkpoint, tmp_path):
    cli.convert(checkpoint, tmp_path / "text", "--text-only")
    report = cli.convert(checkpoint, tmp_path / "again", "--config", tmp_path / "text")
    assert_text_model(tmp_path / "again", report)


@pytest.mark.parametrize("flags", [[], ["--multimodal"]], ids=["text", "multimodal"])
def test_text_only_gives_the_text_model(original, tmp_path, flags):
    cli.convert(original, tmp_path / "maxtext", *flags)
    assert_text_model(tmp_path / "text", cli.convert(tmp_path / "maxtext", tmp_path / "text", "--text-only"))
    assert "--multimodal" in cli.refusal(tmp_path / "maxtext", tmp_path / "no", "--text-only", "--multimodal")
    assert "--text-only" in cli.refusal(original, tmp_path / "no", "--text-only", "--to", "hf")


def test_the_fingerprint_sees_one_value(original, checkpoint, tmp_path):
    other = edited(original, tmp_path / "other", with_last_value_changed)
    message = cli.refusal(checkpoint, tmp_path / "output", "--config", other)
    assert all(word in message for word in ("model.visual", str(other), str(original), "--allow base"))
    report = cli.convert(checkpoint, tmp_path / "meant", "--config", other, "--allow", "base")
    assert "model.visual" in report["warnings"][0]
    assert_whole(tmp_path / "meant", other)

    shutil.rmtree(original)
    other.rename(original)
    report = cli.convert(checkpoint, tmp_path / "text")
    assert "model.visual" in report["warnings"][0]
    assert_text_model(tmp_path / "text", report)


def test_the_fingerprint_is_not_of_the_files(original, checkpoint, tmp_path):
    cli.convert(original, tmp_path / "wide", "--to", "hf", "--dtype", "float32")
    resharded = edited(tmp_path / "wide", tmp_path / "resharded", shards=3)
    cli.convert(checkpoint, tmp_path / "back", "--config", resharded, "--dtype", "bfloat16")
    assert_same_weights(tmp_path / "back", original)


@pytest.mark.parametrize(
    "change",
    [lambda weights: weights.pop(TOWER), lambda weights: weights.update({TOWER: weights[TOWER].T})],
    ids=["missing", "misshapen"],
)
def test_without_a_record_names_and_shapes_are_checked(original, checkpoint, tmp_path, change):
    broken = edited(original, tmp_path / "broken", change)
    assert "linear_fc1" in cli.refusal(unrecorded(checkpoint), tmp_path / "output", "--config", broken)


def test_the_original_is_not_overwritten(original, checkpoint, tmp_path):
    before = cli.digests(original)
    assert "original" in cli.error("convert", checkpoint, original, "--overwrite")
    assert cli.digests(original) == before


def test_a_record_downloads_nothing(original, hub, tmp_path):
    hub.revisions["main"] = original
    cli.convert(hub.URL, tmp_path / "maxtext")
    hub.api.requests.clear()
    report = cli.convert(tmp_path / "maxtext", tmp_path / "text")
    assert hub.api.requests == []
    assert_text_model(tmp_path / "text", report)
    assert any(hub.URL in note for note in report["notes"])
    cli.convert(tmp_path / "maxtext", tmp_path / "back", "--config", hub.URL)
    assert_whole(tmp_path / "back", original)


def test_a_merge_and_a_tree_in_memory_get_the_rest_too(original, checkpoint, tmp_path):
    named_class.make_adapter(original, tmp_path / "adapter", TOKENS)
    cli.convert(original, tmp_path / "wanted", "--to", "hf", "--adapter", tmp_path / "adapter")
    cli.convert(checkpoint, tmp_path / "merged", "--adapter", tmp_path / "adapter")
    assert_whole(tmp_path / "merged", tmp_path / "wanted")

    tree = tensorferry.restore(checkpoint)
    tensorferry.convert(tree, tmp_path / "live", config=original)
    assert_whole(tmp_path / "live", original)
    assert not any(
        "visual" in name for name, _ in tensorferry.hf_weights(tree, config=original, text_only=True)
    )


@pytest.mark.parametrize("to", ["maxtext", "gemma", "tunix"])
def test_gemma_3_comes_back_whole_from_every_library(tiny, tmp_path, to):
    cli.convert(tiny("gemma3-vision"), tmp_path / to, "--to", to)
    cli.convert(tmp_path / to, tmp_path / "back")
    assert_whole(tmp_path / "back", tiny("gemma3-vision"))


def test_gemma_4_s_unused_keys_and_values_come_back(tiny, tmp_path):
    attention = "model.language_model.layers.{}.self_attn.{}.weight"
    unused = [attention.format(i, part) for i in range(5, 10) for part in ("k_proj", "v_proj", "k_norm")]
    rest = {name: np.full(4, i, BF16) for i, name in enumerate(unused)}
    rest["model.audio_tower.layers.0.input_min"] = np.array(-3, BF16)
    model = edited(tiny("gemma4-e2b"), tmp_path / "hf", lambda weights: weights.update(rest))
    cli.convert(model, tmp_path / "maxtext")
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_whole(tmp_path / "back", model)


def test_what_was_published_in_float32_stays_so(original, tmp_path):
    def refine(weights):
        for name in [name for name in weights if name.endswith(("A_log", "linear_attn.norm.weight"))]:
            weights[name] = weights[name].astype("f4") + np.float32(1e-4)

    published = edited(original, tmp_path / "published", refine)
    cli.convert(published, tmp_path / "trained", "--dtype", "float32")
    cli.convert(tmp_path / "trained", tmp_path / "back", "--dtype", "bfloat16")
    assert_whole(tmp_path / "back", published)

    cli.convert(published, tmp_path / "copy", "--to", "hf", "--dtype", "bfloat16")
    assert_same_weights(tmp_path / "copy", published)
    cli.convert(published, tmp_path / "narrow", "--dtype", "bfloat16")
    cli.convert(tmp_path / "narrow", tmp_path / "text", "--dtype", "bfloat16", "--text-only")
    name = "layers.0.linear_attn.A_log"
    wanted = read_weights(published)[f"model.language_model.{name}"]
    assert read_weights(tmp_path / "text")[f"model.{name}"].tobytes() == wanted.tobytes()


def test_a_dropped_tower_leaves_a_true_config(tiny, tmp_path):
    model = edited(tiny("qwen3.5"), tmp_path / "hf")
    cli.convert(model, tmp_path / "maxtext", "--multimodal")
    shutil.rmtree(model)
    cli.convert(tmp_path / "maxtext", tmp_path / "back", "--drop", "vision_encoder")
    assert read_config(tmp_path / "back")["architectures"] == ["Qwen3_5ForCausalLM"]


@pytest.mark.parametrize("patterns", [["mtp.*"], ["mtp.*", "model.visual*"]], ids=["one", "all"])
def test_what_an_import_drops_comes_back_or_leaves_the_config(original, tmp_path, patterns):
    cli.convert(original, tmp_path / "maxtext", *(f"--drop={pattern}" for pattern in patterns))
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_whole(tmp_path / "back", original)
    shutil.rmtree(original)
    assert_text_model(tmp_path / "text", cli.convert(tmp_path / "maxtext", tmp_path / "text"))


def test_multimodal_is_content_with_the_originals_tower(original, checkpoint, tmp_path):
    cli.convert(checkpoint, tmp_path / "back", "--multimodal")
    assert_whole(tmp_path / "back", original)


def test_a_stock_checkpoints_tower_is_exported_with_a_config_alone(tiny, tmp_path):
    cli.convert(tiny("qwen3.5"), tmp_path / "maxtext", "--multimodal")
    config = shutil.copy(tiny("qwen3.5") / "config.json", tmp_path / "alone.json")
    cli.convert(unrecorded(tmp_path / "maxtext"), tmp_path / "back", "--config", config)
    assert_whole(tmp_path / "back", tiny("qwen3.5"))
    verdict = cli.run("check", tmp_path / "back", "--against", tmp_path / "maxtext", status=1).stdout
    assert "under Hugging Face's names" in verdict


def test_an_original_without_its_tower_is_named_as_such(original, checkpoint, tmp_path):
    def remove_tower(weights):
        for name in [name for name in weights if "visual" in name]:
            del weights[name]

    partial = edited(original, tmp_path / "partial", remove_tower)
    assert "lacks the model.visual" in cli.refusal(checkpoint, tmp_path / "no", "--config", partial)
    message = cli.refusal(unrecorded(checkpoint), tmp_path / "no", "--config", partial)
    assert all(word in message for word in ("vision tower", "--text-only"))


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])


def test_an_original_that_cannot_be_read_stops_the_export(original, checkpoint, tmp_path):
    damaged = shutil.copytree(original, tmp_path / "damaged")
    truncate(damaged)
    assert cli.convert(checkpoint, tmp_path / "back", "--config", damaged)["original"] == str(original)
    message = cli.refusal(unrecorded(checkpoint), tmp_path / "no", "--config", damaged)
    assert all(word in message for word in (str(damaged / "model.safetensors"), "--text-only"))
    flags = ("--config", damaged, "--text-only")
    assert_text_model(tmp_path / "text", cli.convert(checkpoint, tmp_path / "text", *flags))


def test_a_clone_without_its_weights_gives_the_text_model(original, checkpoint, tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"
    (original / "model.safetensors").write_text(pointer)
    report = cli.convert(unrecorded(checkpoint), tmp_path / "text", "--config", original)
    assert_text_model(tmp_path / "text", report)


def test_a_model_without_a_rest_needs_only_the_config(tiny, tmp_path):
    cli.convert(tiny("qwen3"), tmp_path / "maxtext")
    damaged = shutil.copytree(tiny("qwen3"), tmp_path / "damaged")
    truncate(damaged)
    cli.convert(unrecorded(tmp_path / "maxtext"), tmp_path / "back", "--config", damaged)
    assert_same_weights(tmp_path / "back", tiny("qwen3"))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next"])
def test_without_a_record_a_prediction_layer_is_checked_against_the_models_own(tiny, tmp_path, family):
    attending = "model.layers.3."  # the first with full attention
    layer = {
        "mtp.layers.0." + name.partition(attending)[2]: array
        for name, array in read_weights(tiny(family)).items()
        if attending in name
    }
    norms = ["mtp.norm.weight", "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"]
    layer |= PREDICTION | dict.fromkeys(norms, np.ones(48, BF16))
    whole = edited(tiny(family), tmp_path / "whole", lambda weights: weights.update(layer))
    cli.convert(whole, tmp_path / "maxtext")
    checkpoint = unrecorded(tmp_path / "maxtext")
    cli.convert(checkpoint, tmp_path / "back", "--config", whole)
    assert_same_weights(tmp_path / "back", whole)

    key = "mtp.layers.0.self_attn.k_proj.weight"
    faults = [(key, lambda w: w.pop(key)), (key, lambda w: w.update({key: w[key][1:]}))]
    faults += [("experts", lambda w, name=name: w.pop(name)) for name in layer if ".experts." in name][:1]
    faults += [(name, lambda w, name=name: w.pop(name)) for name in [*PREDICTION, *norms]]
    for i, (word, change) in enumerate(faults):
        broken = edited(whole, tmp_path / f"broken-{i}", change)
        assert word in cli.refusal(checkpoint, tmp_path / "no", "--config", broken)


def test_a_dropped_prediction_layer_leaves_a_true_config(original, tmp_path):
    cli.convert(original, tmp_path / "bare", "--to", "hf", "--drop", "mtp.*")
    assert read_config(tmp_path / "bare")["text_config"]["mtp_num_hidden_layers"] == 0
    extra = edited(original, tmp_path / "extra", lambda w: w.update({"v_head.weight": np.ones(2, BF16)}))
    cli.convert(extra, tmp_path / "kept", "--to", "hf", "--drop", "v_head.*")
    assert_whole(tmp_path / "kept", original)

    model = stream_models.make_model(tmp_path, stream_models.CONFIGS["deepseek3"])
    layer = f"model.layers.{read_config(model)['num_hidden_layers']}.*"
    cli.convert(model, tmp_path / "deepseek", "--to", "hf", "--drop", layer)
    assert read_config(tmp_path / "deepseek") == read_config(model) | dict(num_nextn_predict_layers=0)


def test_a_resized_model_gets_the_prediction_layer_that_its_run_did_without(tmp_path):
    model = stream_models.make_model(tmp_path, stream_models.CONFIGS["deepseek3"])
    cli.convert(model, tmp_path / "wanted", "--to", "hf", "--vocab-size", 120)
    cli.convert(model, tmp_path / "maxtext", "--vocab-size", 120)
    assert cli.convert(tmp_path / "maxtext", tmp_path / "back", "--drop", "mtp_block")["warnings"] == []
    assert_same_weights(tmp_path / "back", tmp_path / "wanted")


ADAPTED = ["model.language_model.layers.3.self_attn.o_proj", "model.visual.blocks.0.attn.qkv"]


@pytest.mark.parametrize("flags", [[], ["--dtype", "float32"]], ids=["stored", "float32"])
def test_an_adapter_is_merged_into_the_originals_tower_too(original, checkpoint, tmp_path, flags):
    adapter = adapter_of(original, tmp_path / "adapter", ADAPTED, ["model.visual.merger.linear_fc2"])
    cli.convert(original, tmp_path / "wanted", "--to", "hf", "--adapter", adapter, *flags)
    report = cli.convert(checkpoint, tmp_path / "merged", "--adapter", adapter, *flags)
    assert [each["name"] for each in report["left_out"]] == ["step"]
    assert_same_weights(tmp_path / "merged", tmp_path / "wanted")


def test_an_import_that_leaves_out_an_adapted_tower_says_how_to_get_it_back(original, tmp_path):
    adapter = adapter_of(original, tmp_path / "adapter", ADAPTED)
    (warning,) = cli.convert(original, tmp_path / "maxtext", "--adapter", adapter)["warnings"]
    assert "model.visual" in warning
    assert_text_model(tmp_path / "text", cli.convert(tmp_path / "maxtext", tmp_path / "text"))
    assert "the merge of" in cli.refusal(tmp_path / "maxtext", tmp_path / "no", "--config", original)
    cli.convert(original, tmp_path / "wanted", "--to", "hf", "--adapter", adapter)
    cli.convert(tmp_path / "maxtext", tmp_path / "back", "--config", tmp_path / "wanted")
    assert_same_weights(tmp_path / "back", tmp_path / "wanted")

    text_only = adapter_of(original, tmp_path / "text-adapter", ADAPTED[:1])
    assert cli.convert(original, tmp_path / "plain", "--adapter", text_only)["warnings"] == []
    assert cli.convert(tmp_path / "plain", tmp_path / "whole")["original"] == str(original)


def test_a_prediction_layers_copy_follows_a_merged_head(tmp_path):
    model = stream_models.make_model(tmp_path, stream_models.CONFIGS["deepseek3"])
    adapter = adapter_of(model, tmp_path / "adapter", ["model.layers.1.self_attn.o_proj"], ["lm_head"])
    cli.convert(model, tmp_path / "merged", "--to", "hf", "--adapter", adapter)
    weights = read_weights(tmp_path / "merged")
    (copy,) = (array for name, array in weights.items() if name.endswith("shared_head.head.weight"))
    assert copy.tobytes() == weights["lm_head.weight"].tobytes()


def test_the_config_counts_a_prediction_layer_that_only_the_checkpoint_has(tmp_path):
    model = m3_models.make_model(tmp_path / "hf", m3_models.CONFIGS["qwen3.8-flash-next"])
    cli.convert(model, tmp_path / "maxtext")
    cli.convert(model, tmp_path / "without", "--to", "hf", "--drop", "mtp.*")
    cli.convert(unrecorded(tmp_path / "maxtext"), tmp_path / "back", "--config", tmp_path / "without")
    assert read_config(tmp_path / "back") == read_config(model)


def test_a_table_of_the_original_is_not_left_at_another_vocabulary(original, tmp_path):
    table = {"mtp.embed_tokens.weight": read_weights(original)["model.language_model.embed_tokens.weight"]}
    model = edited(original, tmp_path / "hf", lambda weights: weights.update(table), image_token_id=110)
    cli.convert(model, tmp_path / "maxtext")
    assert "mtp.embed_tokens" in cli.refusal(tmp_path / "maxtext", tmp_path / "no", "--vocab-size", 130)
    assert "image_token_id" in cli.refusal(model, tmp_path / "no", "--to", "hf", "--vocab-size", 100)
