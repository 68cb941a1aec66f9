"""Unusual trees, folders and timings, where a checkpoint could be lost or a value silently wrong."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import tensorferry
from support.conditions import assert_mentions, devices_of_kind, each_device_kind, warnings
from support.trees import mesh_of, sharding
from support.worker import in_worker
from tensorferry import CheckpointManager


def run_script(script, folder):
    package = str(Path(tensorferry.__file__).parents[1])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {package!r})\n{script}"]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def test_a_checkpoint_beside_the_steps_is_not_one_of_them(tmp_path):
    with CheckpointManager(tmp_path, max_to_keep=1) as manager:
        tensorferry.save(tmp_path / "best_1", {"w": 1})
        manager.save(2, {"w": 2})
    tensorferry.save(tmp_path / "best_3", {"w": 3})
    with CheckpointManager(tmp_path, max_to_keep=1) as manager:
        assert manager.restore() == {"w": 2}
        manager.save(4, {"w": 4})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["4", "best_1", "best_3"]
    (tmp_path / "4").rename(tmp_path / "step_4")
    assert CheckpointManager(tmp_path).all_steps() == [4]
    (tmp_path / "best_3").rename(tmp_path / "ckpt_3")
    with pytest.raises(tensorferry.Error, match="ckpt_ and with step_"):
        CheckpointManager(tmp_path)


def test_the_local_steps_of_another_run_are_refused(tmp_path):
    with CheckpointManager(tmp_path / "old", local_directory=tmp_path / "local") as manager:
        manager.save(5, {"w": 5})
    manager = CheckpointManager(tmp_path / "new", local_directory=tmp_path / "local")
    with pytest.raises(tensorferry.Error, match=r"of the run in .*old"):
        tensorferry.load_state({"w": 0}, manager=manager)


def test_an_abandoned_local_step_loses_to_the_persistent_one(tmp_path):
    with CheckpointManager(tmp_path / "run", local_directory=tmp_path / "local") as manager:
        manager.save(5, {"w": "abandoned"})
    shutil.rmtree(tmp_path / "run")
    with CheckpointManager(tmp_path / "run") as manager:
        manager.save(5, {"w": "kept"})
    assert CheckpointManager(tmp_path / "run", local_directory=tmp_path / "local").restore() == {"w": "kept"}


def test_another_thread_may_watch_a_manager(tmp_path):
    with CheckpointManager(tmp_path, max_to_keep=2) as manager, ThreadPoolExecutor(2) as pool:
        for step in range(20):
            manager.save(step, {"w": step})
            watchers = [pool.submit(manager.latest_step) for _ in range(2)]
            manager.wait_until_finished()
            assert [watcher.result() for watcher in watchers] == [step, step]


def test_a_load_of_weights_lists_the_arrays_beside_them(tmp_path):
    tensorferry.save(tmp_path / "weights", {"params": {"w": np.ones(2)}})
    target = {"params": {"w": np.zeros(2)}, "ema": {"w": np.zeros(2)}, "step": 0}
    loaded = tensorferry.load_state(target, weights_path=tmp_path / "weights")
    assert loaded.notes == ["beside the weights, and left as initialised (1): ema/w"]


@in_worker
def test_64_bits_that_jax_cannot_hold_are_not_dropped_in_silence(tmp_path):
    tensorferry.save(tmp_path / "int", {"w": np.array([2**40 + 1])})
    with pytest.raises(tensorferry.MismatchError, match="int32 cannot hold"):
        tensorferry.restore(tmp_path / "int", {"w": jax.ShapeDtypeStruct((1,), np.int64)})
    tensorferry.save(tmp_path / "float", {"w": np.array([0.1])})
    with warnings() as notes:
        tensorferry.restore(tmp_path / "float", {"w": jax.ShapeDtypeStruct((1,), np.float64)})
    assert_mentions(notes, "float64 to float32")


@in_worker
def test_nnx_names_that_look_like_wrappings(tmp_path):
    def model(first):
        value, w, inner = (nnx.Param(jnp.full(2, first + i)) for i in range(3))
        return nnx.Dict(value=value, w=w, base=nnx.Dict(w=inner))

    with CheckpointManager(tmp_path) as manager:
        manager.save(1, model(1))
        restored = manager.restore(1, model(10))
    assert [restored.value[0], restored.w[0], restored.base.w[0]] == [1, 2, 3]


@in_worker
def test_windows_are_copied_under_set_mesh(tmp_path):
    values, mesh = np.arange(2**23, dtype=np.int32), mesh_of(2)
    manager = CheckpointManager(tmp_path, memory="32MiB", threads=1)
    with devices_of_kind("accelerator"), jax.set_mesh(mesh), manager:
        state = {"w": jax.device_put(values, sharding(mesh, "x"))}
        manager.save(1, state)
        assert np.array_equal(manager.restore(1, state)["w"], values)


@in_worker
@each_device_kind
def test_an_offloaded_target_keeps_its_memory_kind(tmp_path, device_kind):
    offloaded = sharding(mesh_of(2), "x").with_memory_kind("pinned_host")
    state = {"w": jax.device_put(np.arange(4), offloaded)}
    tensorferry.save(tmp_path / "state", state)
    with devices_of_kind(device_kind):
        restored = tensorferry.restore(tmp_path / "state", state)["w"]
    assert (restored.sharding, restored.tolist()) == (offloaded, [0, 1, 2, 3])


@in_worker
def test_a_notice_just_after_save_does_not_stop_the_loop_unsaved(tmp_path):
    with CheckpointManager(tmp_path, save_interval_steps=100, save_on_preemption=True) as manager:
        for step in range(1, 10):
            manager.save(step, {"w": step})
            signal.raise_signal(signal.SIGTERM)
            if manager.reached_preemption(step):
                break
        assert manager.all_steps() == [step] == [2]


def test_the_last_save_ends_before_older_exit_handlers_run(tmp_path):
    script = """
