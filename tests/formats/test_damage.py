"""Damage is found and named, and never read as values."""

import contextlib
import json
import os
import random

import numpy as np
import pytest

from support import cli, stock_orbax
from support.arrays import FORMS, form_flags, small_tree, values
from support.conditions import full
from support.forked import forked
from support.weights import BF16, digests, flatten, write_weights

DEFAULT_FORM = "ocdbt-zarr3-none"
QUICK_FORMS = (DEFAULT_FORM, "files-zarr2-planes")
BLOSC_START = b"\x02\x01\x81"  # two versions and the flags; the element size follows


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flips(files, count, spare_blosc_shuffle=False):
    """Yields `count` times, each with one other bit of the files flipped."""
    rng = random.Random(0)
    # The root of the size gives small files, which are all structure, their share.
    for file in rng.choices(files, [file.stat().st_size ** 0.5 for file in files], k=count):
        whole = file.read_bytes()
        at = rng.randrange(len(whole))
        bit = 1 << rng.randrange(8)
        if spare_blosc_shuffle and BLOSC_START in whole[max(at - 3, 0) : at + 1]:
            continue
        file.write_bytes(whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :])
        yield f"{file.name} at {at}"
        file.write_bytes(whole)


def written(folder, *flags):
    source = write_weights(folder / "source.safetensors", flatten(small_tree()))
    cli.convert(source, folder / "output", *flags)
    return folder / "output"


def checksummed_files(item):
    """The manifest and the data: those files whose damage stock Orbax can notice."""
    bare = ("_", "commit_success", "tensorferry", ".zarray", "zarr.json")
    return [file for file in files_in(item) if not file.name.startswith(bare)]


@pytest.mark.parametrize("form", [form if form in QUICK_FORMS else full(form) for form in FORMS])
def test_no_flipped_bit_gives_us_wrong_values(tmp_path, form):
    item = written(tmp_path, "--to", "orbax", *form_flags(form))
    refused = 0
    for flip in flips(checksummed_files(item), 200):
        done = cli.run("inspect", item, "--digest", "--json", status=None)
        assert done.returncode in (0, 2), flip
        if done.returncode == 0:
            found = {
                t["name"]: (t["dtype"], t["shape"], t["sha256"]) for t in json.loads(done.stdout)["tensors"]
            }
            assert found == digests(flatten(small_tree())), flip
        refused += done.returncode == 2
    assert refused > 50


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=() if form == DEFAULT_FORM else pytest.mark.full) for form in FORMS]
)
def test_no_flipped_bit_gives_stock_orbax_wrong_values(tmp_path, form):
    item = written(tmp_path, "--to", "orbax", *form_flags(form))

    @forked
    def loads():
        results = [digests(flatten(stock_orbax.read(item)))]
        # Zarr 2 has no checksum for a frame's flags and element size, as docs/formats.md says.
        for _ in flips(checksummed_files(item), 200, form.endswith("zarr2-planes")):
            with contextlib.suppress(Exception):
                results.append(digests(flatten(stock_orbax.read(item))))
        return results

    results = loads()
    assert results == [digests(flatten(small_tree()))] * len(results)
    assert len(results) < 150


def test_check_finds_every_flipped_bit_in_safetensors_data(tmp_path):
    source = write_weights(tmp_path / "source.safetensors", dict(w=values((300, 200), BF16)))
    output = tmp_path / "output.safetensors"
    cli.convert(source, output, "--to", "safetensors")
    assert cli.report("check", output)["ok"]
    for flip in flips([output], 50):
        assert cli.run("check", output, status=None).returncode in (1, 2), flip


def test_a_file_that_another_tool_replaced_is_no_damage(tmp_path):
    source = write_weights(tmp_path / "source.safetensors", dict(w=values((300, 200), BF16)))
    output = tmp_path / "output.safetensors"
    cli.convert(source, output, "--to", "safetensors")
    write_weights(output, dict(w=values((30, 20), BF16)))
    assert cli.report("check", output)["ok"]


@pytest.mark.parametrize(
    "harm", [lambda file: os.truncate(file, 1000), os.remove], ids=["truncated", "deleted"]
)
def test_a_harmed_data_file_is_named_with_its_tensors(tmp_path, harm):
    item = stock_orbax.save(tmp_path / "item", dict(large=values((300, 200), BF16), small=np.arange(3)))
    file = max(files_in(item), key=lambda file: file.stat().st_size)
    harm(file)
    (damaged,) = cli.report("check", item, status=1)["damaged"]
    assert damaged["name"] == "large"
    assert file.name in damaged["problem"]
    assert file.name in cli.refusal(item, tmp_path / "output", "--to", "safetensors")
    assert file.name in cli.refusal(item, tmp_path / "output", "--to", "safetensors", "--dry-run")


def test_a_lost_chunk_is_not_read_as_zeros(tmp_path):
    item = stock_orbax.save(tmp_path / "item", dict(w=values((30, 20), BF16)), use_ocdbt=False)
    (item / "w/0.0").unlink()
    assert [each["name"] for each in cli.report("check", item, status=1)["damaged"]] == ["w"]
    assert "0.0" in cli.refusal(item, tmp_path / "output", "--to", "safetensors")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_check_counts_nan_and_infinity(tmp_path, dtype):
    bad = values((70, 50), dtype)
    bad[3, :2], bad[69, 47:] = np.nan, [np.inf, -np.inf, np.inf]
    file = write_weights(tmp_path / "w.safetensors", dict(bad=bad, good=values((5,), dtype)))
    report = cli.report("check", file, status=1)
    assert report["non_finite"] == [dict(name="bad", nan=2, inf=3)]
    assert (report["ok"], report["tensors"], report["bytes"]) == (False, 2, 3505 * bad.itemsize)
