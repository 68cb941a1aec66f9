"""Exit statuses, streams and JSON: what a script relies on."""

import contextlib
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import termios

import pytest

import tensorferry
from benchmarks import generate, shapes
from support import cli
from support.weights import digests, edited, read_weights

THROUGH_PYTHON = [sys.executable, "-m", "tensorferry"]
WITH_PACKAGE = os.environ | dict(PYTHONPATH=str(cli.PROGRAM.parent / "python"))


def on_terminal(*args, columns=80):
    """All that a command shows on a terminal."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    with subprocess.Popen([cli.PROGRAM, *args], stdout=terminal, stderr=terminal):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # A terminal that the program has closed gives an error.
            while text := os.read(screen, 4096):
                shown += text
    os.close(screen)
    return shown.decode().replace("\r\n", "\n")


def test_help_names_every_command_and_flag_within_80_columns():
    overview = cli.run("--help").stdout
    for command, flags in cli.flags().items():
        text = cli.run(command, "--help").stdout
        assert f"\n  {command} " in overview
        assert flags <= set(text.split())
        assert max(map(len, (overview + text).splitlines())) <= 80
    assert cli.run("help", "diff").stdout == cli.run("diff", "-h").stdout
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
        (["--overwrit"], "no flag '--overwrit'; did you mean --overwrite?"),
        (["--digest"], "it belongs to inspect"),
        (["--to"], "--to needs a value"),
        (["--to", "hf", "--to", "orbax"], "--to is given more than once"),
        (["--config", ""], "--config: its value is empty"),
        (["--config=", "--json"], "--config: its value is empty"),
        (["--lora-alpha", "1x"], "--lora-alpha takes a number, not '1x'"),
    ],
)
def test_a_wrong_flag_is_named(tiny, tmp_path, flags, word):
    assert word in cli.refusal(tiny("qwen3"), tmp_path / "output", *flags)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("", "a command is needed"),
        ("conver a b", "did you mean convert?"),
        ("--quiet check a", "a command comes first"),
        ("convert a", "DST is required\n\nusage: tensorferry convert SRC DST"),
        ("check a b", "'b' is one argument too many"),
        ("check a -- b", "'b' is one argument too many"),
        ("generate a --ids 1,,2", "token ids between commas"),
    ],
)
def test_wrong_usage_has_status_2(words, problem):
    done = cli.run(*words.split(), status=2)
    assert problem in done.stderr
    assert not done.stdout


def test_a_step_with_leading_zeros_is_decimal(tmp_path):
    with tensorferry.CheckpointManager(tmp_path) as manager:
        for step in (8, 10, 12):
            manager.save(step, dict(step=step))
    assert cli.report("inspect", tmp_path, "--step", "010")["step"] == 10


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
    shown = on_terminal("convert", source, tmp_path / "output", *["--quiet"] * quiet)
    assert ("B/s" in shown) != quiet
    assert "MaxText's arguments" in shown


def test_the_result_comes_first_and_notes_take_one_line(tiny, tmp_path, monkeypatch):
    lines = cli.run(
        "convert", tiny("gemma2"), tmp_path / "a", "--to", "hf", "--dtype", "float32"
    ).stdout.splitlines()
    assert lines[0].startswith("converted ")
    assert re.fullmatch(r"\d+ tensors, float32, [\d.]+ KiB in [\d.]+ s", lines[1])
    assert [line.split(":")[0] for line in lines[2:]] == ["model files", "note"]
    assert lines[3].count("; ") == 1

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert on_terminal("inspect", tmp_path / "nothing").startswith("\x1b[1;31merror:\x1b[0m ")
    monkeypatch.setenv("NO_COLOR", "1")
    assert on_terminal("inspect", tmp_path / "nothing").startswith("error: ")


@pytest.mark.parametrize("columns", [64, 80])
def test_output_fits_a_terminal_and_loses_nothing(tiny, tmp_path, monkeypatch, columns):
    monkeypatch.chdir(tmp_path)
    cli.convert(tiny("qwen3"), "ckpt")
    names, heading = [], ""
    for line in on_terminal("inspect", "ckpt", columns=columns).split("\n\n")[1].splitlines():
        assert len(line) <= columns
        if line.endswith("/"):
            heading = line.strip()
        else:
            names.append(heading * line.startswith("    ") + line.split()[0])
    assert names == [tensor["name"] for tensor in cli.report("inspect", "ckpt")["tensors"]]

    words = ("check", "ckpt", "--against", "ckpt", "--layout", "unscanned")
    monkeypatch.setenv("NO_COLOR", "1")
    shown, piped = on_terminal(*words, columns=columns), cli.run(*words, status=1).stdout
    assert shown.splitlines() == piped.splitlines()


@pytest.mark.parametrize("program", [[cli.PROGRAM], THROUGH_PYTHON], ids=["native", "python"])
def test_a_closed_pipe_ends_quietly(tiny, program):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*program, "inspect", tiny("qwen3")]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=WITH_PACKAGE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


def test_a_result_that_cannot_be_written_is_an_error(tiny):
    assert "No space left" in cli.error("inspect", tiny("qwen3"), under=("sh", "-c", '"$@" >/dev/full', "sh"))


def test_an_interrupted_generate_ends_its_line(tiny, tmp_path):
    model = edited(tiny("qwen3"), tmp_path / "endless", eos_token_id=None)
    command = [cli.PROGRAM, "generate", model, "--ids", "5", "--max-tokens", "60000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read().splitlines()[1:] == ["error: interrupted"]
    assert process.returncode == -signal.SIGINT
