"""Follows a page of docs/guides/ as its reader would, and compares the output with what the page shows.

| block | what happens |
|---|---|
| one whose first line is a comment with a file name | it is written to that file |
| `sh` | bash runs it and keeps its exported variables. It must exit with 0, or as `# exits with N` says |
| `sh` that starts with NOT_RUN | nothing |
| `sh` that starts with EVERY_HOST | the test's own function gets the words of its command |
| `text` | its lines must be in the output of the block before it, in that order |
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from support import cli, pages

FOLDER = cli.ROOT / "docs/guides"
NOT_RUN = "# Not run by the tests"
EVERY_HOST = "# On every host.\n"
OMITTED = "[...]"
# These differ between two runs: dates, and numbers with a fraction, such as times and losses.
VARYING = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|(?<![\w.])\d+\.\d+(?:e-?\d+)?(?![\w.])"
TIMEOUT_SECONDS = 900


def lines_of(text):
    """Where a long line is broken, and how columns are aligned, depends on the length of the paths."""
    return [" ".join(line.split()) for line in text.replace("\\\n", "").splitlines()]


def pattern_of(line):
    parts = (re.split(VARYING, part.strip()) for part in line.split(OMITTED))
    return ".*".join(r"[-\d.:e ]+".join(map(re.escape, pieces)) for pieces in parts)


def assert_shows(output, shown):
    lines = iter(lines_of(output))
    for wanted in lines_of(shown):
        if wanted not in ("", OMITTED):
            pattern = re.compile(pattern_of(wanted))
            assert any(map(pattern.fullmatch, lines)), f"no line in its place is\n{wanted}\nin\n{output}"


def losses_in(log):
    """The loss of each step, from the log of one of MaxText's trainers."""
    found = re.findall(r"completed step: (\d+),.*? loss: ([\d.]+)", log)
    return {int(step): float(loss) for step, loss in found}


@dataclass
class Reader:
    """Works in `folder`, with a Hub that is offline and has only what `publish` puts into its cache."""

    home: Path
    spellings: dict = field(default_factory=dict)  # what the pages print in place of this test's names
    outputs: dict = field(default_factory=dict)  # by the text of the block

    def __post_init__(self):
        self.folder = self.home / "work"
        self.folder.mkdir()
        self.spellings[str(self.folder.resolve())] = "/home/you"
        self.environment = pages.pip_environment(self.home / "bin") | dict(HF_HUB_OFFLINE="1")
        self.environment |= dict(HOME=str(self.home), HF_HOME=str(self.home / "huggingface"))
        self.environment |= dict(HF_HUB_CACHE=str(self.home / "hub"), JAX_PLATFORMS="cpu")

    def publish(self, name, model):
        repository, commit = self.home / "hub" / f"models--{name.replace('/', '--')}", "0" * 40
        shutil.copytree(model, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)

    def follow(self, guide, on_every_host=None):
        """`on_every_host` takes the words of a command, and returns the first host's output."""
        output = None
        for block in pages.blocks(FOLDER / guide):
            if block.language == "text":
                assert output is not None, f"no command that ran gives\n{block.text}"
                assert_shows(output, block.text)
            output = None
            if block.file:
                (self.folder / block.file).write_text(block.text)
            elif block.language == "sh" and not block.text.startswith(NOT_RUN):
                if block.text.startswith(EVERY_HOST):
                    words = self.run("printf '%s\\n' " + block.text.removeprefix(EVERY_HOST))
                    output = on_every_host(words.splitlines())
                else:
                    output = self.run(block.text)
                for ours, theirs in self.spellings.items():
                    output = output.replace(ours, theirs)
                self.outputs[block.text] = output
                print(f"$ {block.text}{output}")

    def output_of(self, ending):
        """The output of the one block that ends so."""
        (output,) = (output for text, output in self.outputs.items() if text.rstrip().endswith(ending))
        return output

    def run(self, script):
        """Returns stdout and stderr together. Whatever the script leaves running is killed."""
        exits = re.search(r"# exits with (\d)\n?\Z", script)
        variables = self.home / "variables"
        variables.touch()
        # The last command of a block that is meant to fail must be the one that does.
        *first, last = script.splitlines()
        if exits:
            script = "\n".join([*first, "trap - ERR", last])
        whole = f"source {variables}\ntrap 'exit 99' ERR\n{script}\nexport -p > {variables}"
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            shell = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", whole],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            try:
                status = shell.wait(TIMEOUT_SECONDS)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
            log.seek(0)
            output = log.read()
        assert status == (int(exits[1]) if exits else 0), f"{script}\n{output}"
        return output
