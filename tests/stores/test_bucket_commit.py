"""The commit in a bucket, beside other writers and after a kill."""

import contextlib
import multiprocessing
import os
import threading
from urllib.parse import unquote

import pytest

import tensorferry
from support import cli, crafted
from support.conditions import damage
from support.preempted import converting
from support.saves import contents, save_steps, saved, tree, value_at


def is_write_of(request, part):
    return request.method in ("PUT", "POST") and part in unquote(request.path)


@contextlib.contextmanager
def stalled(bucket, part):
    """Holds the writes with `part` in their path until the block ends. Yields the event of the first's
    arrival. Jobs that start after it go round the proxy."""
    arrived, gate, upstream = threading.Event(), threading.Event(), f"http://{bucket.proxy.upstream}"
    around = {name: upstream for name, value in bucket.environment.items() if value == bucket.proxy.url}

    def hold(request):
        if is_write_of(request, part) and not gate.is_set():
            os.environ.update(around)
            arrived.set()
            gate.wait(120)

    bucket.proxy.fault = hold
    try:
        yield arrived
    finally:
        gate.set()
        os.environ.update(bucket.environment)


def killed_at(bucket, part, *words):
    arrived = threading.Event()
    bucket.proxy.fault = lambda request: (arrived.set() or 503) if is_write_of(request, part) else None
    with converting(*words):
        assert arrived.wait(120)
    bucket.proxy.fault = lambda _: None


@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("part", ["data", "_METADATA", "2/commit_success.txt"])
def test_a_slow_writer_cannot_harm_the_step_that_another_has_committed(bucket, ocdbt, part):
    run = save_steps(bucket / "run", [1])
    slow = tensorferry.CheckpointManager(run, max_to_keep=1, ocdbt=ocdbt)
    with stalled(bucket, part.replace("data", "/d/" if ocdbt else "/a/c/")) as arrived:
        slow.save(2, tree(7))
        assert arrived.wait(120)
        save_steps(run, [2], max_to_keep=1, ocdbt=ocdbt)
        committed = [name for name in bucket.files() if "-tmp" not in name]
    with pytest.raises(tensorferry.Error, match="another process"):
        slow.close()
    assert value_at(run) == 2
    assert bucket.files() == committed


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_slow_conversion_cannot_harm_one_that_has_committed(bucket, tmp_path, name):
    slow, quick = (saved(tmp_path / str(value), value) for value in (1, 2))
    with contextlib.ExitStack() as running:
        with stalled(bucket, "tensorferry.json") as arrived:
            loser = running.enter_context(converting(slow, bucket / name, "--to", "safetensors"))
            assert arrived.wait(120)
            cli.convert(quick, bucket / name, "--to", "safetensors")
        assert loser.wait() == 2
    assert value_at(bucket / name) == 2
    assert len(bucket.files()) == 2


@pytest.mark.parametrize(
    ("name", "to"), [("out", "orbax"), ("out", "safetensors"), ("a.safetensors", "safetensors")]
)
def test_an_overwrite_that_fails_leaves_the_old_output(bucket, tmp_path, name, to):
    cli.convert(saved(tmp_path / "old", 1), bucket / name, "--to", to)
    before = bucket.files()
    damage(saved(tmp_path / "new", 2), "flipped")
    cli.error("convert", tmp_path / "new", bucket / name, "--to", to, "--overwrite")
    assert (value_at(bucket / name), bucket.files()) == (1, before)


@pytest.mark.parametrize(("part", "value"), [("/out/_METADATA", 1), ("model/manifest.ocdbt", 2)])
def test_a_killed_overwrite_is_undone_or_completed_by_the_next_run(s3, tmp_path, part, value):
    output = saved(s3 / "model", 1)
    count = len(s3.files())
    command = (saved(tmp_path / "new", 2), output, "--to", "orbax")
    killed_at(s3, part, *command, "--overwrite")
    assert "add --overwrite" in cli.error("convert", *command)
    assert value_at(output) == value
    cli.run("convert", *command, "--overwrite")
    assert (value_at(output), len(s3.files())) == (2, count)


def test_what_config_names_is_never_replaced(s3, tiny, tmp_path):
    model = s3.upload(tiny("qwen3"), "model")
    before = s3.files()
    cli.convert(tiny("qwen3"), tmp_path / "ckpt")
    assert "holds the config" in cli.error(
        "convert", tmp_path / "ckpt", model, "--config", model, "--overwrite"
    )
    assert s3.files() == before


