"""Placing trees of JAX arrays on meshes, and comparing them."""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from support.flax_qwen3 import EMBED
from support.weights import digests


def mesh_of(*shape, axis_type=AxisType.Auto):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return Mesh(devices, ("x", "y")[: len(shape)], axis_types=(axis_type,) * len(shape))


def sharding(mesh, *axes):
    return NamedSharding(mesh, PartitionSpec(*axes))


def sharded_on(mesh, tree):
    """An abstract tree that is cut along the embedding axis, first in some weights and last in others."""

    def leaf_on_mesh(leaf):
        axes = ("x" if size == EMBED else None for size in leaf.shape)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(mesh, *axes))

    return jax.tree.map(leaf_on_mesh, tree)


def abstract(tree):
    """Fails on a leaf that is no array, such as a placeholder."""

    def describe(leaf):
        assert isinstance(leaf, jax.Array), leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)

    return jax.tree.map(describe, tree)


def is_key(leaf):
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def on_host(tree):
    """A copy in NumPy arrays, with the data of its random keys."""
    return jax.tree.map(lambda leaf: np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf), tree)


def placed(tree, like):
    """A copy with the shardings of `like`, which may span processes."""

    def place(leaf, target):
        values = on_host(leaf)
        array = jax.make_array_from_callback(values.shape, target.sharding, lambda index: values[index])
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if is_key(leaf) else array

    return jax.tree.map(place, tree, like)


def bits(tree):
    """What == compares bit for bit."""
    leaves = jax.tree.leaves_with_path(on_host(tree))
    return digests({jax.tree_util.keystr(path): leaf for path, leaf in leaves})
