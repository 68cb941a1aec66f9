"""Stock Orbax reads what tensorferry writes."""

import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1

from support import cli, stock_orbax
from support.arrays import FORMS, every_dtype, form_flags, small_tree, values
from support.forked import forked
from support.weights import BF16, digests, flatten, write_weights


def spread(array):
    """A target that cuts the array's last axis among the devices, if it divides."""
    cut = array.ndim and array.shape[-1] % jax.device_count() == 0
    axes = PartitionSpec(*[None] * (array.ndim - 1), "x") if cut else PartitionSpec()
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=NamedSharding(Mesh(jax.devices(), "x"), axes)
    )


def host_digests(tree):
    return digests({name: np.asarray(leaf) for name, leaf in flatten(tree).items()})


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("form", FORMS)
def test_both_interfaces_restore_every_form(tmp_path, form, devices):
    # The large one is cut into tiles, and its odd sizes leave short ones at the edges.
    tree = small_tree() | dict(large=values((1031, 3, 2056), BF16))
    source, output = write_weights(tmp_path / "source.safetensors", flatten(tree)), tmp_path / "output"
    cli.convert(source, output, "--to", "orbax", *form_flags(form))

    @forked
    def restore():
        target = jax.tree.map(spread, tree)
        restored = [ocp.StandardCheckpointer().restore(output, target)]
        restored.append(v1.load(output, target, checkpointable_name=None))
        assert all(len(each["large"].devices()) == devices for each in restored)
        return [host_digests(each) for each in (*restored, ocp.PyTreeCheckpointer().restore(output))]

    assert restore(devices=devices) == [host_digests(tree)] * 3
    assert (output / "manifest.ocdbt").exists() == FORMS[form][0]
    assert json.loads((output / "_METADATA").read_text())["use_zarr3"] == (FORMS[form][1] == 3)


@pytest.mark.parametrize("form", FORMS)
def test_every_dtype(tmp_path, form):
    source = stock_orbax.save(tmp_path / "source", every_dtype())
    cli.convert(source, tmp_path / "output", "--to", "orbax", *form_flags(form))
    assert digests(stock_orbax.restore(tmp_path / "output")) == digests(every_dtype())


def test_lists_strings_numbers_and_empty_leaves_are_kept(tmp_path):
    tree = dict(step=7, rate=0.5, name="größe", nothing=None, empty={}, chain=[dict(count=3), None, [1, 2]])
    cli.convert(stock_orbax.save(tmp_path / "source", tree), tmp_path / "output", "--to", "orbax")
    assert forked(lambda: ocp.PyTreeCheckpointer().restore(tmp_path / "output"))() == tree


@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
def test_managers_take_a_maxtext_output_for_a_run(tiny, tmp_path, layout):
    run = tmp_path / "run"
    cli.convert(tiny("qwen3"), run, "--layout", layout)

    @forked
    def restore():
        with ocp.CheckpointManager(run) as manager:
            assert manager.all_steps() == [0]
            old = manager.restore(0)["items"]
        with v1.training.Checkpointer(run) as checkpointer:
            new = checkpointer.load_checkpointables(0)["items"]
        return host_digests(old), host_digests(new), v1.checkpointables_metadata(run / "0").custom_metadata

    old, new, custom = restore()
    assert old == new == cli.digests(run)
    assert custom["scan_layers"] == (layout == "scanned")


@pytest.mark.parametrize("key", ["a\\b", "a.__lock", "x" * 256], ids=["backslash", "lock", "long"])
def test_a_key_that_orbax_cannot_load_from_a_folder_needs_ocdbt(tmp_path, key):
    weights = {key: np.arange(3.0)}
    source = write_weights(tmp_path / "source.safetensors", weights)
    assert "without OCDBT" in cli.refusal(source, tmp_path / "output", "--to", "orbax", "--no-ocdbt")
    cli.convert(source, tmp_path / "output", "--to", "orbax")
    assert digests(stock_orbax.restore(tmp_path / "output")) == digests(weights)


def test_other_odd_keys_go_both_ways_without_ocdbt(tmp_path):
    keys = ["a b", "a%20b", "a:b", "a?b#c", "a|b", "a*", "é", "x" * 255]
    weights = {key: np.full(3, float(i)) for i, key in enumerate(keys)}
    source = write_weights(tmp_path / "source.safetensors", weights)
    cli.convert(source, tmp_path / "ours", "--to", "orbax", "--no-ocdbt")
    assert digests(stock_orbax.restore(tmp_path / "ours")) == digests(weights)
    assert cli.digests(stock_orbax.save(tmp_path / "stock", weights, use_ocdbt=False)) == digests(weights)


def test_a_backslash_is_read_from_the_folder_that_either_writer_made(tmp_path):
    weights = {"a\\b": np.arange(3.0), "c\\": np.ones(2)}
    item = stock_orbax.save(tmp_path / "stock", weights, use_ocdbt=False)
    assert cli.digests(item) == digests(weights)
    (item / "a/b").rename(item / "a\\b")  # As tensorferry 0.1.0 stored it.
    assert cli.digests(item) == digests(weights)


def test_two_paths_with_one_stored_name_are_refused(tmp_path):
    source = write_weights(tmp_path / "source.safetensors", {"a.b": np.zeros(2), "a/b": np.ones(2)})
    assert "a.b" in cli.refusal(source, tmp_path / "output", "--to", "orbax")
