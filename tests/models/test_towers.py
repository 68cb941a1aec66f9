"""The towers that MaxText has a place for: carried, left out, and trained under the launcher."""

import functools

import numpy as np
import pytest

from support import cli, launched, named_class, stock_converter, stock_maxtext, stock_transformers, towers
from support.conditions import full
from support.families import TOKENS
from support.launcher_models import changed
from support.weights import BF16, assert_same_weights, edited, read_config, read_weights, write_weights

QWENS = ("qwen3-vl", "qwen3-vl-moe", "qwen3.5")
RANDOM = np.random.default_rng(0)
# Both take the patches one after another, though MaxText gives them the shape of an image.
PATCHES, GRID = RANDOM.normal(size=(6 * 6, 3 * 2 * 4 * 4)).astype(np.float32), (1, 6, 6)


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """whole(name) is the folder of a random model with its towers, as transformers saves it."""

    def scatter(weights):
        for name, array in sorted(weights.items()):
            if array.ndim == 1:
                usual = float("std_scale" in name) if "std_" in name else array.astype("f4")
                weights[name] = (usual + RANDOM.normal(0, 0.1, array.shape)).astype(BF16)

    @functools.cache
    def model(name):
        folder = tmp_path_factory.mktemp(name)
        return edited(named_class.make_model(folder / "saved", towers.WHOLE[name]), folder / "hf", scatter)

    return model


def tower_of(model):
    return {name for name in read_weights(model) if ".visual." in name}


def assert_close(ours, theirs, tolerance):
    print("largest difference", np.abs(ours - theirs).max(), "of", np.abs(theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["qwen3-vl", *map(full, ["qwen3.5", "qwen3.5-moe", "qwen3-omni", "weaver"])])
def test_maxtext_meets_the_image_features_of_a_qwen(whole, tmp_path, name):
    args = cli.convert(whole(name), tmp_path / "maxtext", "--multimodal")["maxtext_args"]
    ours = stock_maxtext.image_features(args, PATCHES.reshape(1, 3, 2, 6 * 4, 6 * 4))
    # MaxText's mergers have the tanh form of GELU.
    assert_close(ours, towers.qwen_features(whole(name), PATCHES, GRID), 5e-3)


def test_maxtext_meets_the_image_features_of_gemma_4(whole, tmp_path):
    args = cli.convert(whole("gemma4"), tmp_path / "maxtext", "--multimodal", "--layout", "unscanned")
    image = RANDOM.uniform(size=(14 * 4, 20 * 4, 3)).astype(np.float32)
    ours = stock_maxtext.image_features(args["maxtext_args"], image[None])
    assert_close(ours[0, 0], towers.gemma4_features(whole("gemma4"), image, patch=2), 1e-3)


def test_maxtext_meets_the_image_features_of_llama_4(whole, tmp_path):
    args = cli.convert(whole("llama4"), tmp_path / "maxtext", "--multimodal")["maxtext_args"]
    tiles = RANDOM.normal(size=(2, 3, 12, 12)).astype(np.float32)
    ours = stock_maxtext.image_features(args, tiles[None])
    assert_close(ours[0], towers.llama4_features(whole("llama4"), tiles), 1e-3)


@pytest.mark.full
def test_maxtext_meets_the_audio_features_of_qwen3_omni(whole, tmp_path):
    args = cli.convert(whole("qwen3-omni"), tmp_path / "maxtext", "--multimodal")["maxtext_args"]
    spectrogram = RANDOM.normal(size=(12, 200)).astype(np.float32)
    ours = stock_maxtext.audio_features(args, spectrogram[None])
    assert_close(ours[0], towers.audio_features(whole("qwen3-omni"), spectrogram), 5e-3)


def test_an_audio_tower_that_maxtext_runs_otherwise_is_left_off(whole, tmp_path):
    thinker = read_config(whole("qwen3-omni"))["thinker_config"]
    thinker["audio_config"]["n_window_infer"] = 800
    model = edited(whole("qwen3-omni"), tmp_path / "hf", thinker_config=thinker)
    assert "use_audio=false" in cli.convert(model, tmp_path / "maxtext", "--multimodal")["maxtext_args"]

    without = ["--drop", "audio_encoder"]
    cli.convert(tmp_path / "maxtext", tmp_path / "back", *without)
    assert_same_weights(tmp_path / "back", model)
    model.rename(tmp_path / "moved")
    assert "no audio tower" in cli.refusal(tmp_path / "maxtext", tmp_path / "output", *without)


def test_qwen3_omni_speaks_only_with_the_talker_of_its_original(whole, tmp_path):
    talker = {"talker.codec_head.weight": np.ones((3, 4), BF16), "code2wav.alpha": np.ones(4, BF16)}
    model = edited(whole("qwen3-omni"), tmp_path / "hf", lambda w: w.update(talker), enable_audio_output=True)
    cli.convert(model, tmp_path / "maxtext", "--multimodal")
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model)
    assert read_config(tmp_path / "back") == read_config(model)
    model.rename(tmp_path / "moved")
    cli.convert(tmp_path / "maxtext", tmp_path / "mute")
    assert_same_weights(tmp_path / "mute", whole("qwen3-omni"))
    assert read_config(tmp_path / "mute") == read_config(whole("qwen3-omni"))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3-omni", []),
        ("weaver", []),
        full("qwen3-omni", ["--multimodal"]),
        full("weaver", ["--multimodal"]),
        full("llama4", ["--multimodal"]),
    ],
)
def test_maxtext_meets_the_logits_of_the_whole_model(whole, tmp_path, name, flags):
    args = cli.convert(whole(name), tmp_path / "maxtext", *flags)["maxtext_args"]
    assert_close(stock_maxtext.logits(args, TOKENS), towers.logits(whole(name), TOKENS), 1e-3)


