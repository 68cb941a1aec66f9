"""Pre-training under jax.distributed, on loopback."""

import os
import shutil
import signal
import time

import pytest
from maxtext.common import checkpointing

from support import launched, processes, stock_orbax
from support.conditions import damage
from support.launched import TRAIN, sized

pytestmark = pytest.mark.full
LLAMA = sized("llama2-7b")


def train(count, folder, ours=True, before=None, **flags):
    """The losses of all runs in `folder` so far."""
    folder.mkdir(exist_ok=True)

    def member(index):
        own = {key: str(value).replace("PROCESS", str(index)) for key, value in flags.items()}
        log = os.open(folder / f"log-{index}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        return launched.enter(TRAIN, launched.command_line(folder, **own), ours, log, before)

    assert processes.run(count, member) == [0] * count, (folder / "log-0").read_text()[-4000:]
    return launched.losses_in(folder)


def test_two_processes_resume_with_one_local_folder_wiped(tmp_path):
    flags = sized("llama2-7b", layers=1) | dict(ici_data_parallelism=2, ici_fsdp_parallelism=1)
    tiers = dict(enable_emergency_checkpoint=True, local_checkpoint_period=1)
    tiers |= dict(local_checkpoint_directory=tmp_path / "local-PROCESS")
    train(2, tmp_path / "ours", steps=2, save_checkpoint_on_completion=False, **flags | tiers)
    shutil.rmtree(tmp_path / "local-0")
    losses = train(2, tmp_path / "ours", steps=4, **flags | tiers)
    assert "lacked their shards of step 1" in (tmp_path / "ours/log-0").read_text()
    assert losses == train(2, tmp_path / "stock", ours=False, steps=4, **flags)


def test_four_processes_train_on_beside_a_stalled_bucket_and_resume_exactly(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_FORCE_DEVICE_COPIES", "1")
    flags = sized("llama2-7b", hidden=128, mlp=256, layers=1) | launched.grain_data(tmp_path)
    for number in range(3):
        shutil.copy(tmp_path / "data.parquet", tmp_path / f"data{number}.parquet")
    flags |= dict(grain_train_files=tmp_path / "data*.parquet", checkpoint_period=3)
    flags |= dict(ici_data_parallelism=2, ici_fsdp_parallelism=2)
    held = []

    def hold_until_the_loop_has_gone_on(request):
        if request.method != "PUT" or "/checkpoints/0/" not in request.path:
            return
        deadline = time.monotonic() + 120
        while (
            "completed step: 1" not in (tmp_path / "ours/log-0").read_text() and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        held.append(time.monotonic() < deadline)

    s3.proxy.fault = hold_until_the_loop_has_gone_on
    ours = flags | dict(checkpoint_dir=s3 / "checkpoints/")
    train(4, tmp_path / "ours", steps=4, **ours)
    assert set(held) == {True}
    losses = train(4, tmp_path / "ours", steps=6, **ours)
    assert losses == train(4, tmp_path / "stock", ours=False, steps=6, **flags)
    assert "params" in stock_orbax.restore(s3.download("checkpoints/3", tmp_path / "step") / "items")


def test_the_batch_ramps_up_from_the_step_that_is_restored(tmp_path):
    flags = sized("llama2-7b", layers=1) | dict(enable_rampup_batch_size=True, per_device_batch_size=4)
    flags |= dict(per_device_batch_size_start=1, per_device_batch_size_increment=1, global_rampup_samples=12)
    steps = launched.run(TRAIN, tmp_path / "damaged", steps=5, **flags).checkpoints
    shutil.copytree(tmp_path / "damaged", tmp_path / "absent")
    shutil.rmtree(tmp_path / "absent/run/checkpoints/4")
    damage(steps / "4/items/d", "flipped")
    resumed = launched.run(TRAIN, tmp_path / "damaged", steps=7, **flags).losses
    assert resumed == launched.run(TRAIN, tmp_path / "absent", ours=False, steps=7, **flags).losses


def test_a_preempted_run_saves_the_step_that_it_stops_at(tmp_path):
    def preempt():
        stock = checkpointing.maybe_save_checkpoint

        def maybe_save_checkpoint(manager, state, config, iterator, step=None):
            if step == 1:
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.1)
            stock(manager, state, config, iterator, step)

        checkpointing.maybe_save_checkpoint = maybe_save_checkpoint

    flags = LLAMA | dict(steps=500, checkpoint_period=1000, enable_autocheckpoint=True)
    losses = train(1, tmp_path, before=preempt, **flags)
    saved = max(int(step.name) for step in (tmp_path / "run/checkpoints").iterdir())
    assert 1 <= saved < 499
    assert max(losses) in (saved - 1, saved)
