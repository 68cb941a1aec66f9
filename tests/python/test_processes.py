"""Several real processes under jax.distributed."""

import contextlib
import faulthandler
import shutil
import signal
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import tensorferry
from support import arrays, processes, stock_orbax
from support.conditions import assert_mentions, damage, files, files_limited_to, full
from support.training import Job, batches, shapes
from support.trees import bits, is_key, mesh_of, sharding
from support.weights import flatten
from tensorferry import CheckpointManager

VALUES = arrays.values((1024, 1024), np.float32)


def gathered(tree):
    tree = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)
    return jax.jit(lambda tree: tree, out_shardings=sharding(mesh_of(jax.device_count())))(tree)


@pytest.mark.full
def test_two_processes_train_and_one_two_and_four_restore(tmp_path):
    def train(index):
        first = Job("nnx", 4).run(tmp_path, until=2)
        saved, second = bits(gathered(first.state)), Job("nnx", 4).resume(tmp_path)
        assert second.train(4).losses == first.train(4).losses[2:]
        np.testing.assert_array_equal(next(second.data), next(first.data))
        return saved

    def restore(index):
        with CheckpointManager(tmp_path) as manager:
            return bits(gathered(manager.restore(target=shapes("nnx", 4))))

    saved, _ = processes.run(2, train, devices=2)
    for count in (1, 2, 4):
        assert processes.run(count, restore, devices=4 // count) == [saved] * count


def state(step):
    """Arrays that are cut among the processes on either axis, and leaves that all of them hold."""
    mesh, values = mesh_of(jax.device_count()), VALUES + step
    cuts = dict(rows=sharding(mesh, "x"), columns=sharding(mesh, None, "x"), replicated=sharding(mesh))
    tree = {name: jax.make_array_from_callback(values.shape, cuts[name], values.__getitem__) for name in cuts}
    return tree | dict(host=values, step=step)


def restored_step(manager):
    tree = manager.restore(target=state(0))
    for name in ("rows", "columns", "replicated"):
        for shard in tree[name].addressable_shards:
            np.testing.assert_array_equal(shard.data, VALUES[shard.index] + tree["step"])
    return tree["step"]


def test_each_byte_is_written_once_and_orbax_reads_the_whole(tmp_path):
    processes.run(2, lambda index: tensorferry.save(tmp_path / "tree", state(1)), devices=2)
    assert sum(files(tmp_path).values()) < 4.1 * VALUES.nbytes
    leaves = flatten(stock_orbax.restore(tmp_path / "tree"))
    assert leaves.pop("step") == 1
    assert bits(leaves) == bits(dict.fromkeys(("rows", "columns", "replicated", "host"), VALUES + 1))


@pytest.mark.parametrize("count", [1, 4])
def test_two_processes_save_and_another_number_restore(tmp_path, count):
    def job(index, saves):
        with CheckpointManager(tmp_path) as manager:
            return manager.save(1, state(1)) if saves else restored_step(manager)

    processes.run(2, job, True, devices=2)
    assert processes.run(count, job, False, devices=4 // count) == [1] * count


def test_four_iterators_resume_on_four_processes_and_are_handed_over_on_two(tmp_path):
    def save_and_resume(index):
        first, second = batches(index, 4), batches(index, 4)
        for _ in range(index + 1):
            next(first)
        with CheckpointManager(tmp_path) as manager:
            manager.save(1, state(1), iterator=first)
        with CheckpointManager(tmp_path) as manager:
            manager.restore(target=state(0), iterator=second)
        saved = first.get_state()
        np.testing.assert_array_equal(next(second), next(first))
        return saved

    def resume_on_fewer(index):
        with CheckpointManager(tmp_path) as manager:
            with pytest.raises(tensorferry.Error) as refusal:
                manager.restore(target=state(0), iterator=batches(index, 2))
            assert_mentions(refusal.value, "4", "2", "iterator_states")
            return manager.iterator_states(1)

    states = processes.run(4, save_and_resume)
    assert processes.run(2, resume_on_fewer) == [states] * 2


def test_all_fall_back_from_damage_that_only_one_reads(tmp_path):
    def job(index):
        with CheckpointManager(tmp_path) as manager:
            for step in (1, 2):
                manager.save(step, dict(rows=state(step)["rows"], step=step))
        if index == 0:
            damage(tmp_path / "2", "flipped")
        gathered(state(0)["rows"]).block_until_ready()
        with CheckpointManager(tmp_path) as manager:
            return manager.restore(target=dict(rows=state(0)["rows"], step=0))["step"]

    assert processes.run(2, job) == [1, 1]


@pytest.mark.parametrize(
    ("replicas", "wiped", "resumed"),
    [(False, [], 3), (False, [1], 2), full(False, [0, 1], 2), (True, [0], 3), full(True, [1], 3)],
    ids=["none-wiped", "a-shard-lost", "all-wiped", "first-replica-wiped", "second-replica-wiped"],
)
def test_resume_takes_the_newest_step_whose_every_shard_survives(tmp_path, replicas, wiped, resumed):
    def tree(step):
        return dict(w=state(step)["replicated" if replicas else "columns"], step=step)

    def job(index):
        local = tmp_path / f"local-{index}"
        tiers = dict(save_interval_steps=2, local_directory=local, local_save_interval_steps=1)
        with CheckpointManager(tmp_path / "run", **tiers) as manager:
            for step in (1, 2, 3):
                manager.save(step, tree(step))
        if index in wiped:
            shutil.rmtree(local)
        with CheckpointManager(tmp_path / "run", **tiers) as manager:
            restored = manager.restore(target=tree(0))
            np.testing.assert_array_equal(gathered(restored["w"]), VALUES + resumed)
            assert manager.save(resumed + 1, tree(resumed + 1))
        return restored["step"]

    assert processes.run(2, job) == [resumed] * 2
    np.testing.assert_array_equal(stock_orbax.restore(tmp_path / "run/2/default")["w"], VALUES + 2)


def test_a_write_that_fails_in_one_process_fails_in_all(tmp_path):
    def job(index):
        with CheckpointManager(tmp_path) as manager:
            with files_limited_to(1 << 20) if index == 1 else contextlib.nullcontext():
                manager.save(1, state(1))
                with pytest.raises(tensorferry.Error, match="too large"):
                    manager.wait_until_finished()
            assert manager.all_steps() == []
            manager.save(1, state(1))
            return restored_step(manager)

    assert processes.run(2, job) == [1, 1]


def test_a_process_that_dies_during_a_save_leaves_no_step(tmp_path):
    def die(index):
        faulthandler.disable()  # JAX aborts the survivor, which pytest would report at length.
        with CheckpointManager(tmp_path, max_to_keep=1, asynchronous=False) as manager:
            manager.save(1, state(1))
            with files_limited_to(1 << 20, fatal=True) if index == 1 else contextlib.nullcontext():
                manager.save(2, state(2))

    def restart(index):
        with CheckpointManager(tmp_path) as manager:
            assert (manager.all_steps(), restored_step(manager)) == ([1], 1)
            manager.save(2, state(2))
            return restored_step(manager)

    with pytest.raises(ExceptionGroup) as deaths:
        processes.run(2, die, heartbeat_seconds=10)
    assert len(deaths.value.exceptions) == 2
    assert processes.run(2, restart) == [2, 2]


def test_a_preemption_of_one_process_makes_all_save_the_same_step(tmp_path):
    def job(index):
        with CheckpointManager(tmp_path, save_interval_steps=10**6, save_on_preemption=True) as manager:
            for step in range(1, 10**6):
                tree = state(step)
                gathered(tree["rows"]).block_until_ready()  # Keeps the processes in step, as training does.
                if (index, step) == (1, 3):
                    signal.raise_signal(signal.SIGTERM)
                manager.save(step, tree)
                if manager.reached_preemption(step):
                    return step, restored_step(manager)

    first, second = processes.run(2, job)
    assert first == second == (first[0], first[0])
    assert first[0] >= 3


@pytest.mark.parametrize("tiers", [1, 2])
def test_arrays_that_differ_between_processes_all_come_from_the_first(tmp_path, tiers):
    def job(index):
        local = tmp_path / f"local{index}" if tiers == 2 else None
        with CheckpointManager(tmp_path / "run", local_directory=local) as manager:
            manager.save(1, {name: np.full(1 << 18, index, "f4") for name in "abcd"})

    processes.run(2, job)
    assert not any(array.any() for array in tensorferry.restore(tmp_path / "run").values())


def test_an_iterator_follows_the_process_index(tmp_path):
    def job(index, is_swapped):
        jax.process_index = lambda: 1 - index if is_swapped else index
        seen = []
        position = SimpleNamespace(get_state=jax.process_index, set_state=seen.append)
        with CheckpointManager(tmp_path) as manager:
            tensorferry.load_state(dict(w=np.zeros(3)), manager=manager, iterator=position)
            manager.save((manager.latest_step() or 0) + 1, dict(w=np.ones(3)), iterator=position)
        return seen

    assert processes.run(2, job, False) == [[], []]
    assert processes.run(2, job, True) == [[1], [0]]
    assert processes.run(2, job, False) == [[0], [1]]
