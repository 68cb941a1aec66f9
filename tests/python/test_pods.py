"""What each process of a job asks of the coordinator and of the store, counted."""

import collections
import contextlib
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.distributed import global_state

import tensorferry
from benchmarks import pods
from support import cli, processes, stock_orbax
from support.conditions import assert_mentions, damage, devices_of_kind, files_limited_to, full, warnings
from tensorferry import CheckpointManager, _process_group

# Random bits, which no compression shrinks.
VALUES = np.random.default_rng(0).integers(0, 2**32, (4096, 2048), np.uint32)


def spread(values, *axes, replicas=1, order=None):
    """Returns a global array. Its mesh has the axes "r", of replicas, and "x", over devices in `order`."""
    devices = np.array(jax.devices())[order or slice(None)]
    mesh = jax.sharding.Mesh(devices.reshape(replicas, -1), ("r", "x"))
    return jax.make_array_from_callback(
        values.shape, jax.NamedSharding(mesh, jax.P(*axes)), values.__getitem__
    )


def state(step, **mesh):
    values = VALUES + np.uint32(step)
    return dict(rows=spread(values, "x", **mesh), columns=spread(values, None, "x", **mesh), step=step)


def assert_is_step(tree, step):
    assert tree["step"] == step
    for name in ("rows", "columns"):
        for shard in tree[name].addressable_shards:
            np.testing.assert_array_equal(shard.data, VALUES[shard.index] + np.uint32(step))


def position(value=None):
    """Returns a data iterator."""
    iterator = SimpleNamespace(value=value, get_state=lambda: iterator.value)
    iterator.set_state = lambda state: setattr(iterator, "value", state)
    return iterator


class Counting:
    def __init__(self, client):
        self.client, self.calls = client, 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self.client, name)


def test_a_save_costs_each_process_a_few_calls_however_long_it_waits(tmp_path):
    def job(index):
        tree = state(1)
        with mock.patch.object(global_state, "client", Counting(global_state.client)) as client:
            manager = CheckpointManager(tmp_path, max_to_keep=1)
        with manager:
            for step in (1, 2):
                client.calls = 0
                time.sleep(2 * (index == 3 and step == 2))
                manager.save(step, tree, iterator=position(index))
                manager.wait_until_finished()
            calls = client.calls
            # No message stays with the coordinator.
            left = global_state.client.key_value_dir_get_bytes("tensorferry/") if index == 0 else []
            assert all(key.endswith("/verdict") for key, _ in left)
        return calls

    assert max(processes.run(4, job)) <= 20


@pytest.mark.parametrize(("device_kind", "tiers"), [("accelerator", 1), ("cpu", 2), full("cpu", 1)])
def test_replicas_share_the_writing_evenly(tmp_path, device_kind, tiers):
    values = np.tile(VALUES, (4, 1))

    def job(index):
        tree = dict(large=spread(values), small=[spread(VALUES[i]) for i in range(9)])
        local = tmp_path / f"local-{index}" if tiers == 2 else None
        with (
            devices_of_kind(device_kind),
            CheckpointManager(tmp_path / "run", local_directory=local) as manager,
        ):
            manager.save(1, tree)
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1]) - values.nbytes * (
            tiers - 1
        )

    written = processes.run(4, job)
    assert max(written) <= 1.2 * values.nbytes / 4
    restored = stock_orbax.restore(tmp_path / "run/1/default")
    np.testing.assert_array_equal(restored["large"], values)
    np.testing.assert_array_equal(restored["small"], VALUES[:9])


