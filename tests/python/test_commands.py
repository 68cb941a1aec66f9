"""The commands as functions give what the program gives."""

import pytest

import tensorferry
from support import cli
from support.conditions import damage


def test_convert_takes_the_flags_as_keywords(tiny, tmp_path):
    model = tiny("qwen3")
    report = tensorferry.convert(
        model, tmp_path / "ours", layout="unscanned", dtype="float32", memory="64MiB"
    )
    expected = cli.convert(model, tmp_path / "cli", "--layout", "unscanned", "--dtype", "float32")
    assert report.keys() == expected.keys()
    assert cli.digests(tmp_path / "ours") == cli.digests(tmp_path / "cli")
    tensorferry.convert(model, tmp_path / "dry", dry_run=True)
    assert not (tmp_path / "dry").exists()


def test_the_reports_are_the_programs(tiny):
    model, other = tiny("qwen3"), tiny("qwen3", num_hidden_layers=2)
    assert tensorferry.inspect(model, digest=True) == cli.report("inspect", model, "--digest")
    assert tensorferry.recipes() == cli.report("recipes")
    assert tensorferry.recipes("qwen3") == cli.report("recipes", "qwen3")
    assert tensorferry.diff(model, other, atol=0.5) == cli.report(
        "diff", model, other, "--atol", 0.5, status=1
    )


def test_a_no_is_an_answer_and_not_an_error(tiny, tmp_path):
    tensorferry.convert(tiny("qwen3"), tmp_path / "model")
    damage(tmp_path / "model", "flipped")
    assert tensorferry.check(tmp_path / "model") == cli.report("check", tmp_path / "model", status=1)


def test_what_cannot_be_done_is_an_error(tiny, tmp_path):
    with pytest.raises(tensorferry.Error, match="absent"):
        tensorferry.inspect(tmp_path / "absent")
    with pytest.raises(ValueError, match="sideways"):
        tensorferry.convert(tiny("qwen3"), tmp_path / "model", layout="sideways")
    with pytest.raises(TypeError, match=r"lay.out"):
        tensorferry.convert(tiny("qwen3"), tmp_path / "model", lay_out="scanned")


def test_a_misspelled_keyword_is_refused_whatever_its_value(tiny, tmp_path):
    with pytest.raises(TypeError, match="ocdbt"):
        tensorferry.convert(tiny("qwen3"), tmp_path, ocdbt=False)


def test_a_flag_for_orbax_keeps_a_maxtext_checkpoint_one_even_at_its_default(tiny, tmp_path):
    tensorferry.convert(tiny("qwen3"), tmp_path / "a", compress="zstd")
    assert tensorferry.convert(tmp_path / "a", tmp_path / "b", compress="none")["to"] == "maxtext"
