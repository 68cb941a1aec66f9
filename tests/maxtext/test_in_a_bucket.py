"""The launcher with its checkpoints in a bucket, judged by stock MaxText's uninterrupted run on a disk."""

import shutil

import pytest

from support.launched import TRAIN, run, sized


@pytest.mark.full
@pytest.mark.parametrize("bucket", ["gcs", "s3"], indirect=True)
def test_a_run_resumes_from_its_bucket_once_the_local_folder_is_wiped(bucket, reference, grain, tmp_path):
    flags, local = sized("llama2-7b") | grain, tmp_path / "local"
    stock = reference(**flags)
    flags |= dict(checkpoint_dir=bucket / "checkpoints/", enable_emergency_checkpoint=True)
    flags |= dict(local_checkpoint_directory=local, local_checkpoint_period=1)
    bucket.proxy.fail_one_in(10)
    local.mkdir()
    run(TRAIN, tmp_path, steps=4, save_checkpoint_on_completion=False, **flags)
    assert {name.split("/")[1] for name in bucket.files()} == {"0", "2"}
    shutil.rmtree(local)
    local.mkdir()
    assert run(TRAIN, tmp_path, steps=6, **flags).losses == {step: stock.losses[step] for step in (3, 4, 5)}
