"""Tunix's fine-tuning of a whole model through the launcher."""

import shutil

import maxtext.trainers.post_train.sft.train_sft  # noqa: F401  Imported once, for all children.
import pytest

from support import cli
from support.conditions import damage
from support.launched import SFT, flags_of, run

FOUR = dict(devices=4, ici_fsdp_parallelism=2, ici_tensor_parallelism=2)


@pytest.fixture(scope="session")
def flags(tiny, grain, tmp_path_factory):
    base = cli.convert(tiny("llama2"), tmp_path_factory.mktemp("base") / "maxtext")
    return flags_of(base) | grain | dict(use_sft=False, dtype="float32", weight_dtype="float32")


@pytest.mark.parametrize("mesh", [{}, pytest.param(FOUR, marks=pytest.mark.full)], ids=["1", "4"])
def test_a_stopped_run_resumes_its_optimizer_and_its_data(reference, flags, tiny, tmp_path, mesh):
    stock = reference(SFT, **flags | mesh)
    flags = flags | mesh | dict(load_parameters_path=tiny("llama2"))
    first, second = run(SFT, tmp_path, steps=3, **flags), run(SFT, tmp_path, steps=6, **flags)
    assert len(first.losses) == len(second.losses) == 3
    assert first.losses | second.losses == stock.losses
    assert "reading past" not in second.log
    assert second.steps == [3, 4, 6]
    assert "not restored" not in second.log
    for item in ("model_params", "optimizer_state"):
        assert cli.digests(second.checkpoints / "6" / item) == cli.digests(stock.checkpoints / "6" / item)


@pytest.mark.full
def test_a_run_goes_from_stock_to_ours_and_back(reference, flags, tmp_path):
    stock = reference(SFT, **flags)
    for step in ("2", "4"):
        shutil.copytree(stock.checkpoints / step, tmp_path / "ours/run/checkpoints" / step)
    damage(tmp_path / "ours/run/checkpoints/4/optimizer_state", "truncated")
    ours = run(SFT, tmp_path / "ours", steps=6, max_num_checkpoints_to_keep=1, **flags)
    assert list(ours.losses.values()) == list(stock.losses.values())[2:]
    assert ours.steps == [6]
    # Stock starts its data again, so it is held against itself.
    shutil.copytree(stock.checkpoints / "6", tmp_path / "stock/run/checkpoints/6")
    back, own = (run(SFT, tmp_path / name, ours=False, steps=8, **flags) for name in ("ours", "stock"))
    assert len(back.losses) == 2
    assert back.losses == own.losses


def test_a_full_state_is_refused_and_not_ignored(flags, tmp_path):
    state = dict(load_parameters_path=None, load_full_state_path=flags["load_parameters_path"])
    failed = run(SFT, tmp_path, steps=2, status=2, **flags | state)
    assert failed.losses == {}
    assert "would ignore load_full_state_path=" in failed.log