def test_each_process_asks_only_for_its_own_iterator_and_a_saver_lists_no_old_step(s3):
    with CheckpointManager(s3 / "run") as manager:
        for step in range(10, 16):
            manager.save(step, dict(w=np.ones(3)))
    reader = CheckpointManager(s3 / "run")

    def job(index):
        with CheckpointManager(s3 / "run") as manager:
            manager.save(20, dict(w=np.ones(3)), iterator=position(index))
            manager.wait_until_finished()
            if index == 0:
                with pytest.raises(tensorferry.Error):
                    tensorferry.open(s3 / "from-here-on")
            for step in (21, 22):
                assert manager.all_steps() == [*range(10, 16), *range(20, step)]
                manager.save(step, dict(w=np.ones(3)), iterator=position(index))
            manager.wait_until_finished()
            if index == 0:
                with pytest.raises(tensorferry.Error):
                    tensorferry.open(s3 / "up-to-here")
            manager.restore(target=dict(w=np.ones(3)), iterator=(iterator := position()))
        return iterator.value

    assert processes.run(4, job) == [0, 1, 2, 3]
    paths = [request.path for request in s3.proxy.requests]
    start, end = (next(i for i, path in enumerate(paths) if word in path) for word in ("from-here", "up-to"))
    assert not [path for path in paths[start:end] if re.search(r"run(/|%2F)1\d", path)]
    asked = collections.Counter(each.method for each in s3.proxy.requests if "/22/iter/process_" in each.path)
    assert (asked["PUT"], asked["GET"]) == (4, 4)
    assert asked["HEAD"] <= 8
    assert reader.latest_step() == 22


def test_the_loop_does_not_wait_for_an_old_step_to_be_deleted(s3):
    held = []

    def is_removal(request):
        return "run/1/" in request.path and request.method != "GET"

    def hold(request):
        if is_removal(request) and not held:
            held.append(request)
            for _ in range(600):
                if any("run/4/" in each.path for each in list(s3.proxy.requests)):
                    return
                time.sleep(0.05)
            held.append("in vain")

    with CheckpointManager(s3 / "run", max_to_keep=1) as manager:
        manager.save(1, dict(w=np.ones(3)))
        manager.wait_until_finished()
        s3.proxy.fault = hold
        for step in (2, 3, 4):
            manager.save(step, dict(w=np.ones(3)))
        assert manager.all_steps() == [4]
    assert len(held) == 1
    assert {key.split("/")[1] for key in s3.files()} == {"4"}


def test_a_write_that_arrives_after_its_step_was_retired_is_removed(s3, tmp_path):
    def save(step):
        manager.save(step, dict(w=np.ones(3)), iterator=position(step))
        manager.wait_until_finished()

    with CheckpointManager(s3 / "run", max_to_keep=1) as manager:
        save(1)
        first = s3.download("run/1", tmp_path)
        save(2)
        (first / "notes.txt").write_text("mine")
        s3.rclone("copyto", first / "notes.txt", s3 / "run/1/notes.txt")
        for step, file in enumerate(first.glob("default/d/*"), start=3):
            s3.rclone("copyto", file, s3 / f"run/1/{file.relative_to(first)}")
            save(step)
            assert [key for key in s3.files() if key.startswith("run/1/")] == ["run/1/notes.txt"]
        tensorferry.save(s3 / "run/2/default", dict(w=np.zeros(3)))
        s3.upload(first, "run/3")
        s3.rclone("deletefile", s3 / "run/3/commit_success.txt")
        others = [key for key in s3.files() if key.startswith(("run/2/", "run/3/"))]
        manager.save(0, dict(w=np.ones(3)))
        manager.wait_until_finished()
        assert set(others) <= set(s3.files())


def test_a_run_that_loses_a_host_before_its_first_persistent_step_says_that_it_starts_over(tmp_path):
    def job(index, saves):
        tree = dict(w=spread(VALUES, "x"))
        with (
            CheckpointManager(tmp_path / "run", **tiers_of(tmp_path, index, 100)) as manager,
            warnings() as said,
        ):
            if saves:
                return manager.save(1, tree)
            assert tensorferry.load_state(tree, manager=manager).step is None
        assert_mentions(said, "no local step has all of its shards")

    processes.run(2, job, True)
    shutil.rmtree(tmp_path / "host-1")
    processes.run(2, job, False)


