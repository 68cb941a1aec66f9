"""Spellings of the configs of models with an indexer, and how `check` sees their layouts."""

import pytest

from support import cli
from support.families import FAMILIES
from support.weights import edited, read_config


@pytest.mark.parametrize("family", ["deepseek3.2", "glm5.1"])
def test_an_earlier_name_for_their_attention_is_the_same_model(tiny, tmp_path, family):
    layer_types = FAMILIES[family]["num_hidden_layers"] * ["deepseek_sparse_attention"]
    saved = edited(tiny(family), tmp_path / "saved", layer_types=layer_types)
    assert cli.imported(saved, tmp_path / "ours") == cli.imported(tiny(family), tmp_path / "wanted")


def test_shared_indexers_are_no_difference_between_layouts(tiny, tmp_path):
    model = tiny("glm5.1", num_hidden_layers=4, index_topk_pattern="FFSF")
    for layout in ("scanned", "unscanned"):
        cli.convert(model, tmp_path / layout, "--layout", layout)
    for ours, theirs in (("scanned", "unscanned"), ("unscanned", "scanned")):
        verdict = cli.run("check", tmp_path / ours, "--against", tmp_path / theirs, status=1).stdout
        assert f"its layers are {ours}, but the model expects them {theirs}" in verdict


def test_a_dequantized_model_does_not_call_its_experts_packed(tiny, tmp_path):
    cli.convert(tiny("glm5.1"), tmp_path / "fp8", "--to", "hf", "--scheme", "FP8_DYNAMIC")
    packed = edited(tmp_path / "fp8", tmp_path / "packed", expert_dtype="fp4")
    cli.convert(packed, tmp_path / "plain", "--to", "hf", "--dtype", "bfloat16")
    assert "expert_dtype" not in read_config(tmp_path / "plain")
