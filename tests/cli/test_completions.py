"""Tab in a real bash, with the script that `make install` puts in place."""

import os
import pty
import re
import subprocess

import pytest

from support import cli, installed

# Ctrl-T prints the line as it stands, and empties it.
RC = r"""
PS1=
source {script}
bind -x '"\C-t": echo "<<$READLINE_LINE>>"; READLINE_LINE='
echo "<<ready>>"
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return installed.install(tmp_path_factory.mktemp("prefix"))


@pytest.fixture(scope="module")
def tab(prefix, tmp_path_factory):
    """tab(line) is the line after a Tab at its end."""
    folder = tmp_path_factory.mktemp("home")
    for name in ("checkpoints", "my run", "qwerty"):
        (folder / name).mkdir()
    (folder / "mine.yaml").touch()
    (folder / ".rc").write_text(RC.format(script=prefix / "share/bash-completion/completions/tensorferry"))
    screen, terminal = pty.openpty()
    environment = dict(
        PATH=f"{prefix}/bin:{os.environ['PATH']}", HOME=folder, TERM="dumb", INPUTRC=os.devnull
    )
    streams = dict(stdin=terminal, stdout=terminal, stderr=terminal)
    command = ["bash", "--noprofile", "--rcfile", ".rc", "-i"]
    shell = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)
    os.close(terminal)

    def answer():
        shown = ""
        while not (found := re.search("<<(.*)>>", shown)):
            shown += os.read(screen, 4096).decode()
        return found[1]

    def complete(line):
        os.write(screen, f"{line}\t\x14".encode())
        return answer()

    assert answer() == "ready"
    yield complete
    shell.kill()
    shell.wait()
    os.close(screen)


@pytest.mark.parametrize(
    ("typed", "added"),
    [
        ("conv", "ert "),
        ("--v", "ersion "),
        ("convert che", "ckpoints/"),
        ("convert checkpoints my", r"\ run/"),
        ("convert a b --dry", "-run "),
        ("convert gs://a/b c --to ma", "xtext "),
        ("convert a b --layout=un", "scanned "),
        ("convert a b --recipe=mi", "ne.yaml "),
        ("convert a b --overwrite --compress p", "lanes "),
        ("convert a b --threads che", ""),
        ("inspect a --dr", ""),
        ("inspect a --model mist", "ral-7b "),
        ("check a --against mist", "ral-7b "),
        ("check a --against qwer", "ty/"),
        ("recipes blocks/att", "ention "),
        ("completions f", "ish "),
    ],
)
def test_tab(tab, typed, added):
    assert tab(f"tensorferry {typed}") == f"tensorferry {typed}{added}"


def test_a_value_in_one_word_with_its_flag_as_zsh_and_fish_pass_it():
    assert cli.completions("convert", "--zarr=") == ["--zarr=2", "--zarr=3"]


def test_the_scripts_of_zsh_and_fish_are_installed(prefix):
    assert (prefix / "share/zsh/site-functions/_tensorferry").read_text().startswith("#compdef tensorferry")
    assert (
        "complete -c tensorferry" in (prefix / "share/fish/vendor_completions.d/tensorferry.fish").read_text()
    )
