"""Restores that copy to the devices: their windows, the order of their copies, and the target's layout."""

import itertools
import multiprocessing
import threading
import time
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import tensorferry
from support import arrays, stock_orbax
from support.conditions import bytes_read, compilations, damage, devices_of_kind, each_device_kind, files
from support.forked import forked
from support.trees import mesh_of, sharding
from tensorferry import _devices

COLUMN_MAJOR = Layout((1, 0))


def like(tree, place):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place), tree)


def assert_same_bits(restored, tree):
    for (path, leaf), expected in zip(
        jax.tree.leaves_with_path(restored), jax.tree.leaves(tree), strict=True
    ):
        assert leaf.dtype == expected.dtype, path
        assert np.asarray(leaf).tobytes() == expected.tobytes(), path


def test_the_environment_forces_copies(monkeypatch):
    cpu = SimpleNamespace(platform="cpu")
    for value, shares in (("", True), ("0", True), ("1", False)):
        monkeypatch.setenv("TENSORFERRY_FORCE_DEVICE_COPIES", value)
        assert _devices.shares_host_memory(cpu) == shares
        assert not _devices.shares_host_memory(SimpleNamespace(platform="tpu"))


def test_a_window_is_read_while_the_one_before_is_copied(s3):
    """The first window, which is half full, is held until the store has sent the second. The third waits."""
    window = 8 << 20
    tree = list(arrays.bit_patterns((16, 1024, 512), "float32"))

    @forked
    def restore(asked):
        put, is_first = jax.device_put, iter([True])

        def held_put(*args, **kwargs):
            if next(is_first, False):
                asked.send(None)
                assert asked.recv()
            return put(*args, **kwargs)

        with devices_of_kind("accelerator"), mock.patch("jax.device_put", held_put):
            restored = tensorferry.restore(s3 / "tree", like(tree, None), memory=4 * window)
        assert_same_bits(restored, tree)

    tensorferry.save(s3 / "tree", tree, compress="none")
    ours, theirs = multiprocessing.Pipe()
    sent = []

    def watch():
        ours.recv()
        deadline = time.monotonic() + 30
        while s3.proxy.downloaded.bytes < 1.5 * window and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.2)
        sent.append(s3.proxy.downloaded.bytes)
        ours.send(True)

    s3.proxy.downloaded.bytes = 0
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    restore(theirs)
    assert 1.5 * window <= sent[0] < 1.7 * window


def test_all_copies_of_a_window_start_before_one_is_awaited(tmp_path):
    @forked
    def restore():
        tree = [np.full((512, 512), i, np.float32) for i in range(8)]
        tensorferry.save(tmp_path / "tree", tree)
        events, put, array_type = [], jax.device_put, type(jax.numpy.zeros(()))
        wait = array_type.block_until_ready
        with (
            devices_of_kind("accelerator"),
            mock.patch("jax.device_put", lambda *args: events.append("p") or put(*args)),
            mock.patch.object(array_type, "block_until_ready", lambda self: events.append("w") or wait(self)),
            compilations() as compiled,
        ):
            restored = tensorferry.restore(
                tmp_path / "tree", like(tree, sharding(mesh_of(4), "x")), memory="16MiB"
            )
        assert_same_bits(restored, tree)
        assert "".join(events) == "".join("p" * copies + "w" * copies for copies in (8, 16, 8))
        assert not compiled

    restore(devices=4)


@pytest.mark.full
@pytest.mark.parametrize("writer", ["tensorferry", "orbax"])
@pytest.mark.parametrize("axes", [(), ("x",), (None, "x")])
def test_no_chunk_is_read_twice(tmp_path, writer, axes):
    """Stock Orbax stores each array as one compressed chunk, which is here several windows long."""

    @forked
    def restore():
        shapes = dict(large=(3004, 2000), one_tile=(400, 1000), odd=(1204, 1004))
        tree = {name: arrays.bit_patterns(shape, "float32") for name, shape in shapes.items()}
        (tensorferry.save if writer == "tensorferry" else stock_orbax.write)(tmp_path / "tree", tree)
        target = like(tree, sharding(mesh_of(4), *axes))
        with devices_of_kind("accelerator"):
            tensorferry.restore(tmp_path / "tree", target, memory="16MiB")
            with bytes_read() as count:
                restored = tensorferry.restore(tmp_path / "tree", target, memory="16MiB")
                assert 0.9 < count() / sum(files(tmp_path / "tree").values()) < 1.02
        assert_same_bits(restored, tree)

    restore(devices=4)


@forked
def test_layers_that_share_their_chunks_are_read_together(tmp_path):
    stacked = arrays.bit_patterns((512, 8, 2048), "float32")

    def model(layers):
        return dict(params=dict(params=dict(decoder=layers)))

    tensorferry.save(tmp_path / "tree", model(dict(layers=dict(mlp=dict(wo=dict(kernel=stacked))))))
    tree = model({f"layers_{i}": dict(mlp=dict(wo=dict(kernel=stacked[:, i]))) for i in range(8)})
    with devices_of_kind("accelerator"):
        tensorferry.restore(tmp_path / "tree", like(tree, None), memory="32MiB")
        with bytes_read() as count:
            restored = tensorferry.restore(tmp_path / "tree", like(tree, None), memory="32MiB")
            assert count() < 1.02 * stacked.nbytes
    assert_same_bits(restored, tree)


