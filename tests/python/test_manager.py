"""CheckpointManager in one process."""

import shutil
import signal

import grain
import jax
import numpy as np
import pytest

from support import arrays
from support.conditions import (
    assert_mentions,
    damage,
    devices_of_kind,
    each_device_kind,
    files,
    files_limited_to,
    warnings,
)
from support.forked import forked
from support.training import ROWS, batches
from support.trees import bits, mesh_of, sharding
from support.worker import in_worker
from tensorferry import CheckpointManager, DamagedError, Error

VALUES = arrays.values((512, 1024), np.float32)


def state(step):
    return dict(w=VALUES + step, step=step)


def run(directory, steps, **options):
    with CheckpointManager(directory, **options) as manager:
        return [step for step in steps if manager.save(step, state(step))]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_resumes(step, directory, **options):
    with CheckpointManager(directory, **options) as manager:
        assert bits(manager.restore(target=state(0))) == bits(state(step))


@pytest.mark.parametrize("asynchronous", [True, False])
def test_intervals_and_retention(tmp_path, asynchronous):
    options = dict(save_interval_steps=3, max_to_keep=2, keep_period=6, asynchronous=asynchronous)
    assert run(tmp_path, range(17), **options) == [0, 3, 6, 9, 12, 15]
    assert names(tmp_path) == ["0", "12", "15", "6"]
    with CheckpointManager(tmp_path, **options) as manager:
        assert [step for step in range(16, 22) if manager.should_save(step)] == [18, 21]
        assert manager.save(17, state(17), force=True)
        manager.wait_until_finished()
        assert (manager.all_steps(), manager.latest_step()) == ([0, 6, 12, 15, 17], 17)
        assert bits(manager.restore(6, state(0))) == bits(state(6))


def test_retention_spares_a_numbered_folder_that_is_no_step(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/results.csv").touch()
    run(tmp_path, [5, 6], max_to_keep=1)
    assert names(tmp_path) == ["1", "6"]


def test_a_folder_above_or_below_the_run_is_refused(tmp_path):
    run(tmp_path / "checkpoints", [5])
    for folder, said in ((tmp_path, "has no steps, but"), (tmp_path / "checkpoints/5", "is one checkpoint")):
        with pytest.raises(Error, match=said):
            CheckpointManager(folder)


def test_a_run_that_starts_anew_below_an_old_step_is_warned(tmp_path, caplog):
    run(tmp_path, [100])
    run(tmp_path, [1, 2])
    assert caplog.text.count("has step 100") == 1


def test_an_empty_run(tmp_path):
    with CheckpointManager(tmp_path / "new/run") as manager:
        assert (manager.all_steps(), manager.latest_step()) == ([], None)
        for step in (None, 3):
            with pytest.raises(Error, match="run"):
                manager.restore(step)


@pytest.mark.parametrize("option", ["max_to_keep", "keep_period", "save_interval_steps", "threads"])
def test_a_negative_count_is_refused_by_name(tmp_path, option):
    with pytest.raises(ValueError, match=option):
        CheckpointManager(tmp_path, **{option: -1})


def test_a_manager_that_is_dropped_finishes_its_save(tmp_path):
    CheckpointManager(tmp_path).save(1, state(1))
    assert_resumes(1, tmp_path)


def test_metadata(tmp_path):
    metadata = dict(scan_layers=True, lora=dict(rank=4, targets=["query"]), loss=float("inf"))
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, state(1), metadata=metadata)
        manager.save(2, state(2))
        assert (manager.metadata(1), manager.metadata(2)) == (metadata, {})


def data_loader():
    """Grain's other kind of iterator, whose state is bytes."""
    sampler = grain.samplers.IndexSampler(len(ROWS), shuffle=True, seed=0)
    return iter(grain.DataLoader(data_source=range(len(ROWS)), sampler=sampler))


@in_worker
@pytest.mark.parametrize("make", [batches, data_loader])
def test_an_iterator_is_saved_as_it_was_at_the_call(tmp_path, make):
    first, second = make(), make()
    next(first)
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, state(1), iterator=first)
        expected = [next(first) for _ in range(3)]
        manager.restore(iterator=second)
    np.testing.assert_array_equal([next(second) for _ in range(3)], expected)


@in_worker
def test_data_never_starts_again_in_silence(tmp_path):
    run(tmp_path, [1])
    with CheckpointManager(tmp_path) as manager, warnings() as notes:
        manager.restore(iterator=batches())
    assert_mentions(notes, "iterator")


@in_worker
@each_device_kind
@pytest.mark.parametrize("memory", ["512MiB", "64MiB"], ids=["staged", "outgrown"])
def test_buffers_may_be_donated_or_overwritten_as_soon_as_save_returns(tmp_path, device_kind, memory):
    ramp = np.arange(12 << 20, dtype=np.int32).reshape(-1, 4096)
    advance = jax.jit(lambda x: x + 1, donate_argnums=0)
    tree = dict(host=ramp.copy(), device=advance(jax.device_put(ramp - 1, sharding(mesh_of(4), None, "x"))))
    with devices_of_kind(device_kind), CheckpointManager(tmp_path, memory=memory) as manager:
        for step in range(2):
            manager.save(step, tree)
            tree["host"] += 1
            donated, tree["device"] = tree["device"], advance(tree["device"])
            assert donated.is_deleted()
        for step in range(2):
            assert all(np.array_equal(leaf, ramp + step) for leaf in manager.restore(step).values())


