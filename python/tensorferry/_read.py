"""Reads a checkpoint's leaves into NumPy arrays, or into the shards of JAX arrays."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry import _core, _devices
from tensorferry._arrays import Shape, origin_of
from tensorferry._errors import MismatchError, Routine
from tensorferry._tree import name_of


class _Request(NamedTuple):
    leaf: int
    dtype: str
    origins: Iterable[Shape]
    shape: Shape
    deliver: Callable[[dict[Shape, NDArray[Any]]], Any]  # is given each origin's box, and returns the leaf


class Reader:
    """Gathers requests, so that the engine plans for many at once."""

    def __init__(self, checkpoint: _core.Checkpoint, resources: _core.Resources) -> None:
        self.leaves = checkpoint.leaves()
        self.notes: list[str] = []
        self._checkpoint = checkpoint
        self._resources = resources
        self._window_bytes = resources.budget // 4
        self._requests: list[_Request] = []
        self._values: dict[int, Any] = {}
        self._staged_bytes = 0
        self._layout_of = functools.cache(_layout_of)

    def on_host(self, index: int, dtype: str) -> None:
        shape = self.leaves[index][4]
        self._requests.append(_Request(index, dtype, [(0,) * len(shape)], shape, _only))

    def on_devices(self, index: int, dtype: str, sharding: Any) -> None:
        """Requests a leaf on devices. With no sharding, it goes to the default device, uncommitted."""
        shape = self.leaves[index][4]
        shard_shape, holders, is_shared = self._layout_of(sharding, shape)
        if is_shared:
            deliver = functools.partial(_without_copies, shape, dtype, sharding)
            self._requests.append(_Request(index, dtype, holders, shard_shape, deliver))
            return
        shards: dict[Any, Any] = {}
        for origin, devices in holders.items():
            self._copy_shard(index, dtype, origin, shard_shape, devices, sharding, shards)
        deliver = functools.partial(_from_shards, shape, dtype, sharding, shards)
        self._requests.append(_Request(index, dtype, [], shard_shape, deliver))

    def take(self) -> dict[int, Any]:
        """Returns the leaves that were requested since the last call, keyed by index."""
        self._flush()
        values, self._values = self._values, {}
        return values

    @_devices.outside_mesh()
    def _flush(self) -> None:
        requests, self._requests, self._staged_bytes = self._requests, [], 0
        boxes = [(each.leaf, origin, each.shape) for each in requests for origin in each.origins]
        buffers, notes = self._checkpoint.read(boxes, self._resources)
        self.notes += map(Routine, notes)
        buffers.reverse()
        for index, dtype, origins, shape, deliver in requests:
            arrays = {origin: self._typed(index, dtype, shape, buffers.pop()) for origin in origins}
            self._values[index] = deliver(arrays)

    def _typed(self, index: int, dtype: str, shape: Shape, buffer: memoryview) -> NDArray[Any]:
        """The extension has already cast floats. Only counters are cast here, and their values must fit."""
        path, _, _, stored, _ = self.leaves[index]
        array: NDArray[Any] = np.ndarray(shape, stored, buffer)
        if stored == dtype:
            return array
        converted = array.astype(dtype)
        # NumPy compares an integer with a float as floats, so the way back is tried too.
        if not all(np.array_equal(each, array, True) for each in (converted, converted.astype(stored))):
            raise MismatchError(f"{name_of(path)} is {stored}, with values that {dtype} cannot hold")
        return converted

    @_devices.outside_mesh()
    def _copy_shard(
        self,
        index: int,
        dtype: str,
        origin: Shape,
        shape: Shape,
        devices: list[Any],
        sharding: Any,
        shards: dict[Any, Any],
    ) -> None:
        """Reads into `shards` through host memory, a window at a time."""
        size = np.dtype(self.leaves[index][3]).itemsize
        elements = max(self._window_bytes // size, 1)
        memory_kind = sharding and sharding.memory_kind
        # JAX cannot update an array that is offloaded to the host, so such a shard moves in one piece.
        is_offloaded = memory_kind is not None and memory_kind != devices[0].default_memory().kind
        is_whole = is_offloaded or math.prod(shape) <= elements

        def put(start: Shape, arrays: dict[Shape, NDArray[Any]]) -> None:
            for device in devices:
                shards[device] = (
                    _devices.put_whole(_only(arrays), device, memory_kind)
                    if is_whole
                    else _devices.put_window(shards[device], _only(arrays), start)
                )

        if not is_whole:
            shards.update({device: _devices.zeros(shape, dtype, device) for device in devices})
        for start, box in [((0,) * len(shape), shape)] if is_whole else _devices.windows(shape, elements):
            if self._staged_bytes + math.prod(box) * size > self._window_bytes:
                self._flush()
            self._staged_bytes += math.prod(box) * size
            place = tuple(map(operator.add, origin, start))
            self._requests.append(_Request(index, dtype, [place], box, functools.partial(put, start)))


def _layout_of(sharding: Any, shape: Shape) -> tuple[Shape, dict[Shape, list[Any]], bool]:
    """Returns the shard shape, the local devices by shard origin, and whether they share host memory."""
    import jax

    if sharding is None:
        return shape, {(0,) * len(shape): [None]}, _devices.shares_host_memory(jax.local_devices()[0])
    holders: dict[Shape, list[Any]] = {}
    for device, slices in sharding.addressable_devices_indices_map(shape).items():
        holders.setdefault(origin_of(slices), []).append(device)
    return sharding.shard_shape(shape), holders, _devices.shares_host_memory(next(iter(sharding.device_set)))


def _only(arrays: dict[Shape, NDArray[Any]]) -> NDArray[Any]:
    (array,) = arrays.values()
    return array


def _without_copies(shape: Shape, dtype: str, sharding: Any, arrays: dict[Shape, NDArray[Any]]) -> Any:
    import jax

    if sharding is None:
        return jax.device_put(_only(arrays), may_alias=True)
    # JAX is slow to check a dtype, and only a process that has no shard has to name one.
    named = None if arrays else dtype
    return jax.make_array_from_callback(shape, sharding, lambda slices: arrays[origin_of(slices)], named)


def _from_shards(shape: Shape, dtype: str, sharding: Any, shards: dict[Any, Any], _: object) -> Any:
    import jax

    if sharding is None:
        return shards[None]
    return jax.make_array_from_single_device_arrays(shape, sharding, list(shards.values()), dtype=dtype)
