"""A conversion leaves the old output or the new one, and replaces only what it may."""

import contextlib
import random
import shutil
import signal
import subprocess
import time

import pytest

from benchmarks import generate, shapes
from support import cli, crafted
from support.weights import assert_same_weights

UNFINISHED = ".orbax-checkpoint-tmp"
SAMPLES = cli.ROOT / "tests/promises/0.1.0"
TARGETS = ["maxtext", "orbax", "safetensors"]


@pytest.fixture
def endless(tmp_path):
    """A model of 8 GB that takes no room, so that a conversion is sure to be under way when it is stopped."""
    return generate.write_model(tmp_path / "source", shapes.dense("qwen3", 2560, 9728, 32, 32), sparse=True)


def finished_files(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [file for file in files if UNFINISHED not in str(file)]


@contextlib.contextmanager
def converting(source, destination, *flags):
    command = [cli.PROGRAM, "convert", source, destination, *flags]
    # A shell's background job, as a test run may be, inherits an ignored SIGINT.
    with subprocess.Popen(["env", "--default-signal=INT", *command]) as process:
        try:
            yield process
        finally:
            process.kill()


def stop_midway(signal_number, source, destination, *flags):
    with converting(source, destination, *flags) as process:
        while not any(UNFINISHED in str(path) and path.is_file() for path in destination.parent.rglob("*")):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal_number)
        assert process.wait() != 0


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "term"])
def test_an_interrupt_leaves_nothing(endless, tmp_path, signal_number, to):
    (tmp_path / "out").mkdir()
    stop_midway(signal_number, endless, tmp_path / "out/model", "--to", to)
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("to", TARGETS)
def test_a_kill_leaves_nothing_that_looks_finished_and_the_next_run_clears_it(endless, tiny, tmp_path, to):
    output = tmp_path / "out/model"
    output.parent.mkdir()
    stop_midway(signal.SIGKILL, endless, output, "--to", to)
    assert finished_files(output.parent) == []
    cli.error("inspect", output)

    cli.convert(tiny("qwen3"), output, "--to", to)
    assert list(output.parent.rglob(f"*{UNFINISHED}*")) == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_overwrite_keeps_the_old_output(endless, tiny, tmp_path, signal_number):
    output = tmp_path / "out/model"
    output.parent.mkdir()
    old = cli.imported(tiny("qwen3"), output)
    stop_midway(signal_number, endless, output, "--overwrite")
    assert cli.digests(output) == old


@pytest.mark.full
@pytest.mark.parametrize("to", TARGETS)
def test_kills_at_any_moment_leave_the_old_output_or_the_new(tiny, tmp_path, to):
    new_model = generate.write_model(
        tmp_path / "source", shapes.dense("qwen3", 256, 512, 4, 8, vocab_size=8000)
    )
    output, rng = tmp_path / "output", random.Random(0)
    seconds = cli.convert(new_model, output, "--to", to)["seconds"]
    new = cli.digests(output)
    for _ in range(100):
        old = cli.imported(tiny("qwen3"), output, "--to", to, "--overwrite")
        with converting(new_model, output, "--to", to, "--overwrite"):
            time.sleep(rng.uniform(0, 1.5 * seconds))
        assert cli.digests(output) in (old, new)


@pytest.mark.parametrize("to", TARGETS)
def test_running_out_of_room_keeps_the_old_output(tiny, tmp_path, to):
    output = tmp_path / "output"
    old = cli.imported(tiny("qwen3"), output, "--to", to)
    message = cli.error(
        "convert", tiny("llama2"), output, "--to", to, "--overwrite", under=("prlimit", "--fsize=30000")
    )
    assert "too large" in message
    assert cli.digests(output) == old
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("to", TARGETS)
def test_a_checkpoint_is_replaced_only_on_request(tiny, tmp_path, to):
    output = tmp_path / "output"
    old = cli.imported(tiny("qwen3"), output, "--to", to)
    assert "--overwrite" in cli.refusal(tiny("llama2"), output, "--to", to)
    assert cli.digests(output) == old
    new = cli.imported(tiny("llama2"), output, "--to", to, "--overwrite")
    assert list(tmp_path.iterdir()) == [output]
    assert new == cli.imported(tiny("llama2"), tmp_path / "fresh", "--to", to)


