"""The generated reference is current and complete."""

import griffe
import pytest

from scripts.reference import ROOT, generated_pages, package
from support import cli

PUBLIC = dict(package.public_objects(package.load_package(ROOT / "python")))


def test_the_generated_pages_are_current():
    for page, text in generated_pages(cli.PROGRAM).items():
        assert page.read_text() == text, f"{page.name} is stale: run `make reference`"


def test_the_command_line_reference_has_every_flag():
    """The flags come from the shell completion here, so this notices if the help is parsed wrongly."""
    page = (ROOT / "docs/cli.md").read_text()
    for command, flags in cli.flags().items():
        section = page.split(f"\n## {command}\n")[1].split("\n## ")[0]
        assert not [flag for flag in flags if f"{flag}`" not in section or f"{flag}` |" not in page]


@pytest.mark.parametrize("name", [name for name, item in PUBLIC.items() if package.callable_of(item)])
def test_each_keyword_is_described_or_is_a_flag(name):
    parameters = list(package.parameters_of(package.callable_of(PUBLIC[name])))
    sections = [s for s in PUBLIC[name].docstring.parsed if isinstance(s, griffe.DocstringSectionParameters)]
    described = {entry.name for section in sections for entry in section.value}
    flags = cli.flags().get(dict(hf_weights="convert").get(name, name), ())
    keywords = {each.name for each in parameters if each.kind is griffe.ParameterKind.keyword_only}
    assert described <= {each.name for each in parameters}
    assert keywords <= described | {flag.removeprefix("--").replace("-", "_") for flag in flags}
