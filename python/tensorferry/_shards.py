"""Hands a tree's arrays to the extension, without copying them."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorferry import _core, _devices
from tensorferry._arrays import Shape, bytes_of, origin_of, slices_of, type_of
from tensorferry._errors import Error
from tensorferry._host_copies import HostCopies, Wait, is_offloaded, own_copy
from tensorferry._tree import Leaf, Path, is_abstract, is_jax, name_of

# A number for the processes that hold a shard, this process's place among them, and how many they are.
Replicas: TypeAlias = tuple[int, int, int]
ALONE: Replicas = (0, 0, 1)

# The numbers only have to tell the groups apart within this process.
_groups: dict[tuple[int, ...], int] = {}


def borrow(
    leaves: list[Leaf], members: list[int] | None = None, casts: Mapping[Path, str] | None = None
) -> _core.Tree:
    """`members` are the processes that save, if not all do. `casts` has other dtypes to store leaves in."""
    tree, copies = _core.Tree(), HostCopies()
    for leaf in leaves:
        kind = type_of(leaf)
        if cast := casts and casts.get(leaf.path):
            kind = kind._replace(dtype=cast)
        elif kind.dtype == "uint4" and "qvalue" in leaf.path[-2:]:
            # This is qwix's nf4. Orbax cannot open a checkpoint that has a uint4, and the bytes are equal.
            kind = kind._replace(dtype="uint8")
        tree.add_leaf(leaf.path, *kind)
        if is_abstract(leaf.value):
            raise Error(f"{name_of(leaf.path)} is abstract: it has a shape and no values")
        if isinstance(leaf.value, np.ma.MaskedArray):
            raise Error(f"{name_of(leaf.path)} is a masked array: save its data and its mask apart")
        if is_jax(leaf.value):
            _borrow_shards(tree, leaf, kind.kind == "key", copies, tuple(members or ()), cast or "")
        elif kind.dtype:
            _borrow_on_host(tree, np.asarray(leaf.value) if kind.kind == "scalar" else leaf.value, cast or "")
    return tree


def _start_reading(array: Any, origin: Shape, shape: Shape) -> Wait:
    return lambda: own_copy(np.asarray(array[slices_of(origin, shape)]))


def _start_casting(array: Any, dtype: str, origin: Shape, shape: Shape) -> Wait:
    """The copy begins only when it is awaited, so that the host holds few of them in the wider dtype."""

    def wait() -> Any:
        start = HostCopies().start if is_jax(array) else _start_reading
        return own_copy(start(array, origin, shape)().view(array.dtype.name).astype(dtype))

    return wait


def _borrow_on_host(tree: _core.Tree, array: Any, cast: str) -> None:
    data: Any = (
        functools.partial(_start_casting, array, cast) if cast else functools.partial(_start_reading, array)
    )
    if isinstance(array, np.ndarray) and array.flags.c_contiguous and array.dtype.isnative and not cast:
        data = bytes_of(array)
    tree.set_shards(array.shape, [((0,) * len(array.shape), data, *ALONE)], "host", True, True)


def replicas_of(places: Iterable[tuple[Any, Shape]], members: tuple[int, ...]) -> dict[Any, Replicas]:
    """Finds the replicas of this process's shards, by device. `places` has the origin of every device's."""
    holders: dict[Shape, set[int]] = {}
    own = {}
    for device, origin in places:
        if not members or device.process_index in members:
            holders.setdefault(origin, set()).add(device.process_index)
        if device.process_index == device.client.process_index():
            own[device] = origin
    groups = {device: tuple(sorted(holders[origin])) for device, origin in own.items()}
    return {
        device: (_groups.setdefault(group, len(_groups)), group.index(device.process_index), len(group))
        for device, group in groups.items()
    }


@functools.lru_cache(maxsize=256)
def _replicas_under(sharding: Any, rank: int, members: tuple[int, ...]) -> dict[Any, Replicas] | None:
    """Returns None if one process has all the devices. Any shape that the sharding divides has the same."""
    if len({device.process_index for device in sharding.device_set}) == 1:
        return None
    indices = sharding.devices_indices_map((len(sharding.device_set),) * rank)
    return replicas_of(((device, origin_of(index)) for device, index in indices.items()), members)


def _borrow_shards(
    tree: _core.Tree, leaf: Leaf, is_key: bool, copies: HostCopies, members: tuple[int, ...], cast: str
) -> None:
    import jax

    if isinstance(leaf.value, jax.core.Tracer):
        raise Error(f"{name_of(leaf.path)} has no values yet: save outside jax.jit")
    if leaf.value.is_deleted():
        raise Error(f"{name_of(leaf.path)} was deleted, or donated to a jitted function")
    array = jax.random.key_data(leaf.value) if is_key else leaf.value
    shards = {origin_of(shard.index): shard for shard in array.addressable_shards}
    # XLA does not reuse a donated buffer while NumPy has a view of it, so on the CPU the view is a snapshot.
    is_shared = not cast and all(_devices.shares_host_memory(shard.device) for shard in shards.values())
    replicas = _replicas_under(array.sharding, array.ndim, members)

    def data_of(shard: Any) -> Any:
        if cast:
            return functools.partial(_start_casting, shard, cast)
        return bytes_of(np.asarray(shard)) if is_shared else functools.partial(copies.start, shard)

    tree.set_shards(
        array.sharding.shard_shape(array.shape),
        [
            (
                origin,
                data_of(shard.data),
                *(replicas[shard.device] if replicas else ALONE),
            )
            for origin, shard in shards.items()
        ],
        "device" if replicas is None else "global",
        not is_shared,
        is_shared or not any(is_offloaded(shard.data) for shard in shards.values()),
    )
