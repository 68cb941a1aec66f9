"""One pattern means the same modules in every layout."""

import re

import numpy as np
import pytest

import tensorferry
from support.conditions import assert_mentions
from support.weights import flatten, nest

USUAL = "decoder/layers/.*(self_attention/(query|out)|mlp/wo)"
DEEPSEEK = "decoder/(dense_layers|moe_stack)/(self_attention/query|shared_experts/wo)"


def matched(tree, pattern, **keywords):
    """As qwix matches."""
    regex = tensorferry.lora_targets(tree, pattern, **keywords)
    modules = {re.sub("^(params/)*|/[^/]*$", "", name) for name in flatten(tree)}
    return {module for module in modules if re.fullmatch(regex, module)}


def model(*layers):
    names = ("self_attention/query/kernel", "self_attention/key/kernel", "mlp/wo/kernel", "norm/scale")
    return nest({f"decoder/{layer}/{name}": np.empty((2, 2)) for layer in layers for name in names})


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
@pytest.mark.parametrize(
    ("family", "pattern", "meant"),
    [
        ("qwen3", USUAL, r"/(query|out|wo)$"),
        ("qwen3", r"decoder/layers_\d+/mlp/wo", r"/wo$"),
        ("qwen3", r"decoder/layers/[0-9]+/mlp/wo", r"/wo$"),
        ("gemma2", USUAL, r"/(query|out|wo)$"),
        ("gemma2", "decoder/layers/mlp_local/wo", r"local/wo$"),
        ("gemma3", "decoder/layers/mlp/wo", r"/wo$"),
        ("gemma4", USUAL, r"/(query|out|wo)$"),
        ("gemma4", "decoder/((scanned_blocks|layers_remainder)/)?layers.*/.*mlp/wo", r"/wo$"),
        ("deepseek2", USUAL, r"/(query|out|mlp/wo)$"),
        ("deepseek2", DEEPSEEK, r"/(query|shared_experts/wo)$"),
        ("deepseek2", "decoder/moe_layers/self_attention/out", r"moe_layers.*/out$"),
        ("gpt-oss", "decoder/layers/GptOssAttention/key", r"/key$"),
    ],
)
def test_a_pattern_matches_every_layer_of_maxtexts_trees(tmp_path, tiny, family, pattern, meant, layout):
    tensorferry.convert(tiny(family), tmp_path / "ckpt", layout=layout)
    tree = tensorferry.open(tmp_path / "ckpt")["params"]
    expected = {module for module in matched(tree, ".*") if re.search(meant, module)}
    assert expected
    assert matched(tree, pattern) == expected


@pytest.mark.parametrize("pattern", ["decoder/layers_1/mlp/wo", "decoder/layers/1/mlp/wo"])
def test_a_number_picks_one_layer_in_either_spelling(pattern):
    assert matched(model("layers_0", "layers_1", "layers_11"), pattern) == {"decoder/layers_1/mlp/wo"}
    assert matched(model("layers/0", "layers/1", "layers/11"), pattern) == {"decoder/layers/1/mlp/wo"}
    groups = model("dense_layers_0", "moe_layers_0", "moe_layers_1")
    assert matched(groups, pattern) == {"decoder/moe_layers_0/mlp/wo"}


def test_a_stack_is_adapted_whole_or_refused():
    pattern = "decoder/layers_[0-2]/mlp/wo"
    assert matched(model("layers"), pattern, layers=3) == {"decoder/layers/mlp/wo"}
    with pytest.raises(tensorferry.Error, match=r"(?s)only some layers.*scan_layers=false"):
        matched(model("layers"), pattern, layers=4)


@pytest.mark.parametrize(
    ("pattern", "nearest"),
    [("decoder/layers/self_attention/qeury", "self_attention/query"), ("wo", "mlp/wo"), (".*/norm", "")],
)
def test_a_pattern_that_matches_nothing_shows_the_nearest(pattern, nearest):
    with pytest.raises(tensorferry.Error) as caught:
        tensorferry.lora_targets(model("layers_0", "layers_1"), pattern)
    assert_mentions(caught.value, pattern, f"are:\n\n  decoder/layers/{nearest}")


def test_a_broken_pattern_is_named():
    with pytest.raises(tensorferry.Error, match="not a regular expression"):
        tensorferry.lora_targets(model("layers"), "(query")
