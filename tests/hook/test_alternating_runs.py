"""Runs that go back and forth between stock Orbax and the hook."""

import contextlib

import numpy as np
import pytest

import tensorferry
from support import cli, processes
from support.conditions import assert_mentions, full, warnings
from support.forked import forked
from support.orbax_jobs import hooked, use_the_emulator, v0_step, v1_step

STEPS = dict(v0=v0_step, v1=v1_step)


def job(_, api, run, step, is_hooked, **options):
    if str(run).startswith("gs://"):
        use_the_emulator()
    with hooked(**options) if is_hooked else contextlib.nullcontext([]) as said:
        STEPS[api](run, step)
    return said


def run_job(count, *args, **options):
    if count == 1:
        return [forked(job)(0, *args, devices=2, **options)]
    return processes.run(count, job, *args, devices=2, **options)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("api", STEPS)
def test_a_run_alternates_at_every_step(tmp_path, api, count):
    for step in (1, 2, 3, 4):
        assert run_job(count, api, tmp_path, step, step % 2 == 1) == [[]] * count
    assert sorted(path.name for path in tmp_path.iterdir()) == ["3", "4"]
    assert all((tmp_path / "3" / item / "tensorferry.json").exists() for item in ("state", "ema"))
    assert not list((tmp_path / "4").rglob("tensorferry.json"))
    assert not list((tmp_path / "3").rglob("ocdbt.process_*"))
    cli.run("check", tmp_path / "3")
    assert np.asarray(tensorferry.open(tmp_path, step=3, item="state")["step"]) == 3


@pytest.mark.full
@pytest.mark.parametrize(("api", "count"), [("v0", 1), ("v1", 2), full("v0", 2), full("v1", 1)])
def test_a_run_alternates_in_a_bucket(gcs, api, count):
    for step in (1, 2, 3):
        run_job(count, api, gcs / "run", step, step % 2 == 1)
    ours = {key for key in gcs.files() if "tensorferry" in key and "/data/" not in key}
    assert ours == {"run/3/state/tensorferry.json", "run/3/ema/tensorferry.json"}
    cli.run("check", gcs / "run")


@pytest.mark.parametrize(("api", "count"), [("v0", 2), ("v1", 2), full("v0", 1), full("v1", 1)])
def test_a_state_beyond_the_staging_memory_is_written_before_save_returns(tmp_path, monkeypatch, api, count):
    monkeypatch.setenv("TENSORFERRY_FORCE_DEVICE_COPIES", "1")
    said = run_job(count, api, tmp_path, 1, True, staging_memory="1MiB")
    assert len(said[0]) == 1
    assert_mentions(said[0], "save() waits", "staging memory is 1")
    run_job(count, api, tmp_path, 2, False)


def test_a_bucket_that_only_orbax_can_write_is_left_to_it(gcs):
    gcs.proxy.fault = lambda request: 403 if "tensorferry" in request.headers.get("user-agent", "") else None

    @forked
    def train():
        use_the_emulator()
        tensorferry.orbax.install()
        with warnings() as said:
            for step in (1, 2):
                v1_step(gcs / "run", step)
        return said

    on_saving, _ = train()
    assert_mentions(on_saving, "stock Orbax", "cannot write", "403")
    assert not [key for key in gcs.files() if "tensorferry" in key]
    assert "run/2/commit_success.txt" in gcs.files()
