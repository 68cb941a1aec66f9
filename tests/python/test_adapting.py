"""A restore bridges what differs only in form, says so, and refuses the rest."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import tensorferry
from support import cli, stock_orbax
from support.conditions import assert_mentions, devices_of_kind, each_device_kind, logged
from support.flax_qwen3 import LAYERS
from support.training import INITS, Job, each_mesh, fresh, shapes, weights
from support.trees import abstract, bits, mesh_of, on_host, sharded_on
from support.weights import BF16, flatten, nest
from support.worker import in_worker

KERNEL = "decoder/layers_1/mlp/wi_0/kernel"


@pytest.fixture
def converted(tiny, tmp_path):
    """A Hugging Face model, and what the program makes of it in each layout."""
    for layout in ("scanned", "unscanned"):
        cli.convert(tiny("qwen3"), tmp_path / layout, "--layout", layout)
    return dict(hf=tiny("qwen3"), scanned=tmp_path / "scanned", unscanned=tmp_path / "unscanned")


@in_worker
@each_device_kind
@pytest.mark.parametrize(
    ("source", "layout", "note"),
    [
        ("scanned", "unscanned", "scanned"),
        ("unscanned", "scanned", "scanned"),
        ("hf", "scanned", "Hugging Face"),
        ("hf", "unscanned", "Hugging Face"),
    ],
)
def test_a_restore_gives_what_convert_gives(converted, source, layout, note, device_kind):
    expected = stock_orbax.read(converted[layout] / "0/items")["params"]
    target = sharded_on(mesh_of(4), expected)
    with logged() as notes, devices_of_kind(device_kind):
        restored = tensorferry.restore(converted[source], target)
    assert (bits(restored), abstract(restored)) == (bits(expected), target)
    assert_mentions(notes, note)


def scanned(tree):
    """Stacks the layers of any dict of weights in `tree` on axis 1, as MaxText does."""

    def stack(node):
        if not isinstance(node, dict):
            return node
        decoder = dict(node["params"]["decoder"])
        layers = [decoder.pop(f"layers_{i}") for i in range(LAYERS)]
        decoder["layers"] = jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *layers)
        return dict(params=node["params"] | dict(decoder=decoder))

    return jax.tree.map(stack, tree, is_leaf=lambda node: isinstance(node, dict))


@pytest.mark.full
@in_worker
@each_mesh
def test_a_scanned_run_resumes_unscanned_with_its_moments(tmp_path, devices):
    first = Job("linen", devices).train(2)
    with tensorferry.CheckpointManager(tmp_path) as manager:
        manager.save(2, scanned(first.state), iterator=first.data)
    Job("linen", devices).resume(tmp_path).assert_goes_on_as_if_uninterrupted(2)
    Job("nnx", devices, dropout=False).resume(tmp_path).assert_goes_on_like(first)


@in_worker
def test_a_list_of_layers_is_one_more_layout(converted):
    expected = stock_orbax.read(converted["unscanned"] / "0/items")["params"]["params"]
    expected["decoder"]["layers"] = {i: expected["decoder"].pop(f"layers_{i}") for i in range(LAYERS)}
    target = nnx.State(jax.tree.map(lambda leaf: nnx.Param(np.zeros_like(leaf)), expected))
    for source in converted.values():
        assert bits(nnx.to_pure_dict(tensorferry.restore(source, target))) == bits(expected)


@in_worker
@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
@pytest.mark.parametrize("layers", [LAYERS - 1, LAYERS + 1])
def test_too_few_or_too_many_layers_need_a_partial_restore(converted, layout, layers):
    target = jax.tree.map(lambda leaf: np.ones(leaf.shape, BF16), weights(shapes("linen", 1, layers=layers)))
    odd_layer = f"layers_{min(layers, LAYERS)}"
    with pytest.raises(tensorferry.MismatchError) as refusal:
        tensorferry.restore(converted[layout], target)
    assert_mentions(refusal.value, odd_layer, "partial")

    stored = flatten(stock_orbax.read(converted["unscanned"] / "0/items")["params"]["params"])
    with logged() as notes:
        restored = tensorferry.restore(converted[layout], target, partial=True)
    assert bits(flatten(restored)) == bits({name: stored.get(name, x) for name, x in flatten(target).items()})
    assert_mentions(notes, odd_layer)


@in_worker
@each_mesh
def test_what_a_partial_restore_lacks_comes_from_init_and_is_sharded(tmp_path, devices):
    stored = flatten(on_host(weights(fresh("linen", 1, seed=1))))
    del stored[KERNEL]
    tensorferry.save(tmp_path / "weights", dict(params=dict(params=nest(stored))))
    target = shapes("nnx", devices)
    restore = functools.partial(tensorferry.restore, tmp_path / "weights", target, partial=True)
    with pytest.raises(tensorferry.Error, match="init"):
        restore()
    with logged() as notes:
        restored = restore(init=INITS["nnx"])
    assert abstract(restored) == target
    assert bits(flatten(weights(restored))) == bits(flatten(weights(fresh("nnx", 1))) | stored)
    assert_mentions(notes, "layers_1/mlp/wi_0/kernel")


@in_worker
def test_a_partial_restore_still_refuses_another_shape_or_nothing_in_common(tmp_path):
    tensorferry.save(tmp_path / "tree", dict(w=np.ones(3), b=np.ones(2)))
    for target in (dict(w=np.ones(4), b=np.ones(2)), dict(other=np.ones(5))):
        with pytest.raises(tensorferry.MismatchError):
            tensorferry.restore(tmp_path / "tree", target, partial=True)


def test_a_change_of_dtype_rounds_to_nearest_and_is_reported(tmp_path):
    values = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    tensorferry.save(tmp_path / "tree", dict(w=values))
    with logged() as notes:
        restored = tensorferry.restore(tmp_path / "tree", dict(w=np.zeros(1000, BF16)))
    assert bits(restored) == bits(dict(w=values.astype(BF16)))
    assert_mentions(notes, "float32", "bfloat16")


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [(np.int32(-1), np.uint32(0)), (2**40, np.int32(0)), (np.full(9, 0.5), np.zeros(9, int)), ("text", 0)],
    ids=["negative", "too-large", "fraction", "string"],
)
def test_a_value_that_the_target_cannot_hold_is_refused(tmp_path, stored, wanted):
    tensorferry.save(tmp_path / "tree", dict(counter=stored))
    with pytest.raises(tensorferry.Error, match="counter"):
        tensorferry.restore(tmp_path / "tree", dict(counter=wanted))
