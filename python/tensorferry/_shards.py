"""Hands a tree's arrays to the extension, without copying them."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _core, _devices
from tensorferry._arrays import Shape, bytes_of, origin_of, slices_of, type_of
from tensorferry._errors import Error
from tensorferry._tree import Leaf, is_abstract, is_jax, name_of


def borrow(leaves: list[Leaf]) -> _core.Tree:
    tree = _core.Tree()
    for leaf in leaves:
        kind = type_of(leaf)
        if kind.dtype == "uint4" and "qvalue" in leaf.path[-2:]:
            # This is qwix's nf4. Orbax cannot open a checkpoint that has a uint4, and the bytes are equal.
            kind = kind._replace(dtype="uint8")
        tree.add_leaf(leaf.path, *kind)
        if is_abstract(leaf.value):
            raise Error(f"{name_of(leaf.path)} is abstract: it has a shape and no values")
        if isinstance(leaf.value, np.ma.MaskedArray):
            raise Error(f"{name_of(leaf.path)} is a masked array: save its data and its mask apart")
        if is_jax(leaf.value):
            _borrow_shards(tree, leaf, is_key=kind.kind == "key")
        elif kind.dtype:
            _borrow_on_host(tree, np.asarray(leaf.value) if kind.kind == "scalar" else leaf.value)
    return tree


def _fetch(array: Any, origin: Shape, shape: Shape) -> NDArray[np.uint8]:
    return bytes_of(np.asarray(array[slices_of(origin, shape)]))


def _borrow_on_host(tree: _core.Tree, array: Any) -> None:
    is_plain = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype.isnative
    data = bytes_of(array) if is_plain else functools.partial(_fetch, array)
    tree.set_shards(array.shape, [((0,) * len(array.shape), data)], True, True)


def _borrow_shards(tree: _core.Tree, leaf: Leaf, is_key: bool) -> None:
    import jax

    if isinstance(leaf.value, jax.core.Tracer):
        raise Error(f"{name_of(leaf.path)} has no values yet: save outside jax.jit")
    if leaf.value.is_deleted():
        raise Error(f"{name_of(leaf.path)} was deleted, or donated to a jitted function")
    array = jax.random.key_data(leaf.value) if is_key else leaf.value
    shards = {origin_of(shard.index): shard for shard in array.addressable_shards}
    # XLA does not reuse a donated buffer while NumPy has a view of it, so on the CPU the view is a snapshot.
    is_shared = all(_devices.shares_host_memory(shard.device) for shard in shards.values())
    tree.set_shards(
        array.sharding.shard_shape(array.shape),
        [
            (origin, bytes_of(np.asarray(shard.data)) if is_shared else _devices.fetcher(shard.data))
            for origin, shard in shards.items()
        ],
        not is_shared,
        array.is_fully_addressable,
    )
