"""Our conversion against MaxText's own, which rounds to bfloat16 the weights that hold a constant."""

import numpy as np
import pytest

from support import cli, stock_converter, stock_orbax
from support.families import carry_all, families_and_layouts
from support.weights import BF16, digests, flatten, read_weights

QUICK = {
    ("llama3.1", "scanned"),
    ("qwen3", "unscanned"),
    ("gemma2", "unscanned"),
    ("deepseek3", "scanned"),
}
# Ends of the names of those weights, in MaxText and in Hugging Face.
QUERY, EMBEDDING = ("query/kernel", "q_proj.weight"), ("embedding", "embed_tokens.weight")
NORMS = ("norm/scale", "norm_local/scale", "norm_global/scale", "norm.weight")
FOLDED = dict.fromkeys(("llama2", "llama3.1", "llama3.1-tied", "mistral", "mixtral"), QUERY)
FOLDED |= dict.fromkeys(("gemma3", "gemma3-vision"), EMBEDDING + NORMS)
FOLDED |= dict.fromkeys(("gemma4", "gemma4-moe", "gemma4-e2b", "gemma4-e4b"), EMBEDDING)
FOLDED["gemma2"] = QUERY + EMBEDDING + NORMS


def split(weights, family):
    """The weights that hold no constant, and those that do."""
    folded = {name: array for name, array in weights.items() if name.endswith(FOLDED.get(family, ()))}
    return {name: weights[name] for name in weights.keys() - folded.keys()}, folded


def units_apart(a, b):
    return np.abs(a.astype(BF16).view(np.int16).astype(int) - b.view(np.int16)).max()


@pytest.mark.parametrize(("family", "layout"), families_and_layouts(lambda *case: case in QUICK))
def test_both_converters_agree_in_both_directions(tiny, tmp_path, family, layout):
    model, tower = tiny(family), carry_all(family)
    args = cli.convert(model, tmp_path / "ours", "--layout", layout, *tower)["maxtext_args"]
    stock = stock_converter.convert(family, model, tmp_path / "stock", args, devices=16)

    ours, ours_folded = split(flatten(stock_orbax.restore(tmp_path / "ours/0/items")["params"]), family)
    theirs, theirs_folded = split(flatten(stock_orbax.restore(stock / "0/items")["params"]), family)
    assert digests(ours) == digests(theirs)
    assert ours_folded.keys() == theirs_folded.keys()
    for name, array in theirs_folded.items():
        assert units_apart(ours_folded[name], array) <= 1, name

    name = stock_converter.MODEL_NAMES[family]
    report = cli.convert(stock, tmp_path / "back", "--config", model, "--model", name, *tower)
    back, back_folded = split(read_weights(tmp_path / "back"), family)
    source, source_folded = split(read_weights(model), family)
    assert digests(back) == digests(source)
    assert back_folded.keys() == source_folded.keys()
    for name, array in source_folded.items():
        # A norm was rounded as 1 + w, so its error does not shrink with w.
        atol = 2**-7 if name.endswith(NORMS) else 0
        np.testing.assert_allclose(
            back_folded[name].astype("f4"), array.astype("f4"), 0.01, atol, err_msg=name
        )
    if digests(back_folded) != digests(source_folded):
        assert report["rounded"] or any("holds them rounded to 16 bits" in note for note in report["notes"])
