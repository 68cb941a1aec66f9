"""Processes that hold the same shards divide the reading, and their devices exchange the rest."""

import itertools
import math
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import tensorferry
from support import arrays, processes, stock_orbax
from support.conditions import (
    bytes_read,
    compilations,
    damage,
    devices_of_kind,
    files,
    full,
)
from support.forked import forked
from support.lora_job import Setup, traced_init
from support.trees import bits, mesh_of, sharding
from tensorferry import CheckpointManager, _exchange, _replicas
from tensorferry._boxes import Box, Chunking, cell_count
from tensorferry._replicas import ReplicatedArray, Shards, boxes_to_read


def shards_of(shape, cuts, replicas, per_process):
    """Shards on a mesh of `replicas` by `cuts` devices, of which each process has `per_process` in a row."""
    shard_shape = tuple(size // count for size, count in zip(shape, cuts, strict=True))
    origins = list(itertools.product(*map(range, [0] * len(shape), shape, shard_shape)))
    holders = {
        origin: tuple(
            sorted({(replica * len(origins) + number) // per_process for replica in range(replicas)})
        )
        for number, origin in enumerate(origins)
    }
    return Shards(shard_shape, holders)


@pytest.mark.parametrize("seed", range(40))
def test_the_plans_of_all_processes_cover_each_element_once(seed, monkeypatch):
    for name, value in dict(TINY_BYTES=0, PIECE_BYTES=24, LEAST_RUN_BYTES=256).items():
        monkeypatch.setattr(_replicas, name, value)
    rng = np.random.default_rng(seed)
    replicas, per_process = (int(each) for each in rng.integers(1, 6, 2))
    planned = []
    for rank in rng.integers(1, 4, 12):
        cuts = rng.integers(1, 4, rank).tolist()
        shape = tuple((cuts * rng.integers(1, 12, rank)).tolist())
        cell = tuple(rng.integers(1, np.add(shape, 1)).tolist()) if rng.random() < 0.7 else None
        chunking = Chunking(cell, tuple(rng.permutation(rank).tolist()))
        planned.append(ReplicatedArray(shape, 4, chunking, shards_of(shape, cuts, replicas, per_process)))
    reads = [np.zeros(array.shape, int) for array in planned]
    for process in range(replicas * 27):
        for array, read, boxes in zip(planned, reads, boxes_to_read(planned, process), strict=True):
            own = [
                Box(origin, array.shards.shape)
                for origin, team in array.shards.holders.items()
                if process in team
            ]
            for box in boxes:
                assert sum(box.overlap(shard).size for shard in own) == box.size > 0
                read[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))] += 1
    assert all((read == 1).all() for read in reads)


@pytest.mark.parametrize(("replicas", "cut"), [(3, 4), (32, 128), (64, 256), (16384, 1)])
def test_no_host_reads_much_more_than_its_share(replicas, cut):
    """The scanned layers of a model of 400B with Adam, on hosts of four devices."""
    shapes = [(16384, 126, 53248), (16384, 126, 16384), (16384, 126, 1024), (16384, 128256)]
    cells = [(4, 126, 832), (2, 126, 2048), (16, 126, 256), (64, 8016)]
    planned = 9 * [
        ReplicatedArray(
            shape, 4, Chunking(cell, tuple(range(len(shape)))), shards_of(shape, cuts, replicas, 4)
        )
        for shape, cell in zip(shapes, cells, strict=True)
        for cuts in [(cut, *[1] * (len(shape) - 1))]
    ]
    hosts = replicas * cut // 4
    share = sum(4 * math.prod(array.shape) for array in planned) / hosts
    for host in (0, hosts // 2, hosts - 1):
        read = [
            (array.chunking.cell, box)
            for array, boxes in zip(planned, boxes_to_read(planned, host), strict=True)
            for box in boxes
        ]
        assert 0.99 < sum(4 * math.prod(cell) * cell_count(box, cell) for cell, box in read) / share < 1.01
        assert len(read) < 200


def like(tree, place):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place), tree)


