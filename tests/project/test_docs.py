"""The docs' examples run, and the flags, make targets and links that the docs name exist."""

import json
import re
import subprocess

import pytest

from support import cli, installed, pages
from support.forked import forked
from support.page_samples import samples  # noqa: F401  A fixture.

ALL_PAGES = [*pages.PAGES, *pages.GUIDES]
each_page = pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.stem)

# These belong to no command of ours, but to the program itself, MaxText's converters and the benchmark.
FOREIGN_FLAGS = {"--version", "--revision", "--repeats"}


def snippets(page):
    """Each line of the page's fenced blocks, and each piece of code in its prose."""
    lines = [line for block in pages.blocks(page) for line in block.text.replace("\\\n", "").splitlines()]
    prose = pages.FENCE.sub("", page.read_text())
    return lines + [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", pages.FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, samples, tmp_path):  # noqa: F811
    forked(pages.run)(pages.blocks(page), tmp_path, samples)


def test_the_examples_of_the_help_run(samples, tmp_path):  # noqa: F811
    lines = re.findall(r"^  (tensorferry .*)", cli.run("--help").stdout, re.MULTILINE)
    assert lines
    forked(pages.run)([pages.Block("sh", "\n".join(lines))], tmp_path, samples)


def test_the_cpp_example_builds_against_the_installed_package(tiny, tmp_path):
    for block in pages.blocks(cli.ROOT / "docs/commands.md"):
        if block.file:
            (tmp_path / block.file).write_text(block.text)
    prefix = installed.install(tmp_path / "prefix")
    command = [installed.build(tmp_path, prefix) / "unscan", tiny("qwen3"), tmp_path / "output"]
    assert json.loads(subprocess.check_output(command))["layout"] == "unscanned"
    assert subprocess.run(command).returncode == 1  # The destination is taken, and the error is caught.
    subprocess.run([prefix / "bin/tensorferry", "diff", tiny("qwen3"), tmp_path / "output"], check=True)


@each_page
def test_no_example_escapes_by_its_form(page):
    assert all(block.language for block in pages.blocks(page))
    indented = re.findall(r"^ {4,}(?:tensorferry|python) .*", pages.FENCE.sub("", page.read_text()), re.M)
    assert not indented


@each_page
def test_no_command_is_left_unfinished(page):
    commands = [each for block in pages.blocks(page) if block.language == "sh" for each in block.commands()]
    assert not [command for command in commands if "..." in command.split()]


@each_page
def test_the_flags_and_make_targets_exist(page):
    known = cli.flags()
    targets = re.findall(r"^([\w-]+):", (cli.ROOT / "Makefile").read_text(), re.MULTILINE)
    for code in snippets(page):
        flags = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*(?![\w-])", re.split(r" [#|]", code)[0]))
        if call := re.match(r"[$ ]*(?:python -m )?tensorferry ([a-z]+)", code):
            assert flags <= known[call[1]], code
        elif code.split(" ")[0] in known:
            assert flags <= known[code.split(" ")[0]], code
        elif code.startswith("--"):
            assert flags <= FOREIGN_FLAGS.union(*known.values()), code
        elif target := re.match(r"make ([a-z][\w-]*)", code):
            assert target[1] in targets, code


@each_page
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", pages.FENCE.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), link
        assert not anchor or anchor in anchors(file), link


def test_the_readme_lists_every_page():
    readme, *others = ALL_PAGES
    assert [page for page in others if f"({page.relative_to(cli.ROOT)})" not in readme.read_text()] == []


@pytest.mark.parametrize("page", [*ALL_PAGES, cli.ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_no_page_has_our_own_words_for_dequantize_fix_and_module(page):
    assert not re.findall(r"(?i)\b(?:widen\w*|mend(?:s|ed|ing|able)?|rooms)\b", page.read_text())
