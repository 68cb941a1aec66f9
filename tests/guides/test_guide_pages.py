"""What holds for every guide, and the comparison that their tests rest on."""

import re

import pytest
import yaml
from maxtext.configs import types

from support import pages
from support.guides import FOLDER, Reader, assert_shows

each_guide = pytest.mark.parametrize("guide", pages.GUIDES, ids=lambda page: page.stem)


@each_guide
def test_a_test_follows_it(guide):
    tests = (FOLDER.parents[1] / "tests/guides").glob("test_*.py")
    assert any(f'.follow("{guide.name}"' in test.read_text() for test in tests)


@each_guide
def test_maxtext_has_the_flags_that_it_sets(guide):
    """The guides that train are slow, so this much is also checked without running them."""
    flags = set()
    for block in pages.blocks(guide):
        if block.language == "yaml":
            flags |= yaml.safe_load(block.text).keys() - {"base_config"}
        elif pages.TRAINER in block.text:
            flags |= set(re.findall(r" ([a-z_]+)[\w.]*=", block.text))
    assert flags <= types.MaxTextConfig.model_fields.keys()


def test_output_may_differ_only_in_what_varies_or_is_left_out():
    output = "wrote  12 tensors in 0.25 s\na note\nto /some/folder \\\n  at once"
    assert_shows(output, "wrote 12 tensors in 1.87 s\n[...]\nto [...] at once")
    for shown in ("wrote 13 tensors in 0.25 s", "wrote 12 tensors", "a note\nwrote [...]", "a note\na note"):
        with pytest.raises(AssertionError):
            assert_shows(output, shown)


def test_a_block_fails_unless_each_command_ends_as_it_says(tmp_path):
    reader = Reader(tmp_path)
    reader.run("export KEPT=yes")
    assert reader.run("echo $KEPT\nfalse  # exits with 1\n") == "yes\n"
    for script in ("false\ntrue", "true  # exits with 1", "false\nfalse  # exits with 1"):
        with pytest.raises(AssertionError):
            reader.run(script)