@pytest.mark.parametrize("later", ["run", "notes.txt", "0/items/_METADATA"])
def test_a_killed_conversion_gives_no_right_to_what_came_later(s3, tiny, tmp_path, later):
    killed_at(s3, "/items/manifest.ocdbt", tiny("qwen3"), s3 / "exp")
    if later == "run":
        save_steps(s3 / "exp/run1/checkpoints", [5000])
        assert value_at(s3 / "exp/run1") == 5000
    else:
        s3.upload(crafted.write(tmp_path / "mine", {later: b"mine"}), "exp")
    before = s3.files()
    assert "exists" in cli.error("convert", tiny("qwen3"), s3 / "exp")
    assert s3.files() == before


def test_a_file_that_takes_one_of_the_outputs_names_meanwhile_is_kept(s3, tmp_path):
    with contextlib.ExitStack() as running:
        with stalled(s3, "/d/") as arrived:
            conversion = running.enter_context(
                converting(saved(tmp_path / "a", 1), s3 / "out", "--to", "orbax")
            )
            assert arrived.wait(120)
            s3.upload(crafted.write(tmp_path / "mine", {"_METADATA": b"mine", "notes": b"mine"}), "out")
        assert conversion.wait() == 2
    assert s3.files() == ["out/_METADATA", "out/notes"]
    assert s3.rclone("cat", s3 / "out/_METADATA") == "mine"


def test_retention_leaves_a_steps_other_files_and_another_jobs_folders(bucket, tmp_path):
    run = save_steps(bucket / "run", [1, 2])
    others = {"1/eval.json": b"1", "0/results.csv": b"2", "best_1/.orbax-checkpoint-tmp": b"3"}
    bucket.upload(crafted.write(tmp_path, others), "run")
    save_steps(run, [3], max_to_keep=1)
    assert [name for name in bucket.files() if not name.startswith("run/3/")] == sorted(
        f"run/{n}" for n in others
    )
    assert tensorferry.CheckpointManager(run).all_steps() == [3]


def test_the_steps_marker_is_enough_for_its_item(s3):
    save_steps(s3 / "run", [1])
    s3.rclone("deletefile", s3 / "run/1/default/commit_success.txt")
    assert value_at(s3 / "run/1/default") == 1


def test_a_save_that_was_killed_in_a_bucket_is_unfinished_through_a_mount_too(s3, tmp_path):
    save_steps(s3 / "run", [1])
    with stalled(s3, "2/default/manifest.ocdbt") as arrived:
        saver = multiprocessing.get_context("fork").Process(target=save_steps, args=(s3 / "run", [2]))
        saver.start()
        assert arrived.wait(120)
        saver.kill()
        saver.join()
        mount = s3.download("run", tmp_path / "run")
    assert value_at(mount) == 1
    save_steps(mount, [2], max_to_keep=2)
    assert (value_at(mount, step=1), value_at(mount)) == (1, 2)
    assert not list(mount.rglob("*-tmp*"))


def test_an_upload_of_the_same_names_and_sizes_is_not_a_killed_conversions(s3, tmp_path):
    source, output = saved(tmp_path / "source", 1), s3 / "out"
    cli.convert(source, tmp_path / "theirs", "--to", "safetensors")
    sidecar = tmp_path / "theirs/tensorferry.json"
    sidecar.write_bytes(sidecar.read_bytes().swapcase())
    killed_at(s3, "out/tensorferry.json", source, output, "--to", "safetensors")
    s3.upload(tmp_path / "theirs", "out")
    assert "add --overwrite" in cli.error("convert", source, output, "--to", "safetensors")
    assert contents(s3.download("out", tmp_path / "kept")).items() >= contents(tmp_path / "theirs").items()


def test_a_flag_that_goes_after_it_was_listed_does_not_fail_a_reader(s3, tmp_path):
    run = save_steps(s3 / "run", [1, 2])
    crafted.write(tmp_path / "flagged", {".orbax-checkpoint-tmp": b"late"})
    s3.upload(tmp_path / "flagged", "run/2")

    def remove_flag(request):
        if request.method == "GET" and unquote(request.path).endswith("2/.orbax-checkpoint-tmp"):
            s3.proxy.fault = lambda _: None
            s3.rclone("deletefile", s3 / "run/2/.orbax-checkpoint-tmp")

    s3.proxy.fault = remove_flag
    assert cli.report("inspect", run)["step"] == 2
