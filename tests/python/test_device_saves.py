"""A save from devices holds up the loop for the copy to the host, and for nothing else."""

import functools
import os
import threading
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorferry
from support import arrays
from support.conditions import assert_mentions, devices_of_kind, warnings
from support.trees import bits, mesh_of, sharding
from support.worker import in_worker
from tensorferry import CheckpointManager, _devices, _host_copies

VALUES = arrays.values((2048, 2048), np.float32)


def state():
    cuts = dict(rows=("x",), columns=(None, "x"), replicated=())
    tree = {name: jnp.copy(jax.device_put(VALUES, sharding(mesh_of(4), *cut))) for name, cut in cuts.items()}
    return tree | dict(host=VALUES.copy(), strided=VALUES.copy().T, step=3)


def spoil(tree):
    """Does to the arrays what the next training step would."""
    for name in ("rows", "columns", "replicated"):
        jax.jit(jnp.negative, donate_argnums=0)(tree[name]).block_until_ready()
        assert tree[name].is_deleted()
    tree["host"][:] = tree["strided"][:] = 0


@in_worker
def save_beside_a_store_that_stalls(environment, run, stall, saved):
    with mock.patch.dict(os.environ, environment), devices_of_kind("accelerator"), warnings() as said:
        tree = state()
        expected = bits(tree)
        with CheckpointManager(run, memory="16MiB") as manager:
            stall.touch()
            manager.save(1, tree := state())
            spoil(tree)
            saved.touch()
        assert said == []
        assert bits(tensorferry.restore(run, state())) == expected


def test_a_save_returns_although_the_store_answers_nothing(s3, tmp_path):
    stall, saved, gave_up = tmp_path / "stall", tmp_path / "saved", threading.Event()

    def hold(_):
        for _ in range(1200):
            if not stall.exists() or saved.exists() or gave_up.wait(0.05):
                return
        gave_up.set()

    s3.proxy.fault = hold
    save_beside_a_store_that_stalls(s3.environment, s3 / "run", stall, saved)
    assert not gave_up.is_set()


@in_worker
def test_whole_shards_are_copied_once_and_all_start_together(tmp_path):
    with (
        devices_of_kind("accelerator"),
        mock.patch.object(_host_copies, "_started", wraps=_host_copies._started) as started,
        mock.patch.object(_host_copies, "_slicer", side_effect=AssertionError),
        CheckpointManager(tmp_path) as manager,
    ):
        manager.save(1, state())
    ((shards,), _), *others = started.call_args_list
    assert not others
    assert sorted(shard.shape for shard in shards) == [(512, 2048)] * 4 + [(2048, 512)] * 4 + [(2048, 2048)]


@pytest.mark.full
@in_worker
@pytest.mark.parametrize("staging", ["1MB", "21MiB", "70MiB"])
@pytest.mark.parametrize("device_kind", ["cpu", "accelerator"])
def test_what_outgrows_the_staging_memory_is_written_first_and_said_once(tmp_path, device_kind, staging):
    expected = bits(state())
    with devices_of_kind(device_kind), warnings() as said:
        with CheckpointManager(tmp_path, staging_memory=staging, memory="32MiB") as manager:
            for step in (1, 2):
                manager.save(step, tree := state())
                if device_kind == "accelerator":
                    spoil(tree)
                tree["host"][:] = tree["strided"][:] = 0
        assert len(said) == (device_kind == "accelerator" or staging != "70MiB")
        if said:
            assert_mentions(said, "staging_memory")
    for step in (1, 2):
        assert bits(tensorferry.restore(tmp_path, state(), step=step)) == expected


@in_worker
def test_the_copies_of_many_shards_may_be_awaited_side_by_side(tmp_path):
    tree = {"a": VALUES.T} | {f"w{i}": jnp.full(9, i) for i in range(200)}
    with devices_of_kind("accelerator"), CheckpointManager(tmp_path, threads=4) as manager:
        for step in range(3):
            manager.save(step, tree)
    assert bits(tensorferry.restore(tmp_path, tree)) == bits(tree)


@in_worker
def test_a_save_in_the_background_keeps_no_array_on_its_device(tmp_path):
    with devices_of_kind("accelerator"), CheckpointManager(tmp_path) as manager:
        array = state()["rows"]
        shard = weakref.ref(array.addressable_shards[0].data)
        manager.save(1, dict(w=array))
        del array
        assert shard() is None


@in_worker
@pytest.mark.parametrize("asynchronous", [True, False])
def test_an_offloaded_array_is_never_computed_on(tmp_path, asynchronous):
    offloaded = jax.device_put(VALUES, sharding(mesh_of(4), "x").with_memory_kind("pinned_host"))
    with (
        devices_of_kind("accelerator"),
        mock.patch.object(_host_copies, "_slicer", side_effect=AssertionError),
        CheckpointManager(
            tmp_path, asynchronous=asynchronous, memory="8MiB", staging_memory="5MiB"
        ) as manager,
    ):
        manager.save(1, dict(w=offloaded))
        offloaded.delete()
    np.testing.assert_array_equal(tensorferry.restore(tmp_path)["w"], VALUES)


@in_worker
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_shard_that_outgrows_the_memory_is_cut_on_its_device_by_few_programs(tmp_path, platform):
    pinned = functools.partial(_devices.single_device_sharding, memory_kind="pinned_host")
    _host_copies._slicer.cache_clear()
    with (
        devices_of_kind("accelerator"),
        mock.patch.object(_host_copies, "_is_host", return_value=False),
        mock.patch.object(_host_copies, "_pinned", pinned if platform == "gpu" else lambda _: None),
        mock.patch.object(_host_copies, "_started", wraps=_host_copies._started) as started,
    ):
        tensorferry.save(tmp_path / "tree", state(), memory="64MiB")
    assert bits(tensorferry.restore(tmp_path / "tree", state())) == bits(state())
    assert 1 <= _host_copies._slicer()._cache_size() <= 9
    # A thread that falls far behind may need a slab again.
    copied = sum(array.nbytes for (batch,), _ in started.call_args_list for array in batch)
    assert 3 * VALUES.nbytes <= copied <= 4.5 * VALUES.nbytes
