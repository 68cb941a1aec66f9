"""Exit statuses, streams and JSON: what a script relies on."""

import contextlib
import os
import pty
import shlex
import subprocess

import pytest

from benchmarks import generate, shapes
from support import cli
from support.weights import digests, read_weights

COMMANDS = ["inspect", "convert", "check", "diff", "recipes"]


def test_help_names_every_command():
    text = cli.run("--help").stdout
    for command in COMMANDS:
        assert command in text
        assert "--json" in cli.run(command, "--help").stdout
    assert "--layout scanned|unscanned" in cli.run("convert", "--help").stdout


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--to", "gguf"], "gguf"),
        (["--layout", "folded"], "folded"),
        (["--dtype", "float17"], "float17"),
        (["--memory", "lots"], "lots"),
        (["--memory", "1KiB"], "--memory"),
        (["--threads", "-1"], "--threads"),
        (["--zarr", "4"], "--zarr"),
        (["--model", "no-such-model"], "no-such-model"),
        (["--overwrit"], "--overwrit"),
    ],
)
def test_a_wrong_flag_is_named(tiny, tmp_path, flags, word):
    assert word in cli.refusal(tiny("qwen3"), tmp_path / "output", *flags)


@pytest.mark.parametrize("args", [[], ["transmogrify"], ["convert", "only-one"]])
def test_wrong_usage_has_status_2(args):
    done = cli.run(*args, status=2)
    assert done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    "args", [["inspect"], ["check"], ["convert", "output"], ["diff", "other"], ["recipes"]]
)
def test_an_error_goes_to_stderr_and_with_json_to_stdout_too(tmp_path, args):
    args = [args[0], "nowhere", *args[1:]]
    done = cli.run(*args, status=2, cwd=tmp_path)
    assert not done.stdout
    assert done.stderr.startswith("error: ")
    message = cli.report(*args, status=2, cwd=tmp_path)["error"]
    assert "nowhere" in message
    assert message in done.stderr


def test_inspect_describes_a_model_folder(tiny):
    report = cli.report("inspect", tiny("qwen3"))
    assert (report["format"], report["family"]) == ("hf", "qwen3")
    norm = dict(name="model.norm.weight", path=["model.norm.weight"], dtype="bfloat16", shape=[48])
    assert norm in report["tensors"]
    assert cli.digests(tiny("qwen3")) == digests(read_weights(tiny("qwen3")))
    assert cli.report("inspect", tiny("qwen3") / "model.safetensors")["tensors"] == report["tensors"]


def test_convert_ends_with_the_arguments_for_maxtext(tiny, tmp_path):
    text = cli.run("convert", tiny("qwen3"), tmp_path / "output").stdout
    report = cli.convert(tiny("qwen3"), tmp_path / "output", "--overwrite")
    assert (report["to"], report["layout"], report["family"]) == ("maxtext", "scanned", "qwen3")
    assert report["destination"] == str(tmp_path / "output/0/items")
    assert set(report["maxtext_args"]) <= set(shlex.split(text.split("arguments:")[1]))


def test_recipes_lists_the_families():
    text = cli.run("recipes").stdout
    assert all(word in text for word in ("llama", "qwen3", "gemma", "deepseek", "mixtral", "olmo3"))
    assert isinstance(cli.report("recipes"), dict)


@pytest.mark.parametrize("to", ["hf", "safetensors"])
def test_threads_and_budget_do_not_change_the_files(tmp_path, to):
    model = shapes.dense("llama", 1024, 3000, 3, 8, vocab_size=9001)
    cli.convert(generate.write_model(tmp_path / "source", model), tmp_path / "maxtext")
    contents = []
    for threads, memory in [(1, "64MiB"), (7, "1GiB")]:
        output = tmp_path / memory
        cli.convert(tmp_path / "maxtext", output, "--to", to, "--threads", threads, "--memory", memory)
        contents.append({file.name: hash(file.read_bytes()) for file in output.glob("*.*")})
    assert contents[0] == contents[1]


@pytest.mark.parametrize("quiet", [False, True])
def test_a_terminal_shows_progress_unless_quiet(tmp_path, quiet):
    source = generate.write_model(tmp_path / "source", shapes.dense("qwen3", 1024, 3072, 8, 16), sparse=True)
    screen, terminal = pty.openpty()
    command = [cli.PROGRAM, "convert", source, tmp_path / "output", *["--quiet"] * quiet]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(
            OSError
        ):  # A terminal that the program has closed gives an error, not an end.
            while text := os.read(screen, 4096):
                shown += text
    os.close(screen)
    assert process.returncode == 0
    assert (b"B/s" in shown) != quiet


def test_a_closed_pipe_ends_quietly(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([cli.PROGRAM, "inspect", tiny("qwen3")], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""
