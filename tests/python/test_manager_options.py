"""The manager's storage options, Tunix's two items, and how it ends."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorferry
from support import arrays, cli, processes, stock_orbax
from support.conditions import damage
from support.trees import bits
from tensorferry import CheckpointManager, Error

VALUES = arrays.values((256, 1024), np.float32)


def tuned(step):
    return dict(decoder=dict(w=VALUES + step), optimizer_state=dict(mu=VALUES - step))


@pytest.mark.parametrize(("zarr", "file"), [(2, ".zarray"), (3, "zarr.json")])
def test_orbax_reads_steps_without_ocdbt(tmp_path, zarr, file):
    with CheckpointManager(tmp_path, zarr=zarr, ocdbt=False) as manager:
        manager.save(1, dict(w=VALUES))
    assert (tmp_path / "1/default/w" / file).is_file()
    assert bits(stock_orbax.restore(tmp_path / "1/default")) == bits(dict(w=VALUES))


def test_another_zarr_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="zarr is 2 or 3, not 4"):
        CheckpointManager(tmp_path, zarr=4)


def test_tunixs_optimizer_is_an_item_of_its_own_and_can_be_damaged(tmp_path):
    with CheckpointManager(tmp_path, item="model_params") as manager:
        for step in (1, 2):
            manager.save(step, tuned(step))
    assert bits(stock_orbax.restore(tmp_path / "2/model_params")) == bits(dict(decoder=tuned(2)["decoder"]))
    assert bits(stock_orbax.restore(tmp_path / "2/optimizer_state")) == bits(tuned(2)["optimizer_state"])
    assert bits(tensorferry.load_state(tuned(0), state_path=tmp_path).state) == bits(tuned(2))
    damage(tmp_path / "2/optimizer_state", "flipped")
    with CheckpointManager(tmp_path) as manager:
        assert bits(manager.restore(target=tuned(0))) == bits(tuned(1))
    with CheckpointManager(tmp_path) as manager:
        assert manager.save(2, tuned(2))
    assert (tmp_path / "2.damaged").is_dir()


def test_both_items_are_completed_from_the_local_folder_that_is_left(tmp_path):
    def manager_of(index):
        tiers = dict(local_directory=tmp_path / f"local-{index}", local_save_interval_steps=1)
        return CheckpointManager(tmp_path / "run", item="model_params", save_interval_steps=10, **tiers)

    def save(index):
        with manager_of(index) as manager:
            manager.save(1, tuned(1))

    processes.run(2, save)
    shutil.rmtree(tmp_path / "local-0")
    restored = processes.run(2, lambda index: bits(manager_of(index).restore(target=tuned(0))))
    assert restored == [bits(tuned(1))] * 2
    assert not list((tmp_path / "run").iterdir())


def test_a_closed_manager_reads_and_does_not_save(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, dict(w=1))
    manager.close()
    with pytest.raises(Error, match="is closed"):
        manager.save(2, dict(w=2))
    assert (manager.all_steps(), manager.restore()) == ([1], dict(w=1))


@pytest.mark.parametrize("ending", ["", "del manager"])
def test_a_failed_last_save_that_nobody_waits_for_fails_the_script(tmp_path, ending):
    script = f"""
import atexit, resource, numpy, tensorferry
atexit.register(print, "older handlers run")
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
manager = tensorferry.CheckpointManager("run")
manager.save(1, dict(w=numpy.ones(2**20)))
{ending}
"""
    variables = os.environ | dict(PYTHONPATH=str(cli.ROOT / "build/python"))
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"older handlers run\n")
    assert b"the last save failed" in done.stderr


def test_an_error_in_one_process_is_raised_in_all(tmp_path):
    def job(index):
        with pytest.raises(Error if index else ValueError, match="max_to_keep is at least 1"):
            CheckpointManager(tmp_path, max_to_keep=index)
        for faulty in (dict(compress="zip"), dict(local_directory=tmp_path)):
            with pytest.raises((Error, ValueError), match=r"zip|are both"):
                CheckpointManager(tmp_path, **faulty if index else {})
        with CheckpointManager(tmp_path) as manager:
            with pytest.raises(Error, match="w is a object"):
                manager.save(1, dict(w=object() if index else 1))
            with pytest.raises(Error, match="process 0 saves step 1, and process 1 step 2"):
                manager.save(1 + index, dict(w=1))
            manager.save(2, dict(w=2))
            with pytest.raises(TypeError if index else Error, match="step is int"):
                manager.restore("2" if index else 2)
            return manager.all_steps()

    assert processes.run(2, job) == [[2], [2]]
