"""Pre-training under Orbax's manager, with the hook."""

import functools
import shutil

import numpy as np
import pytest

from support import cli, launched, overlays, stock_maxtext, stock_transformers
from support.conditions import assert_mentions
from support.families import TOKENS
from support.forked import forked
from support.launched import TRAIN, assert_hooked
from support.launcher_models import LLAMA3_2
from support.weights import digests, read_weights
from tensorferry.maxtext._launch import patch_maxtext

FLOAT32 = dict(dtype="float32", weight_dtype="float32")
CONTINUOUS = dict(enable_continuous_checkpointing=True)


@pytest.fixture(scope="module")
def llama3_2(tmp_path_factory):
    """It has the rotary ordering of Llama 3.1, and frequencies that only the launcher computes."""
    return stock_transformers.make_model(tmp_path_factory.mktemp("llama3.2") / "hf", LLAMA3_2)


def exported(run, folder):
    cli.convert(run.checkpoints, folder)
    return digests(read_weights(folder))


@pytest.mark.parametrize(
    "flags", [CONTINUOUS, pytest.param({}, marks=pytest.mark.full)], ids=["continuous", "usual"]
)
def test_a_run_from_hugging_face_resumes_without_it_and_exports(llama3_2, grain, tmp_path, flags):
    base = shutil.copytree(llama3_2, tmp_path / "base")
    run = functools.partial(launched.run, TRAIN, load_parameters_path=base, **FLOAT32 | grain)
    whole = run(tmp_path / "whole", steps=4)
    first = run(tmp_path / "parts", steps=2, **flags)
    assert "tensorferry.rope.factor=32" in first.log
    shutil.rmtree(base)
    base.symlink_to(base)  # It cannot even be looked at.
    refused = run(tmp_path / "parts", steps=4, status=2, normalization_layer_epsilon=0.5, **flags)
    assert_mentions(refused.log, "normalization_layer_epsilon was", "TENSORFERRY_ALLOW=model")
    second = run(tmp_path / "parts", steps=4, **flags)
    assert len(first.losses) == len(second.losses) == 2
    assert first.losses | second.losses == whole.losses
    assert_hooked(second, "items")
    assert exported(second, tmp_path / "out") == exported(whole, tmp_path / "expected")
    assert exported(second, tmp_path / "again").keys() == digests(read_weights(llama3_2)).keys()


@pytest.mark.full
def test_a_run_moves_between_our_manager_and_orbaxs_at_every_step(reference, grain, tmp_path):
    flags = launched.sized("llama2-7b") | grain
    orbax = dict(async_checkpointing_timeout_secs=600)
    losses = {}
    for steps in range(1, 5):
        more = orbax if steps % 2 == 0 else {}
        done = launched.run(TRAIN, tmp_path, steps=steps, max_num_checkpoints_to_keep=1, **flags | more)
        assert ("Orbax's manager keeps the steps" in done.log) == bool(more)
        losses |= done.losses
    assert losses == {step: reference(**flags).losses[step] for step in range(4)}
    assert done.steps == [3]


@pytest.mark.full
def test_maxtexts_own_loader_is_given_a_conversion(tiny, tmp_path):
    """Only that loader fuses the experts' weights."""

    @forked
    def logits():
        launched.prepare(ours=True)
        patch_maxtext()
        flags = dict(load_parameters_path=model, base_output_directory=tmp_path, run_name="run")
        return stock_maxtext.logits.__wrapped__([], TOKENS, prefuse_moe_weights=True, **flags)

    model = tiny("qwen3-moe")
    np.testing.assert_allclose(logits(), stock_transformers.logits(model, TOKENS), rtol=0, atol=1e-3)
    assert list(tmp_path.glob("run/converted/trained-scanned-*/0/items"))


@pytest.mark.full
def test_diloco_saves_what_stock_does(tmp_path):
    """Stock MaxText 0.2.7 cannot resume such a run."""
    flags = launched.sized("llama2-7b") | dict(enable_diloco=True, diloco_sync_period=2)
    flags |= dict(devices=2, ici_diloco_parallelism=2, ici_fsdp_parallelism=1)
    ours, stock = (
        launched.run(TRAIN, tmp_path / str(ours), ours=ours, steps=3, **flags) for ours in (True, False)
    )
    assert len(ours.losses) == 3
    assert ours.losses == stock.losses
    assert_hooked(ours, "items")
    assert cli.digests(ours.checkpoints / "2") == cli.digests(stock.checkpoints / "2")


@pytest.mark.full
def test_maxtext_0_2_5_trains_resumes_and_exports():
    test = f"{__file__}::test_a_run_from_hugging_face_resumes_without_it_and_exports[usual]"
    overlays.run_tests("older-maxtext", dict(maxtext="0.2.5"), test)