def test_some_processes_save_on_their_own_and_the_others_are_named(tmp_path):
    def job(index):
        if index == 0:
            tensorferry.save(tmp_path / "alone", dict(w=np.full(3, index)), processes=[0])
        else:
            mesh = jax.sharding.Mesh(np.array(jax.devices()[1:]), "x")
            halves = jax.make_array_from_callback(
                (8,), jax.NamedSharding(mesh, jax.P("x")), np.arange(8).__getitem__
            )
            tensorferry.save(tmp_path / "pair", dict(w=halves, host=np.full(3, index)), processes=[1, 2])
        with warnings() as said, mock.patch.object(_process_group, "PATIENCE_SECONDS", 1):
            while index == 2 and not all((tmp_path / f"said-{other}").exists() for other in (0, 1)):
                time.sleep(0.1)
            note = lambda *args: (said.append(args[0] % args[1:]), (tmp_path / f"said-{index}").touch())  # noqa: E731
            with mock.patch.object(_process_group.logger, "warning", note):
                tensorferry.save(tmp_path / "all", dict(w=np.ones(3)))
        return said

    first, second, _ = processes.run(3, lambda index: jax.devices() and job(index))
    assert re.search(r"process 0 has waited 1 s for process(es 1,)? 2", first[0])
    assert_mentions(second, "process 1 has waited", "process 0")
    pair = tensorferry.restore(tmp_path / "pair")
    assert (pair["w"].tolist(), pair["host"].tolist()) == (list(range(8)), [1, 1, 1])
    assert tensorferry.restore(tmp_path / "alone")["w"].tolist() == [0, 0, 0]


def test_arrays_of_single_processes(tmp_path):
    def job(index):
        jax.process_index = lambda: 1 - index
        with pytest.raises(tensorferry.Error, match="rng differs between processes 0 and 1"):
            tensorferry.save(tmp_path / "differs", dict(rng=jax.random.key(index)))
        lonely = jax.make_array_from_callback(
            (3,),
            jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[1:]), "x"), jax.P()),
            lambda _: np.arange(3),
            np.int32,
        )
        tree = dict(count=jax.numpy.array(7), host=np.full(3, jax.process_index()), lonely=lonely)
        tensorferry.save(tmp_path / "same", tree)
        tiers = dict(
            local_directory=tmp_path / f"local-{index}", local_save_interval_steps=1, save_interval_steps=9
        )
        with CheckpointManager(tmp_path / "run", **tiers) as manager:
            manager.save(1, dict(host=tree["host"]))
            return manager.restore()["host"].tolist()

    assert processes.run(2, job) == [[0, 0, 0]] * 2
    assert not (tmp_path / "differs").exists()
    assert jax.tree.map(np.ndarray.tolist, tensorferry.restore(tmp_path / "same")) == dict(
        count=7, host=[0, 0, 0], lonely=[0, 1, 2]
    )


def test_shardings_that_differ_between_the_processes_are_refused(tmp_path):
    def job(index):
        with pytest.raises(tensorferry.Error, match="do not add up"):
            tensorferry.save(tmp_path / "tree", dict(w=spread(VALUES, "x", order=[index, 1 - index])))

    processes.run(2, job)


