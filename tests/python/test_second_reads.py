"""One bad answer decides nothing, a retired step is not damaged, and what is not restored is named."""

import itertools
import shutil
from unittest import mock

import numpy as np
import orbax.checkpoint as ocp
import pytest

import tensorferry
from support.conditions import assert_mentions, warnings
from support.forked import forked
from tensorferry import CheckpointManager, Error
from tensorferry._restore import RestoreRequest


class Position:
    def __init__(self, state=None):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def save_steps(directory, steps, **options):
    with CheckpointManager(directory, **options) as manager:
        for step in steps:
            manager.save(step, dict(w=np.full(1 << 12, step)), iterator=Position(step))


@pytest.mark.parametrize("status", [404, pytest.param(503, marks=pytest.mark.full)])
def test_no_single_bad_answer_changes_the_item_or_the_step(s3, monkeypatch, status):
    save_steps(s3 / "run", [1, 2], item="items")
    monkeypatch.setenv("TENSORFERRY_MAX_ATTEMPTS", "1")
    for bad in itertools.count():
        numbers = itertools.count()
        s3.proxy.fault = lambda _, numbers=numbers, bad=bad: status if next(numbers) == bad else None
        try:
            with CheckpointManager(s3 / "run") as manager:
                loaded = tensorferry.load_state(dict(w=np.zeros(1 << 12, int)), manager=manager)
                is_past_the_last = next(numbers) <= bad
                s3.proxy.fault = lambda _: None
                assert (loaded.step, loaded.state["w"][0]) == (2, 2)
                manager.save(3, loaded.state)
        except tensorferry.DamagedError:
            raise
        except Error:
            continue
        assert tensorferry.inspect(s3 / "run/3")["item"] == "items"
        s3.rclone("purge", s3 / "run/3")
        if is_past_the_last:
            break


def test_damage_in_the_iterator_is_passed_over(tmp_path):
    save_steps(tmp_path, [1, 2])
    file = tmp_path / "2/iter/process_0-of-1.json"
    file.write_bytes(file.read_bytes() + bytes(5))
    position = Position()
    assert CheckpointManager(tmp_path).restore(iterator=position)["w"][0] == position.state == 1


def retiring_step_1(directory):
    """A trainer saves step 2, and retires step 1, between the opening of a step and its reading."""
    read = RestoreRequest.read

    def late(wish, checkpoint, weights_only):
        if checkpoint.step == 1:
            save_steps(directory, [2], max_to_keep=1)
            raise Error("a file is gone")
        return read(wish, checkpoint, weights_only)

    save_steps(directory, [1])
    return mock.patch.object(RestoreRequest, "read", late)


TARGET = dict(w=np.zeros(1 << 12, int))
READERS = dict(
    restore=lambda run, step: tensorferry.restore(run, step=step),
    manager=lambda run, step: CheckpointManager(run).restore(step),
    state_path=lambda run, step: tensorferry.load_state(TARGET, state_path=run / str(step or "")).state,
    load_state=lambda run, _: tensorferry.load_state(TARGET, manager=CheckpointManager(run)).state,
)


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_of_the_newest_step_follows_the_run(tmp_path, reader):
    with retiring_step_1(tmp_path):
        assert READERS[reader](tmp_path, None)["w"][0] == 2


@pytest.mark.parametrize("reader", ["restore", "manager", "state_path"])
def test_a_reader_of_one_step_is_told_that_it_was_removed(tmp_path, reader):
    with retiring_step_1(tmp_path), pytest.raises(Error, match="step 1 was removed"):
        READERS[reader](tmp_path, 1)


@forked
def save_three_items(directory):
    items = dict(
        state=ocp.args.StandardSave(TARGET), ema=ocp.args.StandardSave(TARGET), data=ocp.args.JsonSave({})
    )
    with ocp.CheckpointManager(directory) as stock:
        stock.save(1, args=ocp.args.Composite(**items))


def test_every_reader_names_the_items_and_the_iterator_that_it_leaves(tmp_path):
    save_three_items(tmp_path / "stock")
    save_steps(tmp_path / "ours", [1])
    for read in READERS.values():
        with warnings() as notes:
            read(tmp_path / "stock", None)
        assert notes == ["other items of this step, which are not restored: data, ema"]
        with warnings() as notes:
            read(tmp_path / "ours", None)
        assert_mentions(notes, "iterator")


def test_an_optimizer_item_is_named_only_if_it_is_left(tmp_path):
    tree = dict(w=1, optimizer_state=dict(mu=2))
    with CheckpointManager(tmp_path, item="model_params") as manager:
        manager.save(1, tree)
        assert tensorferry.load_state(tree, manager=manager).notes == []
    assert tensorferry.load_state(tree, state_path=tmp_path).notes == []
    with warnings() as notes:
        tensorferry.restore(tmp_path, item="model_params")
    assert_mentions(notes, "optimizer_state")


def test_a_save_alone_copies_what_was_due_and_says_so(tmp_path):
    save_steps(tmp_path / "run", [1, 2], local_directory=tmp_path / "local")
    shutil.rmtree(tmp_path / "run/1")
    with warnings() as notes:
        save_steps(tmp_path / "run", [3], local_directory=tmp_path / "local")
    assert_mentions(notes, "step 1 had not reached")
    assert tensorferry.restore(tmp_path / "run", step=1)["w"][0] == 1
