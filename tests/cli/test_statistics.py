"""inspect --stats, and the figures and charts of diff, against NumPy."""

import numpy as np
import pytest

import tensorferry
from support import cli
from support.weights import BF16, FP8, edited, read_weights, write_weights

UP = "model.layers.{}.mlp.up_proj.weight"


def statistics(*arrays):
    values = np.concatenate([np.float64(array).ravel() for array in arrays])
    finite = values[np.isfinite(values)]
    counts = dict(zeros=np.sum(values == 0), nan=np.isnan(values).sum(), inf=np.isinf(values).sum())
    rms = np.sqrt(np.mean(finite**2)) if finite.size else 0
    return pytest.approx(
        dict(rms=rms, max_abs=np.abs(finite).max(initial=0), values=values.size, **counts), rel=1e-12
    )


def figures(entry):
    return {key: entry[key] for key in ("rms", "max_abs", "values", "zeros", "nan", "inf")}


def distances(a, b):
    a, b = (np.concatenate([np.float64(array).ravel() for array in side]) for side in (a, b))
    norm = np.linalg.norm
    return pytest.approx((norm(a - b) / norm(b), a @ b / norm(a) / norm(b)), rel=1e-10)


def in_layer(weights, layer):
    return [array for name, array in sorted(weights.items()) if f".layers.{layer}." in name]


def test_statistics_of_every_kind_of_tensor(tmp_path):
    large = np.random.default_rng(0).normal(size=(3001, 1001))
    large[::7, 3], large[5, :4] = 0, (np.nan, np.inf, -np.inf, -0.0)
    weights = {dtype.__name__: large.astype(dtype) for dtype in (BF16, np.float16, np.float32, FP8)}
    weights |= dict(wide=large[:9], count=np.int64(-7), empty=np.ones((0, 3)), flags=np.array([True, False]))
    file = write_weights(tmp_path / "all.safetensors", weights | dict(only_nan=np.float32([np.nan])))
    report = tensorferry.inspect(file, stats=True)
    assert {each["name"]: figures(each) for each in report["tensors"]} == {
        name: statistics(array) for name, array in read_weights(file).items()
    }
    assert cli.report("inspect", file, "--stats", "--threads", 1, "--memory", "20MiB") == report
    assert "rms" not in cli.report("inspect", file)["tensors"][0]


@pytest.mark.parametrize("family", ["qwen3", "gpt-oss"])
def test_statistics_go_by_layer_in_every_layout(tiny, tmp_path, family):
    name = "model.layers.{}.self_attn.o_proj.weight"
    model = edited(tiny(family), tmp_path / "hf", lambda weights: weights[name.format(1)][0].fill(np.nan))
    weights = read_weights(model)
    layers = range(sum(name.format(layer) in weights for layer in range(9)))
    for layout in ("unscanned", "scanned"):
        cli.convert(model, tmp_path / layout, "--layout", layout)
    for checkpoint in (model, tmp_path / "unscanned", tmp_path / "scanned"):
        report = cli.report("inspect", checkpoint, "--stats")
        found = {each["layer"]: figures(each) for each in report["layers"]}
        assert found == {layer: statistics(*in_layer(weights, layer)) for layer in layers}
    stacks = [each for each in report["tensors"] if each["name"].endswith("out/kernel")]
    found = {each["layer"]: figures(each) for stack in stacks for each in stack["layers"]}
    assert found == {layer: statistics(weights[name.format(layer)]) for layer in layers}
    assert figures(stacks[0]) == statistics(
        *(weights[name.format(each["layer"])] for each in stacks[0]["layers"])
    )
    lines = cli.run("inspect", tmp_path / "scanned", "--stats").stdout.splitlines()
    assert [
        line for line in lines if "NaN" in line and "in layer" in line and "in layer 1 " not in line
    ] == []
    assert "!" in lines[lines.index("rms by layer") + 1]


def moved(model, folder):
    def move(weights):
        for layer, size in ((0, 0.001), (2, 0.1)):
            noise = np.random.default_rng(layer).normal(0, size, weights[UP.format(layer)].shape)
            weights[UP.format(layer)] += noise.astype(BF16)

    return edited(model, folder, move)


@pytest.mark.parametrize(
    "layouts", [(None, None), ("scanned", "scanned"), ("scanned", "unscanned"), (None, "scanned")]
)
def test_diff_measures_each_tensor_and_layer(tiny, tmp_path, layouts):
    sides = [moved(tiny("qwen3"), tmp_path / "moved"), tiny("qwen3")]
    a, b = map(read_weights, sides)
    for i, layout in enumerate(layouts):
        if layout:
            cli.convert(sides[i], tmp_path / f"{i}", "--layout", layout)
            sides[i] = tmp_path / f"{i}"
    report = cli.report("diff", *sides, status=1)
    for each, layer in zip(report["differing"], (2, 0), strict=True):
        assert f"layers_{layer}/" in each["name"] or each["name"] == UP.format(layer)
        assert (each["rel_l2"], each["cosine"]) == distances([a[UP.format(layer)]], [b[UP.format(layer)]])
    found = {each["layer"]: (each["rel_l2"], each["cosine"]) for each in report["layers"]}
    assert found == {layer: distances(in_layer(a, layer), in_layer(b, layer)) for layer in range(3)}


def test_the_chart_has_a_scale_and_a_bar_for_each_layer_that_moved(tmp_path):
    ones = {f"model.layers.{layer}.weight": np.ones(4) for layer in range(5)}
    gaps = dict(zip(ones, (2**-13, 0, 0.01 - 1e-9, 1, np.nan), strict=True))
    a = write_weights(tmp_path / "a.safetensors", {name: ones[name] + gap for name, gap in gaps.items()})
    lines = cli.run("diff", a, write_weights(tmp_path / "b.safetensors", ones), status=1).stdout.splitlines()
    start = lines.index("relative L2 by layer")
    assert lines[start + 1 : start + 6] == [
        "    1e+00 ┤         ██ !!",
        "    1e-01 ┤         ██ !!",
        "    1e-02 ┤      ██ ██ !!",
        "    1e-03 ┤▁▁    ██ ██ !!",
        "    1e-04 └0  1  2  3  4",
    ]
    assert "1 - cosine by layer" in lines
    assert "layer 4 is the first that differs in NaN or Inf" in lines


def test_distances_of_integers_masks_and_zeros(tmp_path):
    a = dict(count=np.int32([3, 4]), mask=np.float32([-np.inf, 3, 4]), zero=np.ones(2), shape=np.ones(2))
    b = dict(count=np.int32([4, 3]), mask=np.float32([-np.inf, 4, 3]), zero=np.zeros(2), shape=np.ones(3))
    report = tensorferry.diff(
        write_weights(tmp_path / "a.safetensors", a), write_weights(tmp_path / "b.safetensors", b)
    )
    found = {each["name"]: (each["rel_l2"], each["cosine"]) for each in report["differing"]}
    turned = distances([a["count"]], [b["count"]])
    assert found == dict(count=turned, mask=turned, zero=(None, None), shape=(None, None))