def tiers_of(folder, host, period):
    return dict(
        local_directory=folder / f"host-{host}", local_save_interval_steps=1, save_interval_steps=period
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("count", "period"), [(4, 1), (4, 100), full(8, 1), full(8, 100)], ids=lambda number: str(number)
)
def test_only_what_a_host_lacks_goes_through_the_bucket(s3, tmp_path, count, period):
    """Two replicas. The last host is wiped, and the first two swap their ranks."""

    def train(index):
        with CheckpointManager(s3 / "run", **tiers_of(tmp_path, index, period)) as manager:
            for step in (1, 2):
                manager.save(step, state(step, replicas=2), iterator=position([step, index]))

    def resume(index):
        host = 1 - index if index < 2 else index
        with CheckpointManager(s3 / "run", **tiers_of(tmp_path, host, period)) as manager:
            loaded = tensorferry.load_state(
                state(0, replicas=2), manager=manager, iterator=(data := position())
            )
            assert_is_step(loaded.state, 2)
            assert (loaded.step, manager.latest_step(), data.value) == (2, 2, [2, index])
            assert manager.metadata(2) == {}
            assert manager.iterator_states(2) == [[2, each] for each in range(count)]

    processes.run(count, train)
    shutil.rmtree(tmp_path / f"host-{count - 1}")
    s3.proxy.uploaded.bytes = s3.proxy.downloaded.bytes = 0
    processes.run(count, resume)
    # Each of the three hosts reads its half of what it shares with its replica.
    lacking = 3 * 2 * VALUES.nbytes / count
    moved = dict(up=s3.proxy.uploaded.bytes, down=s3.proxy.downloaded.bytes)
    print(f"of {2 * VALUES.nbytes} bytes: {moved}")
    assert moved["down"] <= 1.1 * lacking
    assert moved["up"] <= (1.1 * lacking if period > 1 else 0)
    assert {key.split("/")[1] for key in s3.files()} == ({"1", "2"} if period == 1 else set())
    if period == 1:
        restored = stock_orbax.restore(s3.download("run/2", tmp_path / "copy") / "default")
        np.testing.assert_array_equal(restored["columns"], VALUES + np.uint32(2))


@pytest.mark.parametrize("period", [1, 100])
def test_a_damaged_piece_is_made_up_for_by_its_replica(tmp_path, period):
    def job(index):
        tree = dict(w=spread(VALUES))
        with CheckpointManager(tmp_path / "run", **tiers_of(tmp_path, index, period)) as manager:
            manager.save(1, tree)
        if index == 0:
            spoil_piece(tmp_path / "host-0")
        with (
            CheckpointManager(tmp_path / "run", **tiers_of(tmp_path, index, period)) as manager,
            warnings() as said,
        ):
            np.testing.assert_array_equal(manager.restore(target=tree)["w"].addressable_data(0), VALUES)
        return any("local copy of step 1" in each for each in said)

    assert processes.run(2, job) == [True, False]


