"""The package with gs:// and s3://."""

import multiprocessing
import os
import shutil
import threading
from unittest import mock

import numpy as np
import pytest

import tensorferry
from support.conditions import assert_mentions, warnings
from support.training import Job
from support.worker import in_worker


def state(step):
    return dict(w=np.full((600, 600), step, np.float32), step=np.int32(step))


def save_steps(url, steps, **options):
    with tensorferry.CheckpointManager(url, **options) as manager:
        for step in steps:
            manager.save(step, state(step))


def steps_in(bucket):
    return {key.split("/")[1] for key in bucket.files()}


def test_a_tree_is_saved_opened_and_restored(bucket):
    bucket.proxy.fail_one_in(10)
    tensorferry.save(bucket / "tree", state(3))
    np.testing.assert_array_equal(tensorferry.restore(bucket / "tree")["w"], state(3)["w"])
    with pytest.raises(tensorferry.Error, match="exists"):
        tensorferry.save(bucket / "tree", state(4))
    tensorferry.save(bucket / "tree", state(4), overwrite=True)
    assert tensorferry.restore(bucket / "tree")["step"] == 4


@pytest.mark.parametrize("fault", [503, "lose"])
def test_an_overwrite_whose_copies_are_sent_twice_replaces_every_file(bucket, fault):
    """Two manifests of one size have one CRC-32C, so it must not pass for proof that a copy has worked."""
    tensorferry.save(bucket / "tree", state(3))
    seen = set()

    def fail_once(request):
        is_copy = "/rewriteTo/" in request.path or (request.method == "POST" and "uploadId" in request.path)
        if is_copy and request.path not in seen:
            seen.add(request.path)
            return fault

    bucket.proxy.fault = fail_once
    for step in (4, 5):
        seen.clear()
        tensorferry.save(bucket / "tree", state(step), overwrite=True)
        assert any("manifest.ocdbt" in path for path in seen)
        assert tensorferry.restore(bucket / "tree")["step"] == step


@pytest.mark.parametrize("last_request", ["_METADATA", "2/commit_success.txt"])
def test_an_interrupted_save_is_never_taken_for_a_step(s3, last_request):
    save_steps(s3 / "run", [1])
    reached = threading.Event()
    is_last = lambda request: request.method == "PUT" and request.path.endswith(last_request)  # noqa: E731
    s3.proxy.fault = lambda request: (reached.set() or 503) if is_last(request) else None
    saver = multiprocessing.get_context("fork").Process(target=save_steps, args=(s3 / "run", [2]))
    saver.start()
    assert reached.wait(120)
    saver.kill()
    saver.join()
    s3.proxy.fault = lambda _: None
    assert steps_in(s3) == {"1", "2"}

    assert tensorferry.restore(s3 / "run")["step"] == 1
    with tensorferry.CheckpointManager(s3 / "run") as manager, warnings() as said:
        assert manager.all_steps() == [1]
        assert manager.restore()["step"] == 1
    assert_mentions(said, "interrupted save", "2")
    save_steps(s3 / "run", [3, 4], max_to_keep=2)
    assert steps_in(s3) == {"3", "4"}


def test_a_step_that_has_no_marker_or_is_damaged_is_moved_aside_and_never_deleted(bucket):
    save_steps(bucket / "run", [1, 2, 3])
    bucket.rclone("deletefile", bucket / "run/2/commit_success.txt")
    bucket.rclone("deletefile", bucket / "run/3/default/manifest.ocdbt")
    count = len(bucket.files())
    with tensorferry.CheckpointManager(bucket / "run") as manager:
        assert manager.restore()["step"] == 1
        for step in (2, 3):
            manager.save(step, state(step))
        assert manager.all_steps() == [1, 2, 3]
    assert steps_in(bucket) == {"1", "2", "3", "2.damaged", "3.damaged"}
    assert len([key for key in bucket.files() if not key.startswith(("run/2/", "run/3/"))]) == count


@in_worker
def train_wipe_and_resume(environment, run, local):
    tiers = dict(save_interval_steps=10, local_directory=local, local_save_interval_steps=2)
    with mock.patch.dict(os.environ, environment):
        Job("nnx", 4).run(run, until=12, **tiers)
        shutil.rmtree(local)
        Job("nnx", 4).resume(run, **tiers).assert_goes_on_as_if_uninterrupted(10)


def test_a_run_resumes_exactly_from_its_bucket_once_the_local_folder_is_wiped(gcs, tmp_path):
    gcs.proxy.fail_one_in(10)
    train_wipe_and_resume(gcs.environment, gcs / "run", tmp_path / "local")
    assert steps_in(gcs) == {"10"}
