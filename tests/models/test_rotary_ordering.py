"""Llama's rotary ordering is taken from a record or measured on the weights, and never assumed."""

import shutil

import numpy as np
import pytest

import tensorferry
from support import cli, rewrite, stock_peft
from support.weights import assert_same_weights, edited, read_weights

NAMES = dict(halves="llama3-8b", pairs="llama3.1-8b")
IDS = [[5, 17, 40, 3, 88, 61]]


@pytest.fixture
def base(tiny):
    return tiny("llama2")


@pytest.fixture
def config_alone(base, tmp_path):
    (tmp_path / "config").mkdir()
    return shutil.copy(base / "config.json", tmp_path / "config")


def unrecorded(source, folder, ordering, *flags):
    """As stock MaxText saves it."""
    report = cli.convert(source, folder / "recorded", "--model", NAMES[ordering], *flags)
    return rewrite.save(folder / "stock", rewrite.leaves(report["destination"]))


def trained(weights):
    rng = np.random.default_rng(0)
    for name, weight in weights.items():
        weights[name] = (weight + rng.normal(0, weight.astype("f4").std(), weight.shape)).astype(weight.dtype)


@pytest.mark.parametrize("ordering", NAMES)
def test_it_is_measured_on_weights_that_training_has_moved_far(base, tmp_path, ordering):
    tuned = edited(base, tmp_path / "tuned", trained)
    run = unrecorded(tuned, tmp_path, ordering)
    report = cli.convert(run, tmp_path / "out", "--config", base)
    assert f"the rotary ordering is `{ordering}`, as measured against {base}" in report["notes"]
    assert_same_weights(tmp_path / "out", tuned)
    (other,) = (name for form, name in NAMES.items() if form != ordering)
    assert "but the weights resemble" in cli.refusal(run, tmp_path / "no", "--config", base, "--model", other)
    assert cli.report("diff", run, tuned)["equal"]
    assert cli.report("verify", run, "--against", tuned)["ok"]
    assert cli.report("verify", tuned, "--against", run)["ok"]


def test_with_only_a_config_every_command_asks_for_the_model(base, config_alone, tmp_path):
    run, out = unrecorded(base, tmp_path, "pairs"), tmp_path / "out"
    stock_peft.make_adapter(base, tmp_path / "lora", IDS)
    for words in (
        ["convert", run, out],
        ["convert", run, out, "--to", "maxtext", "--adapter", tmp_path / "lora"],
        ["verify", run, "--against", run],
        ["generate", run, "--ids", "1"],
    ):
        assert "pass --model" in cli.error(*words, "--config", config_alone)
    report = cli.convert(run, tmp_path / "unscanned", "--layout", "unscanned", "--config", config_alone)
    assert not any(word.startswith("base_emb_dim") for word in report["maxtext_args"])
    cli.convert(run, out, "--config", config_alone, "--model", NAMES["pairs"])
    assert_same_weights(out, base)


def test_unrelated_weights_measure_nothing_and_then_a_record_counts(base, tmp_path):
    def shuffled(weights):
        rng = np.random.default_rng(0)
        weights.update(
            {name: rng.permutation(each.ravel()).reshape(each.shape) for name, each in weights.items()}
        )

    other = edited(base, tmp_path / "other", shuffled)
    run = unrecorded(other, tmp_path, "pairs")
    assert "pass --model" in cli.refusal(run, tmp_path / "out", "--config", base)
    assert "pass --model" in cli.error("diff", run, base)
    cli.convert(base, tmp_path / "start", "--model", NAMES["pairs"])
    cli.convert(run, tmp_path / "out", "--config", tmp_path / "start")
    assert_same_weights(tmp_path / "out", other)


def test_diff_follows_the_records_of_two_conversions(base, tmp_path):
    for ordering, name in NAMES.items():
        cli.convert(base, tmp_path / ordering, "--model", name)
    assert cli.report("diff", tmp_path / "halves", tmp_path / "pairs")["equal"]
    # The same bits under the other record are another model.
    copy = rewrite.save(tmp_path / "copy", rewrite.leaves(tmp_path / "pairs/0/items"))
    cli.convert(
        copy,
        tmp_path / "wrong",
        "--to",
        "maxtext",
        "--config",
        base,
        "--model",
        NAMES["halves"],
        "--allow",
        "mismatch",
    )
    differing = cli.report("diff", tmp_path / "wrong", tmp_path / "pairs", status=1)["differing"]
    assert {each["name"].split("/")[-2] for each in differing} == {"query", "key"}


@pytest.mark.parametrize("module", ["q_proj", "v_proj"])
def test_an_adapter_needs_it_only_for_queries_and_keys(base, tmp_path, module):
    stock_peft.make_adapter(base, tmp_path / "lora", IDS, target_modules=[module])
    run = unrecorded(tmp_path / "lora", tmp_path, "pairs", "--config", base)
    flags = ["--config", base, "--lora-alpha", 8]
    if module == "q_proj":
        assert "pass --model" in cli.refusal(run, tmp_path / "out", *flags)
        assert "pass --model" in cli.refusal(base, tmp_path / "out", "--adapter", run, *flags[2:])
        flags[1] = cli.convert(base, tmp_path / "start", "--model", NAMES["pairs"])["destination"]
    cli.convert(run, tmp_path / "out", *flags)
    expected = read_weights(tmp_path / "lora")
    for name, factor in read_weights(tmp_path / "out").items():
        np.testing.assert_allclose(factor, expected[name], rtol=1e-6)


def test_a_restore_refuses_the_name_of_the_other_ordering(base, tmp_path):
    cli.convert(base, tmp_path / "pairs", "--model", NAMES["pairs"])
    target = tensorferry.restore(tmp_path / "pairs")
    with pytest.raises(tensorferry.MismatchError, match="records the rotary ordering `pairs`"):
        tensorferry.restore(tmp_path / "pairs", target, model=NAMES["halves"])
    for mistyped in (dict(config=tmp_path / "nowhere"), dict(recipe=tmp_path / "nowhere.yaml")):
        with pytest.raises(tensorferry.MismatchError, match="records the rotary ordering `pairs`"):
            tensorferry.restore(tmp_path / "pairs", target, model=NAMES["halves"], **mistyped)