def assert_shards_equal(restored, tree):
    for (path, leaf), expected in zip(
        jax.tree.leaves_with_path(restored), jax.tree.leaves(tree), strict=True
    ):
        assert (leaf.shape, leaf.dtype) == (expected.shape, expected.dtype), path
        for shard in leaf.addressable_shards:
            assert np.asarray(shard.data).tobytes() == expected[shard.index].tobytes(), path


def uneven_tree():
    """Holds 70 MB in arrays whose sizes have little in common."""
    shapes = [
        (4002, 1999),
        (1026, 3, 1021),
        (2 * 1_000_003,),
        *((2 * rows, 1009) for rows in (7, 31, 70) * 24),
    ]
    return {f"w{i}": arrays.bit_patterns(shape, "float32") for i, shape in enumerate(shapes)}


def assert_read_once(counts, stored):
    assert 0.9 * stored < sum(counts) < 1.1 * stored
    assert max(counts) < 1.1 * stored / len(counts)


@pytest.mark.parametrize(
    ("device_kind", "count", "devices"),
    [("accelerator", 2, 2), full("cpu", 4, 1), full("cpu", 3, 2), full("accelerator", 4, 2)],
)
def test_a_job_reads_the_state_once(tmp_path, device_kind, count, devices):
    tree = uneven_tree()
    with CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, tree)
    tensorferry.save(tmp_path / "tree.safetensors", tree)

    def restore(index):
        counts, target = [], like(tree, sharding(mesh_of(count, devices), "y"))
        with devices_of_kind(device_kind), CheckpointManager(tmp_path / "run") as manager:
            for way in (
                lambda: manager.restore(target=target),
                lambda: tensorferry.restore(tmp_path / "run", target, step=1),
                lambda: tensorferry.load_state(target, weights_path=tmp_path / "tree.safetensors").state,
            ):
                with bytes_read() as read, compilations() as compiled:
                    restored = way()
                    counts.append(read())
                assert len(compiled) <= 6
                assert_shards_equal(restored, tree)
                assert like(tree, restored["w0"].sharding) == target
        return counts

    for counts in zip(*processes.run(count, restore, devices=devices), strict=True):
        assert_read_once(counts, sum(leaf.nbytes for leaf in tree.values()))


def test_the_large_chunks_of_stock_orbax_are_dealt_out_whole(tmp_path):
    tree = [
        arrays.bit_patterns((rows, 1024), "float32") for rows in (2000, 1500, 1100, 900, 500, 400, 300, 300)
    ]
    forked(stock_orbax.write)(tmp_path / "tree", tree)

    def restore(index):
        with bytes_read() as read:
            restored = tensorferry.restore(
                tmp_path / "tree", like(tree, sharding(mesh_of(2))), memory="16MiB"
            )
            count = read()
        assert_shards_equal(restored, tree)
        return count

    assert_read_once(processes.run(2, restore), sum(files(tmp_path / "tree").values()))


@pytest.mark.parametrize("memory", [full("1MiB"), "64MiB"])
def test_every_bit_pattern_is_exchanged(tmp_path, memory):
    tree = {name: arrays.bit_patterns((601, 512), name) for name in arrays.DTYPES}
    key_data = arrays.bit_patterns((40_000, 2), "uint32")

    @forked
    def save():
        tensorferry.save(tmp_path / "tree", tree | dict(keys=jax.random.wrap_key_data(key_data)))

    def restore(index):
        target = like(tree | dict(keys=jax.random.wrap_key_data(key_data)), sharding(mesh_of(2)))
        with mock.patch.object(_exchange, "_exchange_batch", wraps=_exchange._exchange_batch) as exchange:
            restored = tensorferry.restore(tmp_path / "tree", target, memory=memory)
        assert exchange.call_count >= len(tree)
        assert_shards_equal(jax.random.key_data(restored.pop("keys")), key_data)
        assert_shards_equal(restored, tree)

    save()
    processes.run(2, lambda index: jax.config.update("jax_enable_x64", True) or restore(index))


