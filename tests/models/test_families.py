"""Every family, judged by transformers and by MaxText."""

import numpy as np
import pytest

from support import cli, stock_maxtext, stock_transformers
from support.families import TOKENS, carry_all, families, families_and_layouts, layouts_of
from support.weights import assert_same_weights, read_config

# Each of these differs little from another family, which `make test` runs in MaxText.
VARIANTS = (
    "llama2",
    "llama3.1-tied",
    "gemma3-vision",
    "gemma4",
    "gemma4-e4b",
    "llama4",
    "deepseek3",
    "qwen3.5-moe",
)


def is_usual(family, layout):
    return layout == layouts_of(family, with_tower=True)[0] and family not in VARIANTS


@pytest.mark.parametrize(("family", "layout"), families_and_layouts(is_usual))
def test_maxtext_meets_the_logits_of_transformers(tiny, tmp_path, family, layout):
    report = cli.convert(tiny(family), tmp_path / "maxtext", "--layout", layout, *carry_all(family))
    assert report["warnings"] == []
    # MaxText rounds a tied head to bfloat16 in any run, and Gemma's holds the embedding times a constant.
    tolerance = 0.02 if family.startswith("gemma") else 1e-3
    logits = stock_maxtext.logits(report["maxtext_args"], TOKENS)
    np.testing.assert_allclose(
        logits, stock_transformers.logits(tiny(family), TOKENS), rtol=0, atol=tolerance
    )


@pytest.mark.parametrize(("family", "layout"), families_and_layouts(lambda *_: True))
def test_the_round_trip_is_bit_for_bit(tiny, tmp_path, family, layout):
    there = cli.convert(tiny(family), tmp_path / "maxtext", "--layout", layout, *carry_all(family))
    back = cli.convert(tmp_path / "maxtext", tmp_path / "back", *carry_all(family))
    assert_same_weights(tmp_path / "back", tiny(family))
    assert read_config(tmp_path / "back") == read_config(tiny(family))
    assert there["rounded"] == back["rounded"] == there["left_out"] == []
    assert cli.report("inspect", tmp_path / "maxtext")["layout"] == layout


@pytest.mark.parametrize("family", families("llama3.1", "gemma3-vision", "gpt-oss", "qwen3-vl-moe"))
def test_transformers_loads_the_export(tiny, tmp_path, family):
    cli.convert(tiny(family), tmp_path / "maxtext", *carry_all(family))
    cli.convert(tmp_path / "maxtext", tmp_path / "back", *carry_all(family))
    exported, source = (stock_transformers.logits(each, TOKENS) for each in (tmp_path / "back", tiny(family)))
    np.testing.assert_array_equal(exported, source)