import atexit, os, weakref, numpy, tensorferry
weakref.finalize(os, int)
atexit.register(lambda: print(os.listdir("run")))
manager = tensorferry.CheckpointManager("run")
manager.save(1, {"w": numpy.ones(2**22)})
"""
    assert run_script(script, tmp_path) == "['1']"


def test_what_the_reader_passes_over_is_reported(tmp_path):
    tensorferry.save(tmp_path / "1", {"w": 1})
    (tmp_path / "2.orbax-checkpoint-tmp").mkdir()
    with warnings() as notes:
        tensorferry.open(tmp_path)
        tensorferry.restore(tmp_path)
        tensorferry.load_state({"w": 0}, state_path=tmp_path)
    assert notes == ["passed over as unfinished: 2.orbax-checkpoint-tmp"] * 3


def test_metadata_may_hold_numpy_numbers(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(np.int64(1), {"w": 1}, metadata={"loss": np.float32(0.5), "seen": np.arange(2)})
        assert json.dumps(manager.metadata(1), sort_keys=True) == '{"loss": 0.5, "seen": [0, 1]}'


def test_an_ordered_dict_needs_no_jax(tmp_path):
    script = """
import collections, tensorferry
tensorferry.save("tree", collections.OrderedDict(b=1, a=2))
tree = tensorferry.restore("tree", collections.OrderedDict(b=0, a=0))
print(type(tree).__name__, list(tree.items()), "jax" in sys.modules)
"""
    assert run_script(script, tmp_path) == "OrderedDict [('b', 1), ('a', 2)] False"


def test_a_masked_array_is_refused(tmp_path):
    with pytest.raises(tensorferry.Error, match="w is a masked array"):
        tensorferry.save(tmp_path / "tree", {"w": np.ma.masked_equal([1, 2], 2)})
