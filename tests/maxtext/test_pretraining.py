"""Pre-training through the launcher, judged by stock MaxText's uninterrupted run."""

import itertools
import json
import shutil

import pytest

from support import cli
from support.conditions import assert_mentions, damage, full
from support.launched import TRAIN, run, sized

LLAMA = sized("llama2-7b")
MODELS = {
    "gpt3": dict(model_name="gpt3-52k"),
    "gemma2": sized("gemma2-2b", layers=1) | dict(sliding_window_size=7),
    "llama2": LLAMA,
}
FOUR = dict(devices=4, ici_fsdp_parallelism=2, ici_tensor_parallelism=2)


def cases(*quick):
    every = itertools.product(MODELS, (1, 4), ("synthetic", "grain"))
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.full) for case in every]


def between(losses, first, end):
    return {step: losses[step] for step in range(first, end)}


def is_ours(step):
    return any(step.glob("*/tensorferry.json"))


@pytest.fixture
def flags(grain):
    return LLAMA | grain


@pytest.fixture
def stock(reference, flags):
    return reference(**flags)


def begun(stock, folder, *steps):
    """`folder` with those steps of the stock run."""
    for step in map(str, steps):
        shutil.copytree(stock.checkpoints / step, folder / "run/checkpoints" / step)
    return folder


def case_flags(model, devices, data, grain):
    return MODELS[model] | (FOUR if devices == 4 else {}) | (grain if data == "grain" else {})


@pytest.mark.parametrize(("model", "devices", "data"), cases())
def test_a_stopped_run_resumes_with_the_losses_of_stock(reference, grain, tmp_path, model, devices, data):
    flags = case_flags(model, devices, data, grain)
    stock = reference(**flags)
    first, second = run(TRAIN, tmp_path, steps=2, **flags), run(TRAIN, tmp_path, steps=6, **flags)
    assert (first.losses, second.losses) == (between(stock.losses, 0, 2), between(stock.losses, 2, 6))
    assert len(set(stock.losses.values())) > 4
    assert (stock.steps, second.steps) == ([0, 2, 4, 5], [0, 1, 2, 4, 5])
    assert all(is_ours(second.checkpoints / str(step)) for step in second.steps)


@pytest.mark.parametrize(("model", "devices", "data"), cases(("llama2", 1, "grain")))
def test_a_run_goes_from_stock_to_ours_and_back(reference, grain, tmp_path, model, devices, data):
    flags = case_flags(model, devices, data, grain)
    stock = reference(**flags)
    ours = run(TRAIN, begun(stock, tmp_path, 0), steps=4, **flags)
    back = run(TRAIN, tmp_path, ours=False, steps=6, **flags)
    assert (ours.losses, back.losses) == (between(stock.losses, 1, 4), between(stock.losses, 4, 6))
    assert len(set(stock.losses.values())) > 4
    assert {step: is_ours(back.checkpoints / str(step)) for step in back.steps} == {
        step: step in (2, 3) for step in (0, 2, 3, 4, 5)
    }


@pytest.mark.parametrize("stock_resumes", [False, full(True)])
def test_the_storage_and_retention_flags_keep_their_meaning(stock, flags, tmp_path, stock_resumes):
    flags |= dict(checkpoint_storage_use_ocdbt=False, checkpoint_storage_use_zarr3=False)
    flags |= dict(async_checkpointing=False, checkpoint_period=1, max_num_checkpoints_to_keep=2)
    ours = run(TRAIN, tmp_path, steps=4, **flags)
    assert ours.steps == [2, 3]
    item = ours.checkpoints / "3/items"
    assert (item / "step/.zarray").is_file()
    assert not (item / "manifest.ocdbt").exists()
    assert json.loads((item.parent / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]["scan_layers"]
    if stock_resumes:
        assert run(TRAIN, tmp_path, ours=False, steps=6, **flags).losses == between(stock.losses, 4, 6)


@pytest.mark.parametrize("how", ["flipped", full("truncated")])
def test_a_damaged_last_step_is_trained_and_saved_anew(stock, flags, tmp_path, how):
    """MaxText would take step 5 for the end of the run."""
    last = begun(stock, tmp_path, 4) / "run/checkpoints/5"
    cli.convert(stock.checkpoints / "5", last, "--to", "orbax")  # Stock's has no checksums.
    damage(last, how)
    ours = run(TRAIN, tmp_path, steps=6, **flags)
    assert ours.losses == between(stock.losses, 5, 6)
    assert "step 5 is damaged" in ours.log
    assert (ours.checkpoints / "5.damaged").is_dir()
    assert cli.report("check", last)["ok"]


@pytest.mark.full
def test_a_damaged_step_of_stock_is_passed_over(stock, flags, tmp_path):
    damage(begun(stock, tmp_path, 2, 4) / "run/checkpoints/4", "truncated")
    ours = run(TRAIN, tmp_path, steps=6, **flags)
    assert ours.losses == between(stock.losses, 3, 6)
    assert is_ours(ours.checkpoints / "4")


def test_the_emergency_tier_resumes_from_the_local_folder_or_without_it(stock, flags, tmp_path):
    local = tmp_path / "local"
    local.mkdir()
    flags |= dict(
        enable_emergency_checkpoint=True, local_checkpoint_directory=local, local_checkpoint_period=1
    )
    first = run(TRAIN, tmp_path / "kept", steps=4, save_checkpoint_on_completion=False, **flags)
    assert first.steps == [0, 2]
    shutil.copytree(tmp_path / "kept", tmp_path / "wiped")
    kept = run(TRAIN, tmp_path / "kept", steps=6, **flags)
    assert kept.losses == between(stock.losses, 4, 6)
    assert kept.steps == [0, 2, 4, 5]
    shutil.rmtree(local)
    local.mkdir()
    assert run(TRAIN, tmp_path / "wiped", steps=6, **flags).losses == between(stock.losses, 3, 6)


@pytest.mark.full
def test_a_failed_save_stops_the_run(stock, flags, tmp_path):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/checkpoints/2.orbax-checkpoint-tmp").write_text("in the way")
    failed = run(TRAIN, tmp_path, steps=6, status=2, **flags)
    assert_mentions(failed.log, "error: ", "2.orbax-checkpoint-tmp")
    assert failed.steps == [0]


@pytest.mark.full
@pytest.mark.parametrize(
    "more",
    [
        dict(scan_layers=False, dropout_rate=0.1),
        dict(opt_type="muon"),
        dict(opt_type="sgd", weight_dtype="bfloat16"),
        dict(quantization="int8"),
    ],
    ids=lambda flags: next(iter(flags)) + "=" + str(next(iter(flags.values()))),
)
def test_other_states_go_from_stock_to_ours_and_back(reference, tmp_path, more):
    stock = reference(**LLAMA | more)
    ours = run(TRAIN, begun(stock, tmp_path, 0), steps=4, **LLAMA | more)
    back = run(TRAIN, tmp_path, ours=False, steps=6, **LLAMA | more)
    assert ours.losses | back.losses == between(stock.losses, 1, 6)


@pytest.mark.full
def test_an_offloaded_optimizer_resumes(reference, tmp_path):
    """Stock MaxText cannot resume such a run: it leaves the step on the device."""
    flags = LLAMA | dict(optimizer_memory_host_offload=True)
    stock = reference(**flags)
    assert run(TRAIN, begun(stock, tmp_path, 2), steps=6, **flags).losses == between(stock.losses, 3, 6)
