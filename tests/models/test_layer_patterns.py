"""Layer patterns that a user's recipe states."""

import json

import pytest

from support import cli
from support.weights import assert_same_weights

OUTSIDE = dict(at="layers_{layer}", holds="outside")
PAIRS = dict(at="pairs/half_{position}", holds="blocks", stacks=["block"])
SEGMENTS = dict(at="run_{segment}/step/{position}", holds="blocks", stacks=["block"])
NORM = "/pre_self_attention_layer_norm/scale"


def recipe_with(folder, layers):
    head = "version: 1\nname: mine\nmodel_types: [qwen3]\ninclude: [qwen3]\n"
    (folder / "mine.yaml").write_text(f"{head}layers: {json.dumps(layers)}\n")
    return folder / "mine.yaml"


@pytest.mark.parametrize(
    ("layers", "shapes"),
    [
        (
            dict(leading=1, cycle=2, scanned=[OUTSIDE, PAIRS]),
            {"layers_0": [48], "pairs/half_0": [48, 2], "pairs/half_1": [48, 2], "layers_5": [48]},
        ),
        (
            dict(starts_block="layer != 3 and layer != 5", scanned=[SEGMENTS], axis=0),
            {"run_0/step/0": [2, 48], "run_1/step/0": [2, 48], "run_1/step/1": [2, 48]},
        ),
        (dict(scheme="uniform", root="trunk"), {"layers": [48, 6]}),
        (dict(scheme="groups", dense_layers=2), {"dense_layers": [48, 2], "moe_layers": [48, 4]}),
    ],
)
def test_a_stated_pattern_is_written_and_read(tiny, tmp_path, layers, shapes):
    model = tiny("qwen3", num_hidden_layers=6)
    cli.convert(model, tmp_path / "maxtext", "--recipe", recipe_with(tmp_path, layers))
    root = f"params/params/{layers.get('root', 'decoder')}/"
    stored = {each["name"]: each["shape"] for each in cli.report("inspect", tmp_path / "maxtext")["tensors"]}
    assert {name: stored[name] for name in stored if name.endswith(NORM)} == {
        root + place + NORM: shape for place, shape in shapes.items()
    }
    cli.convert(tmp_path / "maxtext", tmp_path / "unscanned", "--to", "maxtext", "--layout", "unscanned")
    cli.convert(tmp_path / "unscanned", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        (dict(scanned=[dict(at="pairs", holds="blocks")]), "has `block` once"),
        (dict(scanned=[dict(at="layers_{leyer}")]), "did you mean layer"),
        (dict(scanned=[dict(at="layer{layer}")]), "layers_{layer}"),
        (dict(scheme="uniform", axis=2), "from 0 to 1"),
    ],
)
def test_a_wrong_pattern_is_refused_with_its_line(tiny, tmp_path, layers, words):
    message = cli.refusal(tiny("qwen3"), tmp_path / "maxtext", "--recipe", recipe_with(tmp_path, layers))
    assert "mine.yaml:5" in message
    assert words in message
