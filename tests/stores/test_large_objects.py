"""Orbax output in a bucket is a few large objects, and old ones are removed in batches."""

import re
import threading
from urllib.parse import unquote

import numpy as np
import pytest

import tensorferry
from support import cli, stock_orbax, weights
from support.preempted import JOURNAL, converting, resumed_share
from support.saves import save_steps, value_at

MIB = 1 << 20


def noise(mib):
    """Tensors of 8 MiB that do not compress."""
    pool = np.random.default_rng(0).integers(1 << 32, size=2 * MIB + mib, dtype=np.uint32)
    return {f"w{i}": pool[i : i + 2 * MIB].reshape(2048, 1024) for i in range(mib // 8)}


def data_objects(bucket):
    return [name for name in bucket.files() if "/d/" in name and not name.endswith("-index")]


def large_writes(bucket):
    sizes = (int(each.headers.get("content-length", 0)) for each in bucket.proxy.requests)
    return [size for size in sizes if size > MIB]


def is_removal(request):
    return request.method == "DELETE" or "?delete" in request.path or "/batch/" in request.path


def test_a_save_is_one_object_that_stock_orbax_reads(bucket, tmp_path):
    state = noise(40)
    tensorferry.save(bucket / "out", state)
    assert len(data_objects(bucket)) == 1
    assert len(large_writes(bucket)) > 1
    assert not [each for each in bucket.proxy.requests if is_removal(each) and "/d/" in unquote(each.path)]
    assert weights.digests(stock_orbax.restore(bucket.download("out", tmp_path))) == weights.digests(state)


@pytest.mark.full
def test_a_gib_takes_at_most_four_objects_and_forty_requests(s3):
    counts = []
    for mib in (512, 1536):
        s3.proxy.requests.clear()
        tensorferry.save(s3 / str(mib), noise(mib), memory="2GiB")
        counts.append(len(s3.proxy.requests))
    assert counts[1] - counts[0] <= 40
    sizes = [
        int(line.split()[0]) for line in s3.rclone("ls", s3 / "1536/d").splitlines() if "index" not in line
    ]
    assert len(sizes) <= 6
    assert all(256 * MIB <= size <= 2048 * MIB for size in sizes)


def test_a_small_budget_makes_the_parts_small_and_not_the_objects(s3, tmp_path):
    arrays = noise(192)
    source = weights.write_weights(tmp_path / "m.safetensors", arrays)
    assert cli.peak_mib("convert", source, s3 / "out", "--to", "orbax", "--memory", "64MiB") < 64 + 32
    assert len(data_objects(s3)) <= 3
    assert cli.digests(s3 / "out") == weights.digests(arrays)


def test_the_names_of_a_saves_objects_are_not_in_sequence(s3):
    save_steps(s3 / "run", [1, 2, 3])
    numbers = [int(name.rpartition("-")[2]) for name in data_objects(s3)]
    assert len({number // 1000 for number in numbers}) == len(numbers) == 3


@pytest.mark.full
def test_parts_are_sent_side_by_side(s3):
    all_here = threading.Barrier(12, timeout=60)
    first = iter(range(12))

    def hold(request):
        if "partNumber" in request.path and next(first, None) is not None:
            all_here.wait()

    s3.proxy.fault = hold
    tensorferry.save(s3 / "out", noise(96), memory="1GiB")
    assert not all_here.broken
    assert next(first, None) is None


def test_parts_with_a_crc_are_numbered_without_gaps_as_amazon_demands(s3):
    tensorferry.save(s3 / "out", noise(48))
    parts = [each for each in s3.proxy.requests if "partNumber" in each.path]
    assert all("x-amz-checksum-crc32c" in each.headers for each in parts)
    numbers = {int(re.search(r"partNumber=(\d+)", each.path)[1]) for each in parts}
    assert numbers == set(range(1, max(numbers) + 1)) != {1}


def test_a_part_whose_tag_has_changed_is_looked_up(s3):
    """So it is where the loser of a race lands in a bucket that encrypts with KMS."""
    refusals = iter([(400, b"<Error><Code>InvalidPart</Code></Error>", {})])
    s3.proxy.fault = lambda each: (
        next(refusals, None) if each.method == "POST" and "uploadId" in each.path else None
    )
    state = noise(16)
    tensorferry.save(s3 / "out", state)
    assert s3.proxy.faults
    assert cli.digests(s3 / "out") == weights.digests(state)


def test_a_composition_whose_answer_is_lost_has_worked(gcs):
    faults = iter(["lose"])
    gcs.proxy.fault = lambda request: next(faults, None) if "/compose" in request.path else None
    state = noise(16)
    tensorferry.save(gcs / "out", state)
    assert gcs.proxy.faults
    assert len(data_objects(gcs)) == 1
    assert cli.digests(gcs / "out") == weights.digests(state)


def test_a_failed_save_leaves_no_parts(bucket):
    bucket.proxy.fault = lambda each: (
        403 if "/compose" in each.path or ("?uploadId" in each.path and each.method == "POST") else None
    )
    with pytest.raises(tensorferry.Error, match="cannot finish"):
        tensorferry.save(bucket / "failed", noise(16))
    assert bucket.files() == []
    if bucket.url.startswith("s3"):
        assert "failed" not in bucket.rclone("backend", "list-multipart-uploads", bucket.url)


def test_a_resumed_conversion_keeps_the_finished_objects_and_removes_the_rest(bucket, tmp_path):
    arrays = noise(64)
    source = weights.write_weights(tmp_path / "m.safetensors", arrays)
    flags = ("--to", "orbax", "--memory", "32MiB")
    reached = threading.Event()

    def refuse_the_second_page(request):
        if re.search(f"{JOURNAL}/2($|[?&])", unquote(request.path)) or "_METADATA" in request.path:
            reached.set()
            return 503
        return None

    bucket.proxy.delay, bucket.proxy.fault = 0.05, refuse_the_second_page
    with converting(source, bucket / "out", *flags):
        assert reached.wait(120)
    bucket.proxy.delay, bucket.proxy.fault = 0, lambda _: None
    before = set(data_objects(bucket))
    assert 0 < resumed_share(cli.convert(source, bucket / "out", *flags, "--resume")) < 1
    after = set(data_objects(bucket))
    assert before & after
    assert before - after
    listed = bucket.rclone("cat", bucket / "out/tensorferry.json")
    assert all(name.removeprefix("out/") in listed for name in after)
    assert cli.digests(bucket / "out") == weights.digests(arrays)


def save_over_many_files(bucket):
    """Retires a step of more than 120 objects, and returns the requests about them."""
    with tensorferry.CheckpointManager(bucket / "run", ocdbt=False) as manager:
        manager.save(1, {f"w{i}": np.arange(3) for i in range(60)})
    bucket.proxy.requests.clear()
    save_steps(bucket / "run", [2], max_to_keep=1)
    assert all(name.startswith("run/2/") for name in bucket.files())
    assert value_at(bucket / "run") == 2
    return [each for each in bucket.proxy.requests if is_removal(each) or each.method == "HEAD"]


def test_an_old_step_is_removed_in_batches(bucket):
    assert len(save_over_many_files(bucket)) < 20


@pytest.mark.full
@pytest.mark.parametrize("answer", [403, 501, (200, b"<DeleteResult/>", {})])
def test_what_a_batch_does_not_remove_is_removed_one_by_one(bucket, answer):
    bucket.proxy.fault = lambda each: answer if is_removal(each) and each.method == "POST" else None
    assert len(save_over_many_files(bucket)) > 120
