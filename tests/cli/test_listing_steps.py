"""steps lists a run, and `latest` names its newest step."""

import shutil
import time

import pytest

import tensorferry
from support import cli
from support.forked import forked
from support.saves import contents, save_steps, tree, value_at


@forked
def save_with_orbax(run):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], step_prefix="step")
    with ocp.CheckpointManager(run, options=options) as manager:
        for step in (5, 40):
            items = ocp.args.Composite(
                state=ocp.args.StandardSave(tree(step)), config=ocp.args.JsonSave({"a": 1})
            )
            manager.save(step, args=items, metrics=dict(loss=10 / step))


def test_a_run_of_orbax_s(tmp_path):
    start, run = time.time(), tmp_path / "checkpoints"
    save_with_orbax(run)
    shutil.copytree(run / "step_40", run / "step_41.orbax-checkpoint-tmp")
    report = cli.report("steps", tmp_path)
    assert report == tensorferry.steps(tmp_path)
    assert [(each["step"], each["finished"]) for each in report["steps"]] == [
        (5, True),
        (40, True),
        (41, False),
    ]
    for each in report["steps"][:2]:
        assert each["bytes"] == sum(map(len, contents(run / f"step_{each['step']}").values()))
        assert {"config", "state"} <= set(each["items"])
        assert start <= each["time"] <= time.time()
        assert each["metrics"] == dict(loss=10 / each["step"])
    lines = cli.run("steps", run).stdout.splitlines()
    assert lines[0].endswith("2 finished steps, 1 unfinished")
    assert "loss=0.25" in lines[2]
    assert "unfinished" in lines[3]


def test_a_run_in_a_bucket(bucket):
    with tensorferry.CheckpointManager(bucket / "run") as manager:
        for step in (9, 10):
            manager.save(step, tree(step), metadata=dict(loss=step))
    steps = cli.report("steps", bucket / "run")["steps"]
    assert [(each["step"], each["items"], each["metadata"]["loss"]) for each in steps] == [
        (9, ["default"], 9),
        (10, ["default"], 10),
    ]
    assert steps[0]["bytes"] == sum(
        map(int, bucket.rclone("lsf", "-R", "--files-only", "--format=s", bucket / "run/9").split())
    )


def test_what_is_no_run(tiny, tmp_path):
    assert cli.report("steps", tmp_path)["steps"] == []
    run = save_steps(tmp_path / "run", [1])
    for one in (tiny("qwen3"), tiny("qwen3") / "model.safetensors", run / "1", run / "1/default"):
        assert "one checkpoint" in cli.error("steps", one)
    assert "does not exist" in cli.error("steps", tmp_path / "absent")


def test_damaged_metadata_hides_no_step(tmp_path):
    run = save_steps(tmp_path / "run", [1, 2])
    (run / "1/_CHECKPOINT_METADATA").write_text("{")
    report = cli.report("steps", run)
    assert [each["time"] is None for each in report["steps"]] == [True, False]
    assert "_CHECKPOINT_METADATA" in report["notes"][0]


def test_latest_is_the_newest_step(tmp_path):
    run = save_steps(tmp_path / "run", [9, 10])
    assert (
        cli.report("inspect", run, "--step", "latest")["step"]
        == tensorferry.inspect(run, step="latest")["step"]
        == 10
    )
    assert value_at(run, step="latest") == tensorferry.open(run, step="latest")["b"][0] == 10
    with tensorferry.CheckpointManager(run) as manager:
        assert manager.restore("latest")["b"][0] == 10
        assert manager.metadata("latest") == manager.metadata(10)
    assert cli.completions("diff", "--step", "l") == ["latest"]
    assert "latest" in cli.error("check", run, "--step", "newest")
    with pytest.raises(TypeError, match="step"):
        tensorferry.restore(run, step="newest")
