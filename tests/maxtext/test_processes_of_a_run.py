"""Pre-training under jax.distributed, on loopback."""

import os
import shutil
import signal
import time

import pytest
from maxtext.common import checkpointing

from support import launched, processes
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
    assert "step 1 was completed" in (tmp_path / "ours/log-0").read_text()
    assert losses == train(2, tmp_path / "stock", ours=False, steps=4, **flags)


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