@pytest.mark.parametrize("name", ["gemma4", "llama4", "qwen3-omni", "weaver"])
def test_it_comes_back_whole_or_as_a_text_model(whole, tmp_path, name):
    model = whole(name)
    for layout, flags in {"text": [], "multimodal": ["--multimodal"]}.items():
        there = cli.convert(model, tmp_path / layout, *flags)
        assert bool(there["left_out"]) != bool(flags)
        cli.run("check", tmp_path / layout, "--against", model)
        back = cli.convert(tmp_path / layout, tmp_path / f"{layout}-back")
        assert back["original"] == (None if flags else str(model))
        assert_same_weights(tmp_path / f"{layout}-back", model)
        assert read_config(tmp_path / f"{layout}-back") == read_config(model)
    cli.convert(tmp_path / "multimodal", tmp_path / "alone", "--text-only")
    assert read_config(tmp_path / "alone")["architectures"][0].endswith("ForCausalLM")
    assert_close(named_class.logits(tmp_path / "alone", TOKENS), towers.logits(model, TOKENS), 1e-5)


@pytest.mark.parametrize("name", ["qwen3-omni", "weaver"])
def test_verify_runs_the_text_model(whole, tmp_path, name):
    reference = dict(input_ids=np.array(TOKENS), logits=towers.logits(whole(name), TOKENS))
    file = write_weights(tmp_path / "reference.safetensors", reference)
    assert cli.report("verify", whole(name), "--logits", file)["max_abs"] < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma4", "llama4", "qwen3-omni", "weaver"])
def test_the_towers_are_those_of_maxtexts_converter(whole, tmp_path, name):
    report = cli.convert(whole(name), tmp_path / "ours", "--multimodal", "--layout", "unscanned")
    stock = stock_converter.convert(name, whole(name), tmp_path / "stock", report["maxtext_args"], devices=16)
    ours, theirs = cli.digests(tmp_path / "ours"), cli.digests(stock)
    assert any("vision_encoder" in path for path in theirs)
    assert ours.keys() == theirs.keys()
    folded = {"params/params/token_embedder/embedding"} if name == "gemma4" else set()
    assert {path for path in ours if ours[path] != theirs[path]} == folded


@pytest.mark.parametrize("name", ["qwen3-omni", "weaver"])
def test_an_adapter_of_the_whole_model_goes_there_and_back(whole, tmp_path, name):
    model = whole(name)
    wanted = towers.make_adapter(model, tmp_path / "adapter", TOKENS)
    cli.convert(tmp_path / "adapter", tmp_path / "factors", "--config", model)
    cli.convert(tmp_path / "factors", tmp_path / "again", "--config", model)
    assert_same_weights(tmp_path / "again", tmp_path / "adapter")
    cli.convert(
        model, tmp_path / "merged", "--to", "hf", "--adapter", tmp_path / "adapter", "--dtype", "float32"
    )
    assert_close(towers.logits(tmp_path / "merged", TOKENS), wanted, 1e-3)


