"""Which folders are a run's steps, for the manager and the commands alike, and what retention may remove."""

import json
import multiprocessing
import os
import shutil
import signal
import time

import orbax.checkpoint as ocp
import pytest

import tensorferry
from support import cli, crafted
from support.forked import forked
from support.saves import contents, names, save_steps, saved, tree, value_at
from tensorferry import CheckpointManager


@forked
def stock_steps(run, steps, **options):
    with ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step in steps:
            items = dict(state=ocp.args.StandardSave(tree(step)), data=ocp.args.JsonSave(dict(at=step)))
            manager.save(step, args=ocp.args.Composite(**items))


@pytest.mark.parametrize("name", ["pretrained_0", "ema_900", "llama_3", "warm_start_0", "pretrained"])
@pytest.mark.parametrize("comes_first", [True, False])
def test_a_checkpoint_that_only_lies_in_the_folder_is_no_step(tmp_path, name, comes_first):
    if not comes_first:
        save_steps(tmp_path, [1])
    saved(tmp_path / name, 99)
    assert CheckpointManager(tmp_path).all_steps() == ([] if comes_first else [1])
    save_steps(tmp_path, [2, 3, 4], max_to_keep=2)
    assert names(tmp_path) == ["3", "4", name]
    assert (value_at(tmp_path), value_at(tmp_path / name)) == (4, 99)
    assert cli.report("inspect", tmp_path)["step"] == 4


@pytest.mark.parametrize("name", ["pretrained_0", "llama_3", "warm_start_0"])
def test_nor_is_a_copy_of_another_runs_step(tmp_path, name):
    shutil.copytree(save_steps(tmp_path / "other", [7]) / "7", tmp_path / "run" / name)
    assert CheckpointManager(tmp_path / "run").all_steps() == []
    save_steps(tmp_path / "run", [4, 5, 6], max_to_keep=1)
    assert names(tmp_path / "run") == ["6", name]


@pytest.mark.parametrize("prefix", ["mine", "llama_base"])
def test_a_run_keeps_the_prefix_that_orbax_gave_it(tmp_path, prefix):
    stock_steps(tmp_path, [1, 2], step_prefix=prefix, step_format_fixed_length=4)
    for step in (3, 4):
        save_steps(tmp_path, [step], max_to_keep=1)
        assert names(tmp_path) == [f"{prefix}_000{step}"]
    assert value_at(tmp_path) == 4


def test_a_lone_step_under_an_unusual_prefix_is_resumed_and_never_removed(tmp_path):
    stock_steps(tmp_path, [1], step_prefix="mine")
    assert CheckpointManager(tmp_path).all_steps() == [1]
    for step in (2, 3):
        save_steps(tmp_path, [step], max_to_keep=1)
    assert names(tmp_path) == ["mine_1", "mine_3"]


@pytest.mark.parametrize("writer", [save_steps, stock_steps])
def test_retention_removes_a_step_and_not_what_was_put_into_it(tmp_path, writer):
    writer(tmp_path, [1, 2])
    crafted.write(tmp_path, {"1/eval.json": b"1", "1/samples/a.txt": b"2", "2024/results.csv": b"3"})
    saved(tmp_path / "1/copy", 99)
    save_steps(tmp_path, [3, 4], max_to_keep=1)
    assert names(tmp_path) == ["1", "2024", "4"]
    assert names(tmp_path / "1") == ["copy", "eval.json", "samples", "tensorferry-retired.txt"]
    assert value_at(tmp_path / "1/copy") == 99
    assert CheckpointManager(tmp_path).all_steps() == [4]


def test_retention_spares_a_checkpoint_that_was_saved_into_a_numbered_folder(tmp_path):
    saved(tmp_path / "2024/model", 99)
    save_steps(tmp_path, [3000, 3001], max_to_keep=1)
    assert names(tmp_path) == ["2024", "3001"]
    assert value_at(tmp_path / "2024/model") == 99


def test_retention_clears_this_runs_leftovers_only(tmp_path):
    others = ["best_1.orbax-checkpoint-tmp", "export.orbax-checkpoint-tmp", "9.orbax-checkpoint-tmp"]
    crafted.write(
        tmp_path / "run",
        {
            f"{name}/d/0": b"being written"
            for name in [*others, "1.orbax-checkpoint-tmp", "0.orbax-checkpoint-tmp-1712"]
        },
    )
    resumable = cli.ROOT / "tests/promises/0.2.0/unfinished.orbax-checkpoint-tmp"
    shutil.copytree(resumable, tmp_path / "run/2.orbax-checkpoint-tmp")
    before = contents(tmp_path / "run/2.orbax-checkpoint-tmp")
    save_steps(tmp_path / "run", [3], max_to_keep=1)
    assert names(tmp_path / "run") == sorted([*others, "2.orbax-checkpoint-tmp", "3"])
    assert contents(tmp_path / "run/2.orbax-checkpoint-tmp") == before != {}


def test_a_step_that_is_a_link_is_retired_as_a_link(tmp_path):
    before = contents(save_steps(tmp_path / "old", [5]))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/5").symlink_to("../old/5")
    (tmp_path / "run/7").symlink_to("nowhere")
    assert CheckpointManager(tmp_path / "run").all_steps() == [5]
    save_steps(tmp_path / "run", [6, 7], max_to_keep=2)
    assert names(tmp_path / "run") == ["6", "7", "7.damaged"]
    assert contents(tmp_path / "old") == before


