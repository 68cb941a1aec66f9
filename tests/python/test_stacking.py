"""stack_layers and unstack_layers, on weights and on a prefill KV cache."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from maxtext.inference.maxengine.maxengine import MaxEngine

import tensorferry
from support import cli, stock_orbax
from support.conditions import full
from support.training import each_mesh
from support.trees import abstract, bits, mesh_of, sharded_on, sharding
from support.weights import BF16
from support.worker import in_worker

LAYERS = 12  # Enough for layers_10 to sort before layers_2.


def prefill_cache(mesh, dense_layers):
    rng = np.random.default_rng(0)

    def layer():
        heads, batch = sharding(mesh, None, "x"), sharding(mesh, "x")
        cache = {
            f"cached_prefill_{name}": jax.device_put(rng.normal(size=(6, 4, 8, 10)).astype(BF16), heads)
            for name in ("key", "value")
        }
        cache["cache_prefill_segment_id"] = jax.device_put(rng.integers(0, 9, (8, 6), np.int32), batch)
        return dict(self_attention=dict(KVCache_0=cache))

    groups = dict(layers=LAYERS)
    if dense_layers:
        groups = dict(dense_layers=dense_layers, moe_layers=LAYERS - dense_layers)
    return dict(decoder={f"{group}_{i}": layer() for group, count in groups.items() for i in range(count)})


def assert_same(tree, expected):
    assert bits(tree) == bits(expected)
    for leaf, other in zip(jax.tree.leaves(tree), jax.tree.leaves(expected), strict=True):
        assert leaf.sharding.is_equivalent_to(other.sharding, leaf.ndim)


@in_worker
@each_mesh
@pytest.mark.parametrize(
    ("axis_type", "dense_layers"), [("Auto", 3), ("Explicit", 0), full("Auto", 0), full("Explicit", 3)]
)
def test_a_cache_stacks_as_in_maxtexts_engine(devices, axis_type, dense_layers):
    config = SimpleNamespace(stack_prefill_result_cache=True, scan_layers=False, num_decoder_layers=LAYERS)
    config.first_num_dense_layers = dense_layers
    engine = SimpleNamespace(config=config, model=SimpleNamespace(is_deepseek=dense_layers > 0))
    cache = prefill_cache(mesh_of(devices, axis_type=AxisType[axis_type]), dense_layers)

    stacked = tensorferry.stack_layers(cache, cache=True)
    assert_same(stacked, MaxEngine._maybe_stack_prefill_result_cache(engine, cache))
    unstacked = tensorferry.unstack_layers(stacked, cache=True, dense_layers=dense_layers)
    assert_same(unstacked, cache)
    assert bits(unstacked) == bits(MaxEngine._maybe_unstack_prefill_result_cache(engine, stacked))


@in_worker
def test_a_cache_stacks_under_jit_as_the_engine_needs():
    cache = prefill_cache(mesh_of(4), 0)
    stacked = jax.jit(lambda cache: tensorferry.stack_layers(cache, cache=True))(cache)
    assert bits(stacked) == bits(tensorferry.stack_layers(cache, cache=True))
    assert bits(jax.jit(lambda cache: tensorferry.unstack_layers(cache, cache=True))(stacked)) == bits(cache)


@pytest.fixture(params=[full("qwen3"), "deepseek3", "gemma3"])
def layouts(request, tiny, tmp_path):
    """A model's config, and its weights as the program lays them out."""
    trees = dict(config=tiny(request.param) / "config.json")
    for layout in ("scanned", "unscanned"):
        cli.convert(tiny(request.param), tmp_path / layout, "--layout", layout)
        trees[layout] = stock_orbax.restore(tmp_path / layout / "0/items")["params"]
    return trees


@in_worker
def test_weights_stack_as_convert_stacks_them(layouts):
    scanned, unscanned, config = layouts["scanned"], layouts["unscanned"], layouts["config"]
    assert bits(tensorferry.stack_layers(unscanned, config=config)) == bits(scanned)
    assert bits(tensorferry.unstack_layers(scanned, config=config)) == bits(unscanned)


@in_worker
@pytest.mark.parametrize("layouts", ["qwen3"], indirect=True)
def test_weights_keep_their_shardings(layouts):
    scanned, unscanned = (
        jax.device_put(tree, jax.tree.map(lambda leaf: leaf.sharding, sharded_on(mesh_of(4), tree)))
        for tree in (layouts["scanned"], layouts["unscanned"])
    )
    assert_same(tensorferry.stack_layers(unscanned), scanned)
    assert_same(tensorferry.unstack_layers(scanned), unscanned)
    assert tensorferry.stack_layers(abstract(unscanned)) == abstract(tensorferry.stack_layers(unscanned))


@pytest.mark.parametrize(
    "layers",
    [dict(layers_0=np.ones(2), layers_2=np.ones(2)), dict(layers_0=np.ones(2), layers_1=np.ones(3))],
    ids=["gap", "shapes"],
)
def test_layers_that_make_no_stack_are_refused(layers):
    cache = dict(decoder={name: dict(key=leaf) for name, leaf in layers.items()})
    with pytest.raises(tensorferry.Error, match="layers"):
        tensorferry.stack_layers(cache, cache=True)


def test_arrays_with_no_elements_are_stacked_and_unstacked():
    norm = dict(scale=np.ones(2))
    layer = dict(
        self_attention=dict(k=np.ones((2, 2)), none=np.ones((3, 0))), pre_self_attention_layer_norm=norm
    )
    tree = dict(decoder=dict(layers_0=layer, layers_1=layer), x=np.zeros((0,)))
    stacked = tensorferry.stack_layers(tree)
    assert (stacked["x"].shape, stacked["decoder"]["layers"]["self_attention"]["none"].shape) == (
        (0,),
        (3, 2, 0),
    )
    assert jax.tree.map(np.shape, tensorferry.unstack_layers(stacked)) == jax.tree.map(np.shape, tree)
