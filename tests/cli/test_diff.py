"""diff compares values, whatever the formats and layouts."""

import numpy as np
import pytest

from support import cli, stock_orbax
from support.weights import BF16, edited, write_weights


def diff(folder, a, b, *flags, status):
    files = write_weights(folder / "a.safetensors", a), write_weights(folder / "b.safetensors", b)
    return cli.report("diff", *files, *flags, status=status)


@pytest.mark.parametrize("family", ["qwen3", "llama3.1", "gemma4-moe"])
def test_a_model_equals_its_conversions(tiny, tmp_path, family):
    scanned, unscanned = tmp_path / "scanned", tmp_path / "unscanned"
    for folder in (scanned, unscanned):
        cli.convert(tiny(family), folder, "--layout", folder.name)
    for a, b in [(tiny(family), scanned), (unscanned, tiny(family)), (scanned, unscanned)]:
        report = cli.report("diff", a, b)
        assert report["equal"]
        assert report["compared"] > 0


def test_one_changed_value_is_found_across_formats(tiny, tmp_path):
    def nudge(weights):
        weights["model.layers.2.mlp.up_proj.weight"][5, 7] += BF16(1)

    cli.convert(edited(tiny("qwen3"), tmp_path / "hf", nudge), tmp_path / "maxtext")
    (differing,) = cli.report("diff", tiny("qwen3"), tmp_path / "maxtext", status=1)["differing"]
    assert differing["values"] == 1
    assert differing["max_abs"] == pytest.approx(1, abs=0.01)


def test_the_largest_differences_and_the_tolerances(tmp_path):
    a, b = dict(w=np.float32([1, 100, 5])), dict(w=np.float32([1.25, 102, 5]))
    (differing,) = diff(tmp_path, a, b, status=1)["differing"]
    assert (differing["name"], differing["values"], differing["total"], differing["max_abs"]) == (
        "w",
        2,
        3,
        2,
    )
    assert 0.2 <= round(differing["max_rel"], 6) <= 0.25
    assert diff(tmp_path, a, b, "--atol", 1, status=1)["differing"][0]["values"] == 1
    assert diff(tmp_path, a, b, "--atol", 2, status=0)["equal"]
    assert diff(tmp_path, a, b, "--atol", 0.25, "--rtol", 0.02, status=0)["equal"]


def test_another_dtype_differs_unless_there_is_a_tolerance(tmp_path):
    a, b = dict(w=np.ones(3, BF16)), dict(w=np.ones(3, np.float32))
    assert not diff(tmp_path, a, b, status=1)["equal"]
    assert diff(tmp_path, a, b, "--atol", 0, status=0)["equal"]


def test_nan_equals_only_nan(tmp_path):
    nan, one = dict(w=np.float32([np.nan])), dict(w=np.float32([1]))
    assert diff(tmp_path, nan, nan, status=0)["equal"]
    assert not diff(tmp_path, nan, one, "--atol", 1e9, status=1)["equal"]


def test_names_and_shapes_that_do_not_pair(tmp_path):
    report = diff(
        tmp_path, dict(a=np.ones(2), w=np.ones((2, 3))), dict(b=np.ones(2), w=np.ones((3, 2))), status=1
    )
    assert (report["only_in_a"], report["only_in_b"]) == (["a"], ["b"])
    assert [each["name"] for each in report["differing"]] == ["w"]


def test_a_step_of_a_run_is_compared_with_a_checkpoint_of_one_step(tmp_path):
    for folder, value in {"run/1": 1, "run/2": 2, "copy/0": 1}.items():
        stock_orbax.save(tmp_path / folder / "items", dict(weight=np.full(3, value, np.float32)))
    run, copy = tmp_path / "run", tmp_path / "copy"
    assert cli.report("diff", run, copy, "--step", "1")["equal"]
    assert cli.report("diff", run / "1", run, "--step", "2", status=1)["max_abs"] == 1
    cli.error("diff", run, copy, "--step", "0")
