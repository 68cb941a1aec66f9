"""Kills at random moments of saving and retention lose no step that was acknowledged, and harm none."""

import itertools
import multiprocessing
import random
import signal
import time

import jax
import pytest

from support.training import Job
from support.trees import bits, on_host
from support.worker import in_worker
from tensorferry import CheckpointManager

KEEP_PERIOD = 50


@in_worker
def trained_state():
    state = on_host(Job("linen", 4).train(2).state)
    return dict(params=state.params, opt_state=state.opt_state, step=state.step)


def at_step(state, step):
    return jax.tree.map(lambda leaf: leaf + leaf.dtype.type(step), state)


def save_for_ever(state, options, acknowledgements):
    with CheckpointManager(**options) as manager:
        for step in itertools.count((manager.latest_step() or 0) + 1):
            manager.save(step, at_step(state, step))
            manager.wait_until_finished()
            acknowledgements.send(step)


def acknowledged_before_a_kill(state, options, rng):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    saver = context.Process(target=save_for_ever, args=(state, options, sender))
    saver.start()
    try:
        sender.close()
        steps = [receiver.recv()]
        start = time.monotonic()
        steps.append(receiver.recv())
        time.sleep(rng.uniform(0, 2) * (time.monotonic() - start))  # Anywhere in the next two saves.
    finally:
        saver.kill()
        saver.join()
    assert saver.exitcode == -signal.SIGKILL
    with pytest.raises(EOFError):  # noqa: PT012
        while True:
            steps.append(receiver.recv())
    return steps


@pytest.mark.parametrize("tiers", [1, 2])
@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.full)])
def test_kills(tmp_path, kills, tiers):
    state, rng, acknowledged = trained_state(), random.Random(0), []
    persistent = dict(directory=tmp_path / "run", max_to_keep=2, keep_period=KEEP_PERIOD)
    options = persistent | dict(local_directory=tmp_path / "local" if tiers == 2 else None)
    for _ in range(kills):
        acknowledged += acknowledged_before_a_kill(state, options, rng)
        for view in (persistent, options)[:tiers]:
            with CheckpointManager(**view) as manager:
                # The first restore copies a step that the kill left local, and retention follows that copy.
                manager.restore(None, state)
                manager.wait_until_finished()
                steps = manager.all_steps()
                assert steps[-1] >= acknowledged[-1]
                assert len(steps) >= 2
                assert {step for step in acknowledged if step % KEEP_PERIOD == 0} <= set(steps)
                for step in steps:
                    assert bits(manager.restore(step, state)) == bits(at_step(state, step))