def test_a_wiped_host_is_served_by_the_replica_that_is_intact(tmp_path):
    def job(index, saves):
        with CheckpointManager(tmp_path / "run", **tiers_of(tmp_path, index, 100)) as manager:
            if saves:
                return manager.save(1, dict(w=spread(VALUES)))
            return np.array_equal(
                manager.restore(target=dict(w=spread(VALUES)))["w"].addressable_data(0), VALUES
            )

    processes.run(3, job, True)
    shutil.rmtree(tmp_path / "host-2")
    # The first host does not read this part itself, and is asked to send it.
    data = max((tmp_path / "host-0").glob("*/1/default/d/*"), key=lambda file: file.stat().st_size)
    content = data.read_bytes()
    data.write_bytes(content[: len(content) * 3 // 5].ljust(len(content), b"\0"))
    assert processes.run(3, job, False) == [True] * 3


def spoil_piece(folder):
    for file in folder.glob("*/1/default/d/*"):
        if not file.name.endswith("index"):
            file.write_bytes(bytes(file.stat().st_size))


def test_a_copy_passes_over_a_damaged_replica_and_a_resume_never_starts_afresh_after_damage(tmp_path):
    def job(index, action):
        tree = dict(w=spread(VALUES))
        with CheckpointManager(tmp_path / "run", **tiers_of(tmp_path, index, 100)) as manager:
            if action != "save":
                tensorferry.load_state(tree, manager=manager)
            manager.save(1, tree, force=action == "copy")

    def refused(index):
        with pytest.raises(tensorferry.DamagedError):
            job(index, "resume")

    processes.run(2, job, "save")
    spoil_piece(tmp_path / "host-1")
    processes.run(2, job, "copy")
    np.testing.assert_array_equal(tensorferry.restore(tmp_path / "run")["w"], VALUES)
    for folder in ("run", "host-0"):
        shutil.rmtree(tmp_path / folder)
    processes.run(2, refused)


def test_a_number_that_differs_between_the_processes_survives_the_first_host(tmp_path):
    def job(index, saves):
        with CheckpointManager(tmp_path / "run", **tiers_of(tmp_path, index, 100)) as manager:
            return (
                manager.save(1, dict(time=1.5 + index, w=spread(VALUES[0])))
                if saves
                else manager.restore()["time"]
            )

    processes.run(2, job, True)
    shutil.rmtree(tmp_path / "host-0")
    assert processes.run(2, job, False) == [1.5, 1.5]


def test_processes_that_learn_of_a_failure_at_different_calls_stay_in_step(tmp_path):
    def job(index):
        tree = state(1)
        with CheckpointManager(tmp_path) as manager:
            with files_limited_to(1 << 20) if index == 0 else contextlib.nullcontext():
                manager.save(1, tree)
                if index == 0:
                    with pytest.raises(tensorferry.Error, match="too large"):
                        manager.latest_step()
            with pytest.raises(tensorferry.Error, match="too large"):
                manager.save(1, tree)
            return manager.save(1, tree), manager.save(1, tree), manager.save(2, tree)

    assert processes.run(2, job) == [(True, False, True)] * 2


def test_a_wiped_host_reads_only_its_share_in_the_search_for_damage(s3, tmp_path):
    def job(index, saves):
        with CheckpointManager(s3 / "run", **tiers_of(tmp_path, index, 1)) as manager:
            return (
                manager.save(1, dict(w=spread(VALUES, "x"))) if saves else manager._run.skip_damaged_steps()
            )

    processes.run(2, job, True)
    shutil.rmtree(tmp_path / "host-1")
    s3.proxy.downloaded.bytes = 0
    processes.run(2, job, False)
    assert 0.5 * VALUES.nbytes <= s3.proxy.downloaded.bytes <= 0.55 * VALUES.nbytes


def test_the_folders_of_ranks_that_have_left_a_host_are_retired(tmp_path):
    def job(index, first_step, is_swapped):
        with CheckpointManager(tmp_path / "run", **tiers_of(tmp_path, index ^ is_swapped, 100)) as manager:
            manager.save(first_step, state(first_step))
            manager.wait_until_finished()
            held = steps_on(index ^ is_swapped)
            manager.save(first_step + 1, state(first_step + 1))
        return held

    def steps_on(host):
        return sorted(
            f"{step.parent.name[-1]}/{step.name}" for step in (tmp_path / f"host-{host}").glob("*/*")
        )

    processes.run(2, job, 1, False)
    assert processes.run(2, job, 3, True) == [["0/3", "1/2"], ["0/2", "1/3"]]
    assert (steps_on(0), steps_on(1)) == (["1/3", "1/4"], ["0/3", "0/4"])
    assert not (tmp_path / "host-0/process-0").exists()


def test_the_processes_share_the_search_for_damage(s3, tmp_path):
    with CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, dict(w=VALUES))
    s3.upload(tmp_path, "whole")
    damage(tmp_path / "2", "flipped")

    def job(index, run):
        manager = CheckpointManager(run)
        manager._run.skip_damaged_steps()
        return manager.latest_step()

    assert processes.run(2, job, s3 / "whole") == [2, 2]
    assert VALUES.nbytes <= s3.proxy.downloaded.bytes <= 1.1 * VALUES.nbytes
    assert processes.run(2, job, tmp_path) == [1, 1]


def test_simulated_hosts_take_three_rounds_and_read_and_write_even_shares():
    pod = pods.Pod(pods.MODELS["8B"], hosts=32, shards=16)
    found = pod.simulate(cli.PROGRAM.with_name("simulate_pod"))
    assert [each["blocks_the_loop"] for each in found["rounds"]] == [True, False, False]
    share = sum(found["written"]) / pod.hosts
    assert max(found["written"]) <= 1.01 * share
    larger = pods.Pod(pod.arrays, hosts=32, shards=128)
    for mesh in (pod, larger):
        assert all(
            0.9 * share < mesh.bytes_read(host, found["tiles"], False) < 1.1 * share for host in (0, 31)
        )