NEXT_CALLS = dict(
    save=lambda manager: manager.save(3, state(3)),
    wait=lambda manager: manager.wait_until_finished(),
    restore=lambda manager: manager.restore(),
    close=lambda manager: manager.close(),
)


@in_worker
@pytest.mark.parametrize("call", NEXT_CALLS)
def test_a_failed_save_is_raised_once_by_the_next_call_and_retires_nothing(tmp_path, call):
    run(tmp_path, [1])
    with files_limited_to(1 << 20), CheckpointManager(tmp_path, max_to_keep=1) as manager:
        assert manager.save(2, state(2))
        with pytest.raises(Error, match="too large"):
            NEXT_CALLS[call](manager)
    assert names(tmp_path) == ["1"]
    assert_resumes(1, tmp_path)


@in_worker
def test_a_failed_step_can_be_saved_again(tmp_path):
    with CheckpointManager(tmp_path, asynchronous=False) as manager:
        with files_limited_to(1 << 20), pytest.raises(Error):
            manager.save(1, state(1))
        assert manager.save(1, state(1))
    assert_resumes(1, tmp_path)


def test_a_step_is_not_saved_over(tmp_path):
    assert run(tmp_path, [1, 1]) == [1]
    with CheckpointManager(tmp_path, asynchronous=False) as manager:
        with pytest.raises(Error, match="1"):
            manager.save(1, state(5))
        manager.restore()
        assert not manager.save(1, state(5))
    assert_resumes(1, tmp_path)


@pytest.mark.parametrize("how", ["flipped", "truncated", "deleted"])
def test_a_damaged_step_is_passed_over_and_set_aside_when_it_is_saved_again(tmp_path, how):
    run(tmp_path, [1, 2])
    damage(tmp_path / "2", how)
    before = files(tmp_path)
    with CheckpointManager(tmp_path, max_to_keep=1) as manager:
        with warnings() as notes:
            assert bits(manager.restore(target=state(0))) == bits(state(1))
        assert_mentions(notes, "step 2", "damaged")
        with pytest.raises(DamagedError):
            manager.restore(2)
        assert files(tmp_path) == before
        assert manager.save(2, state(2))
    assert names(tmp_path) == ["2", "2.damaged"]
    assert_resumes(2, tmp_path)


def test_a_damaged_newer_step_does_not_crowd_out_whole_ones(tmp_path):
    run(tmp_path, [1, 9])
    damage(tmp_path / "9", "flipped")
    with CheckpointManager(tmp_path, max_to_keep=1) as manager:
        manager.restore()
        assert manager.save(2, state(2))
    assert_resumes(2, tmp_path)


def test_a_kill_during_a_save_leaves_the_step_before(tmp_path):
    @forked
    def die_in_step_2():
        run(tmp_path, [1])
        with files_limited_to(1 << 20, fatal=True):
            run(tmp_path, [2], max_to_keep=1)

    with pytest.raises(EOFError):
        die_in_step_2()
    with warnings() as notes:
        assert_resumes(1, tmp_path)
    assert_mentions(notes, "2.orbax-checkpoint-tmp")
    assert run(tmp_path, [2]) == [2]
    assert names(tmp_path) == ["1", "2"]
    assert_resumes(2, tmp_path)


@forked
def test_preemption_forces_the_next_save_and_waits_for_it(tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    with CheckpointManager(tmp_path, save_interval_steps=100, save_on_preemption=True) as manager:
        assert (manager.save(1, state(1)), manager.reached_preemption(1)) == (False, False)
        signal.raise_signal(signal.SIGTERM)
        assert (manager.save(2, state(2)), manager.reached_preemption(2)) == (True, True)
        assert names(tmp_path) == ["2"]
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.fixture
def tiers(tmp_path):
    options = dict(directory=tmp_path / "run", local_directory=tmp_path / "local")
    run(steps=range(1, 8), save_interval_steps=3, local_save_interval_steps=1, **options)
    return options


def test_each_tier_has_its_interval_and_its_retention(tiers):
    assert names(tiers["directory"]) == ["3", "6"]
    assert names(tiers["local_directory"]) == ["6", "7", "tensorferry-run.txt"]
    with CheckpointManager(**tiers) as manager:
        assert (manager.all_steps(), manager.latest_step()) == ([3, 6, 7], 7)


def test_the_local_tier_serves_without_the_persistent_one(tiers):
    shutil.rmtree(tiers["directory"])
    assert_resumes(7, **tiers)


@pytest.mark.parametrize("tier", ["directory", "local_directory"])
def test_either_tier_stands_in_for_damage_in_the_other(tiers, tier):
    damage(tiers["local_directory"] / "7", "flipped")
    damage(tiers[tier] / "6", "flipped")
    assert_resumes(6, **tiers)
