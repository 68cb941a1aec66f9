"""Multi-token-prediction layers, which a model is complete with or without."""

import jax
import numpy as np
import pytest

import tensorferry
from support import cli, stock_orbax, stock_transformers
from support.conditions import assert_mentions
from support.families import TOKENS
from support.stream_models import CONFIGS, make_model
from support.weights import (
    assert_same_weights,
    digests,
    edited,
    flatten,
    read_config,
    read_weights,
    write_weights,
)

LAYER = "model.layers.3."
COPIES = {f"{LAYER}embed_tokens.weight", f"{LAYER}shared_head.head.weight"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("deepseek3"), CONFIGS["deepseek3"])


def without(start):
    def change(weights):
        for name in [name for name in weights if name.startswith(start)]:
            del weights[name]

    return change


@pytest.mark.parametrize("counted", [0, 1])
@pytest.mark.parametrize("absent", [(), tuple(COPIES), LAYER], ids=["all", "no-copies", "no-layer"])
def test_what_the_files_hold_comes_back_whatever_the_config_counts(model, tmp_path, counted, absent):
    source = edited(model, tmp_path / "hf", without(absent), num_nextn_predict_layers=counted)
    report = cli.convert(source, tmp_path / "maxtext")
    assert {each["name"] for each in report["left_out"]} == (set() if absent else COPIES)
    assert any("mtp_block" in name for name in cli.digests(tmp_path / "maxtext")) == (absent != LAYER)
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", source)
    assert read_config(tmp_path / "back") == read_config(source)


def test_several_prediction_layers_come_back(model, tmp_path):
    def add_another(weights):
        first = {name: array for name, array in weights.items() if name.startswith(LAYER)}
        for name, array in first.items():
            weights[name.replace(LAYER, "model.layers.4.")] = array if name in COPIES else -array

    source = edited(model, tmp_path / "hf", add_another, num_nextn_predict_layers=2)
    assert_mentions(cli.convert(source, tmp_path / "maxtext")["notes"], "mtp_num_layers=2")
    cli.convert(tmp_path / "maxtext", tmp_path / "back")
    assert_same_weights(tmp_path / "back", source)


@pytest.mark.parametrize("name", [f"{LAYER}hnorm.weight", "lm_head.weight"])
def test_a_missing_tensor_is_an_error_though_there_may_be_a_copy(model, tmp_path, name):
    assert name in cli.refusal(edited(model, tmp_path / "hf", without(name)), tmp_path / "maxtext")


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_restore_takes_them_only_if_its_target_has_them(model, tmp_path, is_converted):
    cli.convert(model, tmp_path / "with")
    cli.convert(edited(model, tmp_path / "hf", without(LAYER)), tmp_path / "without")
    for name in ("with", "without"):
        expected = tensorferry.restore(tmp_path / name)["params"]
        target = dict(params=jax.tree.map(np.zeros_like, expected))
        restored = tensorferry.restore(tmp_path / "with" if is_converted else model, target)
        assert digests(flatten(restored["params"])) == digests(flatten(expected))


def test_a_head_of_its_own_gets_a_warning_and_comes_from_the_original(model, tmp_path):
    head = f"{LAYER}shared_head.head.weight"
    source = edited(model, tmp_path / "hf", lambda weights: weights.update({head: -weights[head]}))
    (warning,) = cli.convert(source, tmp_path / "maxtext")["warnings"]
    assert_mentions(warning, head, "differs from lm_head.weight")
    assert cli.convert(tmp_path / "maxtext", tmp_path / "back")["original"] == str(source)
    assert_same_weights(tmp_path / "back", source)


@pytest.mark.parametrize("has_layer", [True, False])
def test_a_checkpoint_of_stock_maxtext_exports_with_a_config_that_counts_them(model, tmp_path, has_layer):
    source = edited(model, tmp_path / "hf", without(() if has_layer else LAYER))
    item = cli.convert(source, tmp_path / "maxtext")["destination"]
    stock = stock_orbax.save(tmp_path / "stock", stock_orbax.restore(item))
    described = edited(model, tmp_path / "described", num_nextn_predict_layers=int(not has_layer))
    (described / "model.safetensors").unlink()
    cli.convert(stock, tmp_path / "back", "--config", described)
    assert digests(read_weights(tmp_path / "back")) == digests(read_weights(source))
    assert read_config(tmp_path / "back")["num_nextn_predict_layers"] == int(has_layer)


def test_the_other_commands_take_a_model_with_them_for_the_one_without(model, tmp_path):
    text = edited(model, tmp_path / "hf", without(LAYER))
    cli.convert(model, tmp_path / "with")
    cli.convert(text, tmp_path / "without")
    for other in (text, tmp_path / "without"):
        cli.run("check", tmp_path / "with", "--against", other)
    assert (
        "mtp_block" in cli.run("check", tmp_path / "without", "--against", tmp_path / "with", status=1).stdout
    )
    assert_mentions(cli.report("diff", model, tmp_path / "without")["notes"], "multi-token-prediction")
    reference = dict(input_ids=np.array(TOKENS), logits=stock_transformers.logits(text, TOKENS))
    write_weights(tmp_path / "reference.safetensors", reference)
    for each in (model, tmp_path / "with"):
        cli.run("verify", each, "--logits", tmp_path / "reference.safetensors")