def test_an_empty_folder_is_a_free_destination(tiny, tmp_path):
    assert cli.imported(tiny("qwen3"), tmp_path)


@pytest.mark.parametrize("to", TARGETS)
def test_overwrite_spares_what_is_no_checkpoint(tiny, tmp_path, to):
    thesis = tmp_path / "documents/thesis.tex"
    thesis.parent.mkdir()
    thesis.write_text("years of work")
    for destination in (thesis.parent, thesis):
        cli.refusal(tiny("qwen3"), destination, "--to", to, "--overwrite")
    assert list(thesis.parent.iterdir()) == [thesis]
    assert thesis.read_text() == "years of work"


@pytest.mark.parametrize(
    ("to", "names"),
    [
        ("hf", ["tokenizer_tests/a", "my_eval.py", "README.md", "train_config.json", "logits.safetensors"]),
        ("orbax", ["train.py", "eval/results.csv"]),
        ("maxtext", ["NOTES.txt", "0/NOTES.txt", "0/items/eval/results.csv"]),
    ],
)
def test_overwrite_spares_what_was_put_into_a_checkpoint(tiny, tmp_path, to, names):
    for number, name in enumerate(names):
        output = tmp_path / str(number)
        cli.convert(tiny("qwen3"), output, "--to", to)
        crafted.write(output, {name: b"years of work"})
        stranger = name.removesuffix("/a").removesuffix("/results.csv")
        assert f"it holds {stranger}" in cli.error("convert", tiny("qwen3"), output, "--overwrite")


def test_overwrite_spares_a_training_run(tiny, tmp_path):
    shutil.copytree(SAMPLES / "run", tmp_path / "run")
    assert "not just a checkpoint" in cli.error("convert", tiny("qwen3"), tmp_path / "run", "--overwrite")


@pytest.mark.parametrize("name", ["folder", "one.safetensors"])
def test_a_private_destination_stays_private(tiny, tmp_path, name):
    cli.convert(tiny("qwen3"), tmp_path / name, "--to", "safetensors")
    (tmp_path / name).chmod(0o700)
    cli.convert(tiny("qwen3"), tmp_path / name, "--to", "safetensors", "--overwrite")
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("destination", "said"), [("gs:/bucket/a", "one slash"), ("a.gguf", "not written")])
def test_a_destination_that_is_meant_otherwise_is_refused(tiny, tmp_path, destination, said):
    assert said in cli.error("convert", tiny("qwen3"), destination, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_overwrite_spares_the_adapter(tmp_path):
    shutil.copytree(SAMPLES / "adapter", tmp_path / "adapter")
    merge = ("convert", SAMPLES / "maxtext", tmp_path / "adapter", "--adapter", tmp_path / "adapter")
    assert "holds the adapter" in cli.error(*merge, "--overwrite")
    cli.run("diff", tmp_path / "adapter", SAMPLES / "adapter")


@pytest.mark.parametrize("copy", ["weights", "2/default"])
def test_an_item_opens_without_the_rest_of_its_step(tmp_path, copy):
    shutil.copytree(SAMPLES / "run/2/default", tmp_path / copy)
    cli.run("check", tmp_path / copy)
    cli.run("diff", tmp_path / copy, SAMPLES / "run/2")


@pytest.mark.parametrize(
    "destination", ["run", "run/", "run/0/../../run", "run/0", "run/0/items", "link", "."]
)
def test_overwrite_spares_the_source(tiny, tmp_path, destination):
    cli.convert(tiny("qwen3"), tmp_path / "run")
    (tmp_path / "link").symlink_to("run")
    assert "source" in cli.error("convert", "run/0/items", destination, "--overwrite", cwd=tmp_path)
    cli.convert(tmp_path / "run", tmp_path / "back")
    assert_same_weights(tmp_path / "back", tiny("qwen3"))


def test_a_dry_run_writes_nothing_and_foretells_the_output(tiny, tmp_path):
    plan = cli.convert(tiny("qwen3"), tmp_path / "output", "--dry-run")
    assert list(tmp_path.iterdir()) == []
    done = cli.convert(tiny("qwen3"), tmp_path / "output")
    assert (plan["dry_run"], done["dry_run"]) == (True, False)
    for field in ("tensors", "bytes", "destination", "maxtext_args"):
        assert plan[field] == done[field]
