"""The vision tower of Qwen3-VL and Qwen3.5: carried, left out, and trained under the launcher."""

import numpy as np
import pytest

from support import cli, launched, stock_maxtext, stock_transformers
from support.conditions import full
from support.families import FAMILIES, TOKENS, qwen_tower
from support.launcher_models import changed
from support.weights import assert_same_weights, edited, read_config, read_weights

QWENS = ("qwen3-vl", "qwen3-vl-moe", "qwen3.5")
WHOLE = {family: FAMILIES[family] for family in QWENS}
WHOLE["qwen3.5-moe"] = FAMILIES["qwen3.5-moe"] | dict(vision_config=qwen_tower())


def tower_of(model):
    return {name for name in read_weights(model) if ".visual." in name}


@pytest.mark.parametrize("family", [each if each == "qwen3-vl" else full(each) for each in WHOLE])
def test_maxtext_meets_the_image_features_of_transformers(tmp_path, family):
    model = stock_transformers.make_model(tmp_path / "hf", WHOLE[family])
    args = cli.convert(model, tmp_path / "maxtext", "--multimodal")["maxtext_args"]
    # Both take the patches one after another, though MaxText gives them the shape of an image.
    patches = np.random.default_rng(0).normal(size=(6 * 6, 3 * 2 * 4 * 4)).astype(np.float32)
    ours = stock_maxtext.image_features(args, patches.reshape(1, 3, 2, 6 * 4, 6 * 4))
    theirs = stock_transformers.image_features(model, patches, (1, 6, 6))
    print("largest difference", np.abs(ours - theirs).max(), "of", np.abs(theirs).max())
    # MaxText's mergers have the tanh form of GELU.
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-3)
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model)


@pytest.mark.parametrize("family", QWENS)
def test_without_its_tower_it_comes_back_as_a_text_model(tiny, tmp_path, family):
    report = cli.convert(tiny(family), tmp_path / "maxtext")
    assert {each["name"] for each in report["left_out"]} == tower_of(tiny(family))
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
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


@pytest.mark.full
@pytest.mark.parametrize("is_converted", [False, True])
def test_a_run_of_the_launcher_has_the_tower_if_its_source_does(tiny, tmp_path, is_converted):
    model = source = tiny("qwen3-vl")
    if is_converted:
        cli.convert(model, source := tmp_path / "text")
    run = launched.run(launched.TRAIN, tmp_path, steps=1, load_parameters_path=source)
    cli.convert(run.checkpoints, tmp_path / "out")
    assert tower_of(tmp_path / "out") == (set() if is_converted else tower_of(model))
    assert np.isfinite(stock_transformers.logits(tmp_path / "out", TOKENS)).all()
