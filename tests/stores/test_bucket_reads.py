"""Reads from a bucket: few long requests, no byte twice, and no listing of what the sidecar names."""

import collections
import itertools
import os
import threading
import urllib.parse

import jax
import numpy as np
import pytest

import tensorferry
from support import cli, quantized, stock_orbax, weights
from support.conditions import full
from support.forked import forked
from tensorferry import _core

MIB = 1 << 20
# A small job is spread over about this many ranges, whatever their length.
LEAST_RANGES = 16


def ranges_of(bucket, least=0):
    """The object, the first byte and the end of each download since the last call."""
    requests, bucket.proxy.requests = bucket.proxy.requests, []
    found = []
    for request in requests:
        if "range" in request.headers:
            first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
            found.append((request.path, first, last + 1))
    return sorted(each for each in found if each[2] - each[1] >= least)


def fetched_twice(ranges):
    ends, twice = collections.defaultdict(int), 0
    for path, first, end in ranges:
        twice += max(min(ends[path], end) - first, 0)
        ends[path] = max(ends[path], end)
    return twice


def total(ranges):
    return sum(end - first for _, first, end in ranges)


def noise(*shape):
    return np.random.default_rng(shape).integers(1 << 14, size=shape, dtype=np.uint16).view(weights.BF16)


def saved(bucket, folder, tree, **options):
    """Saves on a disk and copies, so that the layout is the same whatever writing to a bucket does."""
    tensorferry.save(folder / "saved", tree, **options)
    return bucket.upload(folder / "saved", "saved")


@pytest.mark.full
@pytest.mark.parametrize("compress", ["none", "planes"])
def test_neighboring_chunks_share_a_request_across_tensors(s3, tmp_path, compress):
    tree = {f"w{i}": noise(512, 3000 + i) for i in range(48)}
    url = saved(s3, tmp_path, tree, compress=compress)
    assert weights.digests(tensorferry.restore(url)) == weights.digests(tree)
    restore = ranges_of(s3)
    cli.run("check", url)
    check = ranges_of(s3)
    cli.convert(url, tmp_path / "out.safetensors")
    assert weights.digests(weights.read_weights(tmp_path / "out.safetensors")) == weights.digests(tree)
    for ranges in (restore, check, ranges_of(s3)):
        assert len([each for each in ranges if "/d/" in each[0]]) <= LEAST_RANGES + 8
        assert fetched_twice(ranges) == 0


@pytest.mark.parametrize("to", ["maxtext", "hf"])
def test_a_conversion_fetches_each_byte_once_within_the_budget(s3, midsize, tmp_path, to):
    cli.convert(midsize, tmp_path / "maxtext", "--compress", "planes")
    source = s3.upload(midsize if to == "maxtext" else tmp_path / "maxtext", "source")
    assert cli.peak_mib("convert", source, s3 / "out", "--memory", "512MiB", "--threads", "2") < 512 + 32
    ranges = ranges_of(s3, least=MIB // 16)
    assert fetched_twice(ranges) < total(ranges) / 1000
    assert total(ranges) / len(ranges) > 4 * MIB
    assert cli.digests(s3.download("out", tmp_path / "out")) == cli.digests(
        tmp_path / "maxtext" if to == "maxtext" else midsize
    )


@pytest.mark.parametrize("memory", [full(32), 64])
def test_a_small_budget_still_fetches_each_byte_once_in_long_requests(s3, midsize, tmp_path, memory):
    source = s3.upload(midsize, "source")
    flags = ("--memory", f"{memory}MiB", "--threads", "2")
    assert cli.peak_mib("convert", source, s3 / "out", *flags) < memory + 32
    ranges = ranges_of(s3, least=MIB // 16)
    assert fetched_twice(ranges) < total(ranges) / 20
    assert total(ranges) / len(ranges) > 2 * MIB
    cli.run("diff", midsize, s3.download("out", tmp_path / "out"))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_host_reads_little_more_than_its_share(s3, tmp_path, axis):
    tree = {f"w{i}": noise(4096, 8192 + 8 * i) for i in range(2)}
    checkpoint = _core.Checkpoint(saved(s3, tmp_path, tree), None, "")
    parts = [np.split(array, 8, axis)[3] for array in tree.values()]
    origins = [tuple(3 * size * (i == axis) for i, size in enumerate(part.shape)) for part in parts]
    boxes = [(leaf, origins[leaf], part.shape) for leaf, part in enumerate(parts)]
    ranges_of(s3)
    buffers, _ = checkpoint.read(boxes, _core.Resources("", 0))
    assert [bytes(buffer) for buffer in buffers] == [part.tobytes() for part in parts]
    assert total(ranges_of(s3)) <= 1.1 * sum(part.nbytes for part in parts)


@forked
def stock_chunks(path, tree, chunk_bytes):
    import orbax.checkpoint as ocp

    args = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), tree)
    stock_orbax.write(path, tree, args, use_zarr3=True)
    (path / "commit_success.txt").touch()
    return path


def require_overlap(bucket, count):
    """Holds the next long downloads until `count` of them are in flight. Returns the barrier."""
    arrivals, all_here = itertools.count(), threading.Barrier(count, timeout=60)

    def hold(request):
        first, _, last = request.headers.get("range", "bytes=0-0").removeprefix("bytes=").partition("-")
        if int(last) - int(first) > MIB and next(arrivals) < count:
            all_here.wait()

    bucket.proxy.fault = hold
    return all_here