def test_exchanged_arrays_keep_their_layout_and_memory_kind(tmp_path):
    tree = [arrays.bit_patterns((rows, 512), "bfloat16") for rows in (200, 300, 5000)]
    tensorferry.save(tmp_path / "tree", tree)

    def restore(index):
        for layout, kind in itertools.product([(0, 1), (1, 0)], ["device", "pinned_host"]):
            place = sharding(mesh_of(2)).with_memory_kind(kind)
            restored = tensorferry.restore(
                tmp_path / "tree", like(tree, Format(Layout(layout), place)), memory="8MiB"
            )
            assert_shards_equal(restored, tree)
            for leaf in restored:
                assert (leaf.format.layout.major_to_minor, leaf.sharding) == (layout, place)

    processes.run(2, restore)


def test_damage_in_one_share_sends_all_to_the_step_before(tmp_path):
    trees = {step: dict(w=arrays.values((2048, 1024), np.float32) + step) for step in (1, 2)}
    with CheckpointManager(tmp_path) as manager:
        for step, tree in trees.items():
            manager.save(step, tree)
    damage(tmp_path / "2", "flipped")

    def restore(index):
        target = like(trees[1], sharding(mesh_of(2)))
        with pytest.raises(tensorferry.DamagedError):
            tensorferry.restore(tmp_path, target, step=2)
        assert_shards_equal(tensorferry.restore(tmp_path, target), trees[1])
        with CheckpointManager(tmp_path) as manager:
            assert_shards_equal(manager.restore(target=target), trees[1])

    processes.run(2, restore)


def test_processes_that_cannot_divide_the_reading_read_alone(tmp_path):
    tree = {name: arrays.bit_patterns((rows, 1024), "float32") for name, rows in dict(a=2048, b=1000).items()}
    tensorferry.save(tmp_path / "tree", tree)
    tensorferry.save(tmp_path / "tree.safetensors", tree)
    other = jax.tree.map(lambda leaf: leaf[::-1], tree)
    tensorferry.save(tmp_path / "other", other)

    def restore(index):
        target = like(tree, sharding(mesh_of(2)))
        restored = tensorferry.restore(tmp_path / ["tree", "other"][index], target)
        assert_shards_equal(restored, [tree, other][index])
        assert_shards_equal(tensorferry.restore(tmp_path / ["tree", "tree.safetensors"][index], target), tree)
        name = "ab"[index]
        assert_shards_equal(
            tensorferry.restore(tmp_path / "tree", {name: target[name]}, partial=True), tree[name]
        )

    def without_collectives(index):
        jax.config.update("jax_cpu_collectives_implementation", None)
        with CheckpointManager(tmp_path / "run") as manager:
            assert_shards_equal(manager.restore(target=like(tree, sharding(mesh_of(2)))), tree)

    processes.run(2, restore)
    with CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, tree)
    processes.run(2, without_collectives)


def test_a_mesh_of_some_of_the_processes(tmp_path):
    tree = dict(w=arrays.bit_patterns((4096, 1024), "float32"))
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, tree)

    def restore(index):
        with CheckpointManager(tmp_path) as manager, bytes_read() as read:
            restored = manager.restore(target=like(tree, sharding(mesh_of(2))))
            count = read()
        assert_shards_equal(restored, tree)
        return round(count / tree["w"].nbytes, 1)

    assert processes.run(3, restore) == [0.5, 0.5, 0]


@pytest.mark.full
@pytest.mark.parametrize("qtype", [full(None), "nf4"])
def test_a_hugging_face_base_and_its_adapter_are_exchanged(tmp_path, tiny, qtype):
    """The base is summed and quantized only once it is complete, so all is as in a single process."""
    qwen3, setup = tiny("qwen3"), Setup(qtype=qtype, tile=2 if qtype else None)

    def load(_):
        target = like(jax.eval_shape(traced_init(setup)), sharding(mesh_of(jax.device_count())))
        with (
            mock.patch.object(_replicas, "TINY_BYTES", 0),
            mock.patch.object(_exchange, "_exchange", wraps=_exchange._exchange) as exchange,
            CheckpointManager(tmp_path) as manager,
        ):
            sources = dict(manager=manager, hf_path=qwen3, lora=setup.rule, init=traced_init(setup))
            loaded = tensorferry.load_state(target, **sources)
            manager.save(1, loaded.state, lora=loaded.lora)
        return bits(loaded.state), loaded.lora, exchange.call_count

    state, record, _ = forked(load)(0)
    assert processes.run(2, load) == [(state, record, 4 if qtype else 2)] * 2