@forked
def test_damage_in_a_chunk_that_is_streamed_is_found(tmp_path):
    tree = dict(w=arrays.values((1024, 1024), np.float32))
    tensorferry.save(tmp_path / "tree", tree)
    damage(tmp_path / "tree", "flipped")
    with devices_of_kind("accelerator"), pytest.raises(tensorferry.DamagedError, match="cannot read w"):
        tensorferry.restore(tmp_path / "tree", like(tree, None), memory="1MiB")


@forked
@pytest.mark.parametrize("layout", [None, COLUMN_MAJOR], ids=["default", "column-major"])
@pytest.mark.parametrize("memory", ["1MiB", "64MiB"], ids=["in pieces", "whole"])
def test_every_bit_pattern_arrives(tmp_path, layout, memory):
    with jax.enable_x64(), devices_of_kind("accelerator"):
        tree = {name: arrays.bit_patterns((600, 512), name) for name in arrays.DTYPES}
        tensorferry.save(tmp_path / "tree", tree)
        target = like(tree, Format(layout, sharding(mesh_of(1))))
        assert_same_bits(tensorferry.restore(tmp_path / "tree", target, memory=memory), tree)


@each_device_kind
@pytest.mark.parametrize("memory_kind", ["device", "pinned_host"])
def test_a_target_keeps_its_layout_and_memory_kind(tmp_path, device_kind, memory_kind):
    @forked
    def restore():
        tree = dict(small=arrays.values((8, 6), np.float32), large=arrays.values((2048, 1024), np.float32))
        tensorferry.save(tmp_path / "tree", tree)
        rows = sharding(mesh_of(2), "x").with_memory_kind(memory_kind)
        for place in (Format(COLUMN_MAJOR, rows), Format(Layout((0, 1)), rows)):
            concrete = jax.device_put(jax.tree.map(np.zeros_like, tree), place)
            for target in (like(tree, place), concrete):
                with devices_of_kind(device_kind):
                    restored = tensorferry.restore(tmp_path / "tree", target, memory="8MiB")
                assert_same_bits(restored, tree)
                for name, leaf in restored.items():
                    assert leaf.format == concrete[name].format
                    assert {shard.data.sharding.memory_kind for shard in leaf.addressable_shards} == {
                        memory_kind
                    }

    restore(devices=2)


@forked
def test_a_leaf_that_is_initialised_has_the_targets_layout(tmp_path):
    tree = dict(stored=np.ones((4, 6), np.float32), new=np.ones((4, 6), np.float32))
    tensorferry.save(tmp_path / "tree", dict(stored=tree["stored"]))
    target = like(tree, Format(COLUMN_MAJOR, sharding(mesh_of(1))))
    restored = tensorferry.restore(tmp_path / "tree", target, partial=True, init=lambda: tree)
    assert [leaf.format.layout.major_to_minor for leaf in restored.values()] == [(1, 0)] * 2


@pytest.mark.parametrize("name", ["tree", "tree.safetensors"])
def test_slices_with_steps_span_windows(tmp_path, name):
    values = np.arange(7 * 1100 * 1000, dtype=np.int32).reshape(7, 1100, 1000)
    tensorferry.save(tmp_path / name, dict(a=values))
    lazy = tensorferry.open(tmp_path / name)["a"]
    for index in (
        np.s_[::2, 5::300, ::-7],
        np.s_[::-1, 3],
        np.s_[..., ::999],
        np.s_[6:0:-5, 9:3],
        np.s_[1, 2, 3],
    ):
        np.testing.assert_array_equal(lazy[index], values[index], strict=True)
    np.testing.assert_array_equal(np.asarray(lazy, np.float64), values.astype(np.float64), strict=True)


def test_a_remote_chunk_of_many_windows_comes_once_and_over_many_connections(s3, tmp_path):
    tree = dict(w=arrays.bit_patterns((4096, 6144), "float32"))
    forked(stock_orbax.write)(tmp_path / "stock", tree)
    url = s3.upload(tmp_path / "stock", "stock")
    arrivals, all_here = itertools.count(), threading.Barrier(3, timeout=60)

    def hold(request):
        first, _, last = request.headers.get("range", "bytes=0-0").removeprefix("bytes=").partition("-")
        if int(last) - int(first) > 2**18 and next(arrivals) < all_here.parties:
            all_here.wait()

    @forked
    def restore():
        with devices_of_kind("accelerator"):
            restored = tensorferry.restore(url, like(tree, sharding(mesh_of(2), None, "x")), memory="128MiB")
        assert_same_bits(restored, tree)

    s3.proxy.fault = hold
    restore(devices=2)
    assert not all_here.broken
    assert s3.proxy.downloaded.bytes < 1.01 * tree["w"].nbytes