@forked
def digests_through_windows(url, shape, **environment):
    os.environ.update(environment, TENSORFERRY_FORCE_DEVICE_COPIES="1")
    sharding = jax.sharding.NamedSharding(jax.make_mesh((1,), ("x",)), jax.sharding.PartitionSpec())
    target = dict(w=jax.ShapeDtypeStruct(shape, weights.BF16, sharding=sharding))
    return weights.digests(jax.device_get(tensorferry.restore(url, target, memory=128 * MIB)))


@pytest.mark.full
def test_a_large_foreign_chunk_comes_once_over_many_connections_within_the_budget(s3, tmp_path):
    tree = dict(w=noise(8192, 8192))
    url, out = (
        s3.upload(stock_chunks(tmp_path / "stock", tree, 128 * MIB), "stock"),
        tmp_path / "out.safetensors",
    )

    def through_scratch():
        assert cli.peak_mib("convert", url, out, "--memory", "96MiB") < 96 + 32
        return weights.digests(weights.read_weights(out))

    for read in (
        lambda: weights.digests(tensorferry.restore(url, memory=64 * MIB)),
        lambda: digests_through_windows(url, tree["w"].shape, **s3.environment),
        through_scratch,
    ):
        barrier = require_overlap(s3, 4)
        assert read() == weights.digests(tree)
        assert not barrier.broken
        assert fetched_twice(ranges_of(s3)) == 0


def test_a_shards_index_costs_no_request_of_its_own(s3, tmp_path):
    tree = dict(w=noise(4096, 4096))
    url = s3.upload(stock_chunks(tmp_path / "stock", tree, MIB // 2), "stock")
    assert weights.digests(tensorferry.restore(url)) == weights.digests(tree)
    ranges = ranges_of(s3)
    assert len(ranges) < 32
    assert fetched_twice(ranges) == 0


@pytest.mark.full
def test_a_quantized_model_is_read_in_long_ranges(s3, midsize, tmp_path):
    packed, plain = quantized.fp8_twins(tmp_path, midsize)
    url = s3.upload(packed, "fp8")
    assert cli.imported(url, tmp_path / "ours") == cli.imported(plain, tmp_path / "wanted")
    assert len(ranges_of(s3)) <= 50


def test_one_bad_answer_is_read_again_and_damage_is_named(s3, tmp_path):
    tree = {f"w{i}": noise(512, 1024 + i) for i in range(16)}
    url = saved(s3, tmp_path, tree)
    data = max((tmp_path / "saved").rglob("d/*"), key=lambda file: file.stat().st_size)
    size, answers = data.stat().st_size, itertools.count()

    def zeros_once(request):
        if not request.path.endswith(data.name) or next(answers) > 0:
            return None
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        return 206, bytes(last + 1 - first), {"Content-Range": f"bytes {first}-{last}/{size}"}

    s3.proxy.fault = zeros_once
    assert weights.digests(tensorferry.restore(url)) == weights.digests(tree)
    assert s3.proxy.faults
    with data.open("r+b") as file:
        file.write(b"damage")
    s3.upload(tmp_path / "saved", "saved")
    with pytest.raises(tensorferry.DamagedError, match="w0"):
        tensorferry.restore(url)


@pytest.fixture
def long_step(s3, tmp_path):
    """A run whose newer step has more objects than a page of a listing, as that of a pod has."""
    with tensorferry.CheckpointManager(tmp_path / "run") as manager:
        for step in (1, 2):
            manager.save(step, dict(w=np.full((512, 1024), step)))
    (folder,) = (tmp_path / "run/2").glob("*/d")
    data = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    for number in range(1100):
        (folder / f"other-{number}").touch()
    s3.rclone("copy", "--transfers", 16, tmp_path / "run", s3 / "run")
    return s3 / str(data.relative_to(tmp_path))


def restored_step(bucket):
    with tensorferry.CheckpointManager(bucket / "run") as manager:
        return manager.restore()["w"][0, 0]


@pytest.mark.full
def test_a_restore_does_not_list_the_data_files_and_still_finds_one_missing(s3, long_step, caplog):
    assert restored_step(s3) == 2
    assert tensorferry.restore(s3 / "run")["w"].shape == (512, 1024)
    queries = [urllib.parse.parse_qs(request.path.partition("?")[2]) for request in s3.proxy.requests]
    assert not any("continuation-token" in query for query in queries)
    assert not any(query.get("prefix", [""])[0].endswith("/d/") for query in queries)
    s3.rclone("deletefile", long_step)
    assert restored_step(s3) == 1
    assert f"{long_step} is missing" in caplog.text


@pytest.mark.full
def test_a_step_that_is_removed_during_a_restore_is_not_damaged(s3, long_step):
    once = threading.Lock()

    def remove(request):
        if long_step.endswith(request.path) and once.acquire(blocking=False):
            s3.rclone("deletefile", s3 / "run/2/commit_success.txt")
            s3.rclone("deletefile", long_step)

    s3.proxy.fault = remove
    with pytest.raises(tensorferry.Error, match="was removed while it was being read") as raised:
        tensorferry.restore(s3 / "run/2")
    assert not isinstance(raised.value, tensorferry.DamagedError)
