"""Folders of TensorStore arrays with no Orbax metadata, written by TensorStore with Levanter's specs."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import tensorstore as ts

import tensorferry
from support import cli
from support.forked import forked
from support.weights import BF16, digests, flatten, nest, read_weights

RNG = np.random.default_rng(0)
ARRAYS = {
    "model/embeddings/token_embeddings/weight": RNG.normal(size=(12, 8)).astype(BF16),
    "model/transformer/layers/stacked/self_attn/q_proj/weight": RNG.normal(size=(2, 4, 6)).astype(np.float32),
    "opt_state/inner_state/1/count": np.asarray(7, np.int32),
    "opt_state/inner_state/1/mu/weight": np.zeros((4, 4), np.float32),
    "training_key": np.asarray([1, 2], np.uint8),
}
KINDS = ["ocdbt", "zarr3", "zarr2"]


@forked
def write_step(folder, kind="ocdbt", step=10, arrays=ARRAYS):
    """`ocdbt` is what Levanter writes today, and the others what JAX's serialization wrote for it before."""
    listed = []
    for path, array in arrays.items():
        chunks = [max(size // 2, 1) for size in array.shape]
        store = dict(driver="file", path=str(folder / path))
        if kind == "ocdbt":
            store = dict(driver="ocdbt", base=dict(driver="file", path=str(folder)), path=path)
        metadata = dict(chunk_grid=dict(name="regular", configuration=dict(chunk_shape=chunks)))
        if kind == "zarr2":
            metadata = dict(chunks=chunks, compressor=dict(id="zstd"))
        spec = dict(driver="zarr" if kind == "zarr2" else "zarr3", kvstore=store, metadata=metadata)
        ts.open(spec, create=True, dtype=array.dtype, shape=array.shape).result().write(array).result()
        listed.append(dict(path=path, shape=array.shape, dtype=array.dtype.name, chunk_shape=chunks))
    if kind == "ocdbt":
        manifest = dict(format_version=1, array_driver="zarr3", kvstore_driver="ocdbt", arrays=listed)
        (folder / "manifest.json").write_text(json.dumps(manifest))
    if step is not None:
        record = dict(step=step, timestamp="2026-01-02T03:04:05", is_temporary=False)
        (folder / "metadata.json").write_text(json.dumps(record))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_opens_as_a_tree(kind, tmp_path):
    step = write_step(tmp_path / "step-10", kind)
    report = cli.report("inspect", step)
    assert (report["format"], report["step"]) == ("tensorstore", 10)
    assert cli.digests(step) == digests(ARRAYS)
    assert cli.report("check", step)["ok"]
    for to in ("safetensors", "orbax"):
        cli.convert(step, tmp_path / to, "--to", to)
        assert cli.report("diff", step, tmp_path / to)["equal"]
    assert digests(read_weights(tmp_path / "safetensors")) == digests(ARRAYS)
    assert digests(flatten(tensorferry.restore(step))) == digests(ARRAYS)
    assert "--to safetensors" in cli.refusal(step, tmp_path / "out")
    cli.error("convert", step, step, "--to", "orbax", "--overwrite")
    cli.error("convert", step, step / "model", "--to", "orbax", "--overwrite")
    assert cli.digests(step) == digests(ARRAYS)


@pytest.mark.parametrize("kind", KINDS)
def test_arrays_open_without_levanters_files(kind, tmp_path):
    folder = write_step(tmp_path / "arrays", kind, step=None)
    (folder / "manifest.json").unlink(missing_ok=True)
    assert cli.digests(folder) == digests(ARRAYS)


def test_two_links_to_one_array_are_two_leaves(tmp_path):
    write_step(tmp_path / "elsewhere", "zarr2", None, dict(w=np.arange(4)))
    (tmp_path / "arrays").mkdir()
    for name in ("embed", "head"):
        (tmp_path / "arrays" / name).symlink_to(tmp_path / "elsewhere/w")
    assert cli.digests(tmp_path / "arrays") == digests(dict(embed=np.arange(4), head=np.arange(4)))


@pytest.mark.parametrize(("kind", "file"), [("zarr2", ".zarray"), ("zarr3", "zarr.json")])
def test_an_array_that_has_lost_its_metadata_is_damage(kind, file, tmp_path):
    folder = write_step(tmp_path / "arrays", kind, step=None)
    (folder / "training_key" / file).unlink()
    assert "chunks in training_key" in cli.error("inspect", folder)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Named:
    array: np.ndarray


def test_a_target_may_have_named_arrays(tmp_path):
    target = nest({name: Named(np.zeros_like(array)) for name, array in ARRAYS.items()})
    restored = flatten(tensorferry.restore(write_step(tmp_path / "step-10"), target))
    assert digests({name: leaf.array for name, leaf in restored.items()}) == digests(ARRAYS)


@pytest.mark.parametrize("kind", ["ocdbt", "zarr2"])
def test_a_run_opens_at_its_newest_finished_step(kind, tmp_path):
    for step in (9, 10, 11):
        write_step(tmp_path / f"step-{step}", kind, step if step < 11 else None, {"a": np.full(2, step)})
    report = cli.report("inspect", tmp_path)
    assert (report["step"], report["notes"]) == (10, ["passed over as unfinished: step-11"])
    assert tensorferry.restore(tmp_path)["a"].tolist() == [10, 10]
    assert tensorferry.restore(tmp_path, step=9)["a"].tolist() == [9, 9]
    assert "unfinished" in cli.error("inspect", tmp_path / "step-11")
    assert "unfinished" in cli.error("inspect", tmp_path, "--step", "11")
    assert "step-10, step-9" in cli.error("inspect", tmp_path, "--step", "3")
    with pytest.raises(tensorferry.MismatchError, match=r"\[3\]"):
        tensorferry.restore(tmp_path, {"a": np.zeros(3, int)})


def test_an_array_that_the_manifest_lists_must_be_there(tmp_path):
    step = write_step(tmp_path / "step-10")
    manifest = json.loads((step / "manifest.json").read_text())
    manifest["arrays"].append(dict(path="model/lm_head/weight"))
    (step / "manifest.json").write_text(json.dumps(manifest))
    assert "lacks model/lm_head/weight" in cli.error("inspect", step)


@pytest.mark.parametrize("flags", [(), ("--no-ocdbt",)])
def test_an_orbax_item_that_has_lost_its_metadata_does_not_pass_for_one(flags, tmp_path):
    cli.convert(write_step(tmp_path / "step-10"), tmp_path / "run/item", "--to", "orbax", *flags)
    (tmp_path / "run/item/_METADATA").unlink()
    shutil.rmtree(tmp_path / "step-10")
    assert cli.report("inspect", tmp_path / "run/item", status=2)["kind"] == "damaged"
    cli.error("inspect", tmp_path)