@pytest.mark.parametrize("family", QWENS)
def test_without_its_tower_it_comes_back_as_a_text_model(tiny, tmp_path, family):
    report = cli.convert(tiny(family), tmp_path / "maxtext")
    assert {each["name"] for each in report["left_out"]} == tower_of(tiny(family))
    cli.convert(tmp_path / "maxtext", tmp_path / "back", "--text-only")
    assert read_config(tmp_path / "back")["architectures"][0].endswith("ForCausalLM")
    exported, source = (stock_transformers.logits(each, TOKENS) for each in (tmp_path / "back", tiny(family)))
    np.testing.assert_allclose(exported, source, rtol=0, atol=1e-5)
    assert cli.imported(tmp_path / "back", tmp_path / "again") == cli.digests(tmp_path / "maxtext")


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3-vl-moe"])
def test_maxtext_scans_qwen3_vl_without_its_tower(tiny, tmp_path, family):
    args = cli.convert(tiny(family), tmp_path / "maxtext")["maxtext_args"]
    assert "scan_layers=true" in args
    wanted = stock_transformers.logits(tiny(family), TOKENS)
    np.testing.assert_allclose(stock_maxtext.logits(args, TOKENS), wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("flags", [[], ["--multimodal"]], ids=["text", "multimodal"])
def test_check_knows_the_model_with_and_without_its_tower(tiny, tmp_path, flags):
    cli.convert(tiny("qwen3-vl"), tmp_path / "maxtext", *flags)
    cli.run("check", tmp_path / "maxtext", "--against", tiny("qwen3-vl"))
    cli.run("check", tmp_path / "maxtext", "--against", tiny("qwen3-vl-moe"), status=1)


def transpose_experts(weights):
    weights.update({name: w.swapaxes(1, 2).copy() for name, w in weights.items() if ".experts." in name})


def test_experts_in_either_order_of_axes_come_back_in_it(tiny, tmp_path):
    model = edited(tiny("qwen3-vl-moe"), tmp_path / "hf", transpose_experts)
    published = cli.imported(tiny("qwen3-vl-moe"), tmp_path / "published", "--multimodal")
    assert cli.imported(model, tmp_path / "maxtext", "--multimodal") == published
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model)


def test_square_experts_in_the_published_order_are_refused(tmp_path):
    model = stock_transformers.make_model(tmp_path / "hf", changed("qwen3-vl-moe", moe_intermediate_size=24))
    assert "square" in cli.refusal(model, tmp_path / "output")


@pytest.mark.parametrize("is_converted", [full(False), True])
def test_a_tuned_qwen3_vl_answers_a_prompt_with_an_image(tiny, tmp_path, is_converted):
    """The run has the tower if its source does. Otherwise the export takes it from the original."""
    model = source = edited(tiny("qwen3-vl"), tmp_path / "hf", image_token_id=100)
    if is_converted:
        cli.convert(model, source := tmp_path / "text")
    run = launched.run(launched.TRAIN, tmp_path, steps=2, load_parameters_path=source)
    report = cli.convert(run.checkpoints, tmp_path / "out", "--dtype", "bfloat16")
    assert report["original"] == (str(model) if is_converted else None)
    assert tower_of(tmp_path / "out") == tower_of(model)
    tuned, other_image, before = (
        towers.answer(folder, patches, GRID, image_token=100)
        for folder, patches in [(tmp_path / "out", PATCHES), (tmp_path / "out", -PATCHES), (model, PATCHES)]
    )
    assert tuned.shape == (4, 112)
    assert np.abs(tuned - other_image).max() > 0.01
    assert np.abs(tuned - before).max() > 0.01


@pytest.mark.full
def test_a_run_from_hugging_face_records_its_original(tiny, tmp_path):
    run = launched.run(launched.TRAIN, tmp_path, steps=1, load_parameters_path=tiny("gemma3-vision"))
    assert cli.convert(run.checkpoints, tmp_path / "out")["original"] == str(tiny("gemma3-vision"))
    assert read_weights(tmp_path / "out").keys() == read_weights(tiny("gemma3-vision")).keys()


@pytest.mark.parametrize("lost", ["vision_encoder", "audio_encoder"])
def test_one_of_two_towers_is_not_left_behind_unasked(whole, tmp_path, lost):
    model = edited(whole("qwen3-omni"), tmp_path / "hf")
    cli.convert(model, tmp_path / "both", "--multimodal")
    cli.convert(tmp_path / "both", tmp_path / "one", "--to", "maxtext", "--drop", lost)
    model.rename(tmp_path / "moved")
    assert "--text-only" in cli.refusal(tmp_path / "one", tmp_path / "no")
    cli.convert(tmp_path / "one", tmp_path / "text", "--text-only")
    assert not any("visual" in name or "audio" in name for name in read_weights(tmp_path / "text"))
