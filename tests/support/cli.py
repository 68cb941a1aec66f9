"""Runs the program under test: build/tensorferry, or the one that $TENSORFERRY names."""

import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("TENSORFERRY", ROOT / "build/tensorferry")).resolve()


def run(*args, status=0, under=(), **options):
    """Runs a command, behind the words of `under`, and checks its exit status unless `status` is None."""
    command = [str(word) for word in (*under, PROGRAM, *args)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)
    assert status in (None, done.returncode), f"{' '.join(command)}\n{done.stdout}\n{done.stderr}"
    return done


def report(*args, **options):
    """What a command prints with --json."""
    return json.loads(run(*args, "--json", **options).stdout)


def convert(source, destination, *flags):
    return report("convert", source, destination, *flags)


def error(*args, **options):
    """The message of a command that cannot be done."""
    return run(*args, status=2, **options).stderr


def refusal(source, destination, *flags):
    """The message of a conversion that must fail and leave nothing behind."""
    before = set(destination.parent.iterdir())
    message = error("convert", source, destination, *flags)
    assert set(destination.parent.iterdir()) == before
    return message


def digests(checkpoint, *flags):
    """The tensors as tensorferry reads them, in the form of weights.digests()."""
    tensors = report("inspect", checkpoint, "--digest", *flags)["tensors"]
    return {each["name"]: (each["dtype"], each["shape"], each["sha256"]) for each in tensors}


def peak_mib(*args, **options):
    """The peak resident memory of a command. GNU time takes it, as a child of this process inherits ours."""
    with tempfile.NamedTemporaryFile("r") as record:
        run(*args, under=("time", "--format=%M", f"--output={record.name}"), **options)
        return int(record.read().split()[-1]) / 1024


def imported(model, folder, *flags):
    """The tensors of a model once it is converted to MaxText in `folder`."""
    convert(model, folder, *flags)
    return digests(folder)


def completions(*words):
    """What may stand for the last of `words`, as a shell is told."""
    return [line.split("\t")[0] for line in run("__complete", *words, status=None).stdout.splitlines()]


@functools.cache
def flags():
    """The long flags of each command."""
    return {command: set(completions(command, "--")) for command in completions("")}
