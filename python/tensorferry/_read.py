"""Reads a checkpoint's leaves into NumPy arrays, or into the shards of JAX arrays."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _core, _devices
from tensorferry._arrays import Pool, Shape, bytes_of, origin_of
from tensorferry._errors import MismatchError
from tensorferry._tree import name_of

# The shards of a state are mostly freed together, by the first step that donates them.
BLOCK_BYTES = 32 * 2**20


class Reader:
    """Gathers requests, so that the engine plans for many at once. Each method returns a function that gives
    the value once `finish` has been called."""

    def __init__(self, checkpoint: _core.Checkpoint, resources: _core.Resources) -> None:
        self.leaves = checkpoint.leaves()
        self.notes: list[str] = []
        self._checkpoint = checkpoint
        self._resources = resources
        self._window_bytes = resources.budget // 4
        self._requests: list[tuple[int, Shape, Shape, NDArray[np.uint8]]] = []
        self._deliveries: list[Callable[[], None]] = []
        self._staged_bytes = 0
        self._pool = Pool(BLOCK_BYTES)

    def on_host(self, index: int, dtype: str) -> Callable[[], NDArray[Any]]:
        shape = self.leaves[index][4]
        array = self.request(index, (0,) * len(shape), shape)
        return lambda: self._as(dtype, index, array)

    def on_devices(self, index: int, dtype: str, sharding: Any) -> Callable[[], Any]:
        """With no sharding, the array is on the default device and not committed to it."""
        import jax

        shape = self.leaves[index][4]
        shards: dict[Any, Any] = {}
        if sharding is None:
            self._fill_shard(index, dtype, (0,) * len(shape), shape, [None], None, shards)
            return lambda: shards[None]
        shard_shape = sharding.shard_shape(shape)
        holders: dict[Shape, list[Any]] = {}
        for device, slices in sharding.addressable_devices_indices_map(shape).items():
            holders.setdefault(origin_of(slices), []).append(device)
        if _devices.shares_host_memory(next(iter(sharding.device_set))):
            buffers = {origin: self.request(index, origin, shard_shape, self._pool) for origin in holders}
            # One call hands all the shards over, and none is copied.
            return lambda: jax.make_array_from_callback(
                shape, sharding, lambda slices: self._as(dtype, index, buffers[origin_of(slices)]), dtype
            )
        for origin, devices in holders.items():
            self._fill_shard(index, dtype, origin, shard_shape, devices, sharding.memory_kind, shards)
        return lambda: jax.make_array_from_single_device_arrays(
            shape, sharding, list(shards.values()), dtype=dtype
        )

    def request(self, index: int, origin: Shape, shape: Shape, pool: Pool | None = None) -> NDArray[Any]:
        array = (pool or Pool()).allocate(shape, self.leaves[index][3])
        self._requests.append((index, origin, shape, bytes_of(array)))
        return array

    @_devices.outside_mesh()
    def finish(self) -> None:
        self.notes += self._checkpoint.read(self._requests, self._resources)
        for deliver in self._deliveries:
            deliver()
        self._requests, self._deliveries, self._staged_bytes = [], [], 0

    def _as(self, dtype: str, index: int, array: NDArray[Any]) -> NDArray[Any]:
        """Between floats the extension has cast already. What is left are counters, which must fit."""
        if array.dtype == dtype:
            return array
        converted = array.astype(dtype)
        if not np.array_equal(converted, array, equal_nan=True):
            raise MismatchError(
                f"{name_of(self.leaves[index][0])} is {array.dtype}, with values that {dtype} cannot hold"
            )
        return converted

    def _stage(self, index: int, origin: Shape, shape: Shape) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(self.leaves[index][3]).itemsize
        if self._staged_bytes + size > self._window_bytes:
            self.finish()
        self._staged_bytes += size
        return self.request(index, origin, shape)

    @_devices.outside_mesh()
    def _fill_shard(
        self,
        index: int,
        dtype: str,
        origin: Shape,
        shape: Shape,
        devices: list[Any],
        memory_kind: str | None,
        shards: dict[Any, Any],
    ) -> None:
        import jax

        is_shared = _devices.shares_host_memory(devices[0] or jax.local_devices()[0])
        elements = max(self._window_bytes // np.dtype(self.leaves[index][3]).itemsize, 1)
        # JAX cannot update an array that is offloaded to the host, so such a shard moves in one piece.
        is_offloaded = memory_kind is not None and memory_kind != devices[0].default_memory().kind
        if is_shared or is_offloaded or math.prod(shape) <= elements:
            whole = (
                self.request(index, origin, shape, self._pool)
                if is_shared
                else self._stage(index, origin, shape)
            )

            def put() -> None:
                for device in devices:
                    place = device and jax.sharding.SingleDeviceSharding(device, memory_kind=memory_kind)
                    shards[device] = jax.device_put(self._as(dtype, index, whole), place, may_alias=is_shared)
                    if not is_shared:
                        shards[device].block_until_ready()

            self._deliveries.append(put)
            return

        def put_window(window: NDArray[Any], start: Shape) -> Callable[[], None]:
            return lambda: shards.update(
                {
                    each: _devices.put_window(shards[each], self._as(dtype, index, window), start)
                    for each in devices
                }
            )

        shards.update({device: _devices.zeros(shape, dtype, device) for device in devices})
        for start, size in _devices.windows(shape, elements):
            # Staging may flush, which replaces the list of deliveries, so it comes first.
            deliver = put_window(self._stage(index, tuple(map(operator.add, origin, start)), size), start)
            self._deliveries.append(deliver)
