"""Runs the examples of README.md and docs/*.md, as docs/contributing.md describes."""

import ast
import inspect
import operator
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import tensorferry
from support import cli, page_samples

PAGES = [cli.ROOT / "README.md", *sorted(cli.ROOT.glob("docs/*.md"))]
GUIDES = sorted(cli.ROOT.glob("docs/guides/*.md"))  # support/guides.py runs these.
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
RUNNABLE = re.compile(r"(\w+=\S* )*(tensorferry |python -c |python -m tensorferry)")
ELSEWHERE = re.compile(r"\w://|--ray\b|\bray=")
TRAINER = "python -m tensorferry.maxtext maxtext.trainers."


@dataclass
class Block:
    language: str
    text: str

    @property
    def file(self):
        """The name that the first line gives it, if any."""
        named = re.match(r"(?:#|//) ([\w-]+\.\w+)\n", self.text)
        return named and named[1]

    def commands(self):
        command = ""
        for line in self.text.replace("\\\n", "").splitlines(keepends=True):
            command += line
            try:
                words = shlex.split(command, comments=True)
            except ValueError:  # A quotation goes on in the next line.
                continue
            if words:
                yield command.strip()
            command = ""
        assert not command


def blocks(page):
    return [Block(language, textwrap.dedent(text)) for language, text in FENCE.findall(page.read_text())]


def lay_out(examples, folder, samples):
    """Copies in the samples that the examples name, but for those that they write before they read them."""
    text = "\n".join(block.text for block in examples)
    for name in page_samples.NAMES:
        first = re.search(
            rf"(convert \S+ +|output_directory=)?(?<![\w/.-]){re.escape(name)}(?![\w.=-])", text
        )
        if first and not first[1]:
            copy = shutil.copytree if samples(name).is_dir() else shutil.copy
            copy(samples(name), folder / name)
    for block in examples:
        if block.file:
            (folder / block.file).write_text(block.text)


def pip_environment(folder):
    """The program and its Python half side by side on the PATH, as pip installs them."""
    folder.mkdir()
    shutil.copy(cli.PROGRAM, folder)
    for name, words in {"python": "", "tensorferry-python": "-m tensorferry"}.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {words} "$@"\n')
        (folder / name).chmod(0o755)
    path = f"{folder}:{os.environ['PATH']}"
    return os.environ | dict(PATH=path, PYTHONPATH=str(cli.PROGRAM.parent / "python"))


def run_command(command, folder, environment):
    expected = re.search(r"# exits with (\d)", command)
    shell = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(shell, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == (int(expected[1]) if expected else 0), f"{command}\n{done.stdout}{done.stderr}"


def check_calls(code):
    """The package's functions must take the arguments that `code` gives them."""
    for call in ast.walk(ast.parse(code)):
        if isinstance(call, ast.Call) and ast.unparse(call.func).startswith("tensorferry."):
            signature = inspect.signature(
                operator.attrgetter(ast.unparse(call.func).partition(".")[2])(tensorferry)
            )
            signature.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


def check_part_of_a_recipe(text, folder, model):
    """It is read on top of a family that has every kind of variable, and not applied."""
    body = "tensors:\n" + text if text.startswith("-") else text
    (folder / "part.yaml").write_text(
        f"version: 1\nname: part\nmodel_types: [part]\ninclude: [deepseek3]\n{body}"
    )
    cli.run("inspect", model, "--recipe", folder / "part.yaml")


def run(examples, tmp_path, samples, train=None):
    """Call it in a forked child. `train` gets the words of a command that starts a trainer of MaxText."""
    folder, environment, names = tmp_path / "page", pip_environment(tmp_path / "bin"), {}
    folder.mkdir()
    lay_out(examples, folder, samples)
    os.chdir(folder)
    for block in examples:
        if block.file:
            continue
        if block.language == "sh":
            for command in block.commands():
                if ELSEWHERE.search(command) or not RUNNABLE.match(command):
                    continue
                if TRAINER not in command:
                    run_command(command, folder, environment)
                elif train:
                    train(shlex.split(command, comments=True))
        elif block.language == "yaml":
            check_part_of_a_recipe(block.text, tmp_path, samples("Qwen3-4B"))
        elif block.language == "python":
            check_calls(block.text)
            if not ELSEWHERE.search(block.text):
                names |= page_samples.names_for(block.text)
                exec(block.text, names)