def test_a_step_that_orbax_is_writing_in_place_is_not_finished(tmp_path):
    stock_steps(tmp_path, [1, 2])
    for marker in (tmp_path / "2").rglob("commit_success.txt"):
        marker.unlink()
    assert value_at(tmp_path) == 2
    file = tmp_path / "2/_CHECKPOINT_METADATA"
    file.write_text(json.dumps(json.loads(file.read_text()) | dict(commit_timestamp_nsecs=None)))
    assert (value_at(tmp_path), CheckpointManager(tmp_path).all_steps()) == (1, [1])
    assert "no time of commit" in cli.error("inspect", tmp_path / "2")


def test_of_two_jobs_that_save_the_same_steps_exactly_one_succeeds_at_each(tmp_path):
    def job(value, results):
        with CheckpointManager(tmp_path, asynchronous=False) as manager:
            won = []
            for step in range(40):
                try:
                    manager.save(step, tree(value))
                    won.append((step, value))
                except tensorferry.Error:
                    pass
        results.put(won)

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    for value in (1, 2):
        context.Process(target=job, args=(value, results)).start()
    won = sorted(results.get(timeout=300) + results.get(timeout=300))
    assert won == [(step, value_at(tmp_path, step=step)) for step in range(40)]


def test_a_forked_worker_of_a_killed_job_does_not_hold_its_step(tmp_path):
    class ForksWhenItIsRead:
        shape, dtype = tree(1)["a"].shape, tree(1)["a"].dtype

        def __getitem__(self, index):
            if (worker := os.fork()) == 0:
                time.sleep(600)
            (tmp_path / "worker").write_text(str(worker))
            os.kill(os.getpid(), signal.SIGKILL)

    job = multiprocessing.get_context("fork").Process(
        target=lambda: CheckpointManager(tmp_path / "run", asynchronous=False).save(
            1, dict(a=ForksWhenItIsRead())
        )
    )
    job.start()
    os.waitpid(job.pid, 0)
    try:
        assert names(tmp_path / "run") == ["1.orbax-checkpoint-tmp"]
        assert names(save_steps(tmp_path / "run", [1])) == ["1"]
    finally:
        os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)


@pytest.mark.parametrize("name", ["params", "ema"])
def test_a_tree_that_was_put_into_a_step_outlives_it_and_is_no_step(tmp_path, name):
    save_steps(tmp_path, [1])
    saved(tmp_path / "1" / name, 77)
    save_steps(tmp_path, [2, 3, 4], max_to_keep=1)
    assert CheckpointManager(tmp_path).all_steps() == [4]
    assert value_at(tmp_path / "1" / name) == 77


def test_retention_takes_a_steps_tree_and_not_the_export_beside_it(tmp_path):
    saved(tmp_path / "1/default", 1)
    cli.convert(saved(tmp_path / "other", 5), tmp_path / "export", "--to", "safetensors")
    shutil.copytree(tmp_path / "export", tmp_path / "1", dirs_exist_ok=True)
    save_steps(tmp_path, [2], max_to_keep=1)
    assert contents(tmp_path / "1") == contents(tmp_path / "export")


def test_retention_leaves_a_users_files_in_folders_that_orbax_also_names(tmp_path):
    stock_steps(tmp_path, [1])
    folders = ["state/metrics", "state/metadata", "state/huggingface", "metrics"]
    mine = {f"{folder}/results.csv": b"mine" for folder in folders}
    crafted.write(tmp_path / "1", mine)
    save_steps(tmp_path, [2], max_to_keep=1)
    assert contents(tmp_path / "1") == mine


def test_checkpoints_that_no_manager_saved_make_no_run_under_an_unusual_prefix(tmp_path):
    old = save_steps(tmp_path / "old", [10], item="model_params")
    crafted_run = tmp_path / "run"
    for number in (1, 2):
        saved(crafted_run / f"seed_{number}/model", number)
        cli.convert(old, crafted_run / f"sft_{number}/state", "--to", "orbax")
    before = contents(crafted_run)
    save_steps(crafted_run, [100, 200], max_to_keep=1)
    assert CheckpointManager(crafted_run).all_steps() == [200]
    assert contents(crafted_run).items() >= before.items()


def test_another_runs_directory_is_refused_as_a_local_folder(tmp_path):
    other = save_steps(tmp_path / "other", [1, 2, 3])
    before = contents(other)
    with pytest.raises(tensorferry.Error, match="was not saved as a local step"):
        save_steps(tmp_path / "run", [4, 5, 6], local_directory=other)
    with pytest.raises(tensorferry.Error, match="was not saved as a local step"):
        CheckpointManager(tmp_path / "run", local_directory=other).restore()
    assert contents(other) == before


@pytest.mark.parametrize("name", ["checkpoints/", "checkpoint_10", "checkpoint_20"])
def test_the_commands_find_the_steps_that_the_manager_does(tmp_path, name):
    save_steps(tmp_path, [10, 20])
    (tmp_path / name).mkdir() if name.endswith("/") else saved(tmp_path / name, 99)
    assert value_at(tmp_path) == CheckpointManager(tmp_path).latest_step() == 20
