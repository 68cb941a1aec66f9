"""Puts the pieces that a restore reads together into NumPy arrays, or into the shards of JAX arrays."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _devices
from tensorferry._arrays import Shape, origin_of, slices_of

# Zeros up to this size are copied from the host, which takes less time than compiling a program for them.
MOST_COPIED_ZEROS = 16 << 20
# A NumPy array up to this size gets memory of its own, as the objects that would lend it a buffer are larger.
MOST_COPIED_BYTES = 512


class Placement:
    """Where the arrays of one shape and dtype go. This class is for NumPy arrays, which are one shard."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype, self.shard_shape = shape, dtype, shape
        # The devices of this process that hold the shard at each origin.
        self.holders: dict[Shape, list[Any]] = {(0,) * len(shape): []}
        # Whether a whole shard in host memory becomes a part of the result, with no copy.
        self.adopts = True

    def adopted(self, shards: dict[Shape, NDArray[Any]]) -> Any:
        (array,) = shards.values()
        return array.copy() if array.nbytes <= MOST_COPIED_BYTES else array


class DevicePlacement(Placement):
    """With no sharding, an array goes to the default device, and is not committed to it."""

    def __init__(self, shape: Shape, dtype: str, sharding: Any, layout: Any) -> None:
        import jax

        super().__init__(shape, dtype)
        self.sharding, self.layout = sharding, layout
        self.holders = {(0,) * len(shape): [None]}
        if sharding is not None:
            self.shard_shape, self.holders = sharding.shard_shape(shape), {}
            for device, slices in sharding.addressable_devices_indices_map(shape).items():
                self.holders.setdefault(origin_of(slices), []).append(device)
        self.devices = [device for devices in self.holders.values() for device in devices]
        self.shard_bytes = math.prod(self.shard_shape) * np.dtype(dtype).itemsize

        some = next(iter(self.devices), None) or jax.local_devices()[0]
        self.is_offloaded = sharding is not None and sharding.memory_kind not in (
            None,
            some.default_memory().kind,
        )
        is_host_memory = _devices.shares_host_memory(some) or (self.is_offloaded and some.platform == "cpu")
        self.adopts = is_host_memory and layout is None and _devices.bits_of(dtype) >= 8

    def adopted(self, shards: dict[Shape, NDArray[Any]]) -> Any:
        import jax

        if self.sharding is None:
            return jax.device_put(next(iter(shards.values())), may_alias=True)
        # JAX is slow to check a dtype, and only a process that has no shard has to name one.
        named = None if shards else self.dtype
        return jax.make_array_from_callback(
            self.shape, self.sharding, lambda slices: shards[origin_of(slices)], named
        )

    def assembled(self, shards: dict[Any, Any]) -> Any:
        """Returns the array of `shards`, which are keyed by device and are where they belong."""
        import jax

        if self.sharding is None:
            return shards[None]
        arrays = list(shards.values())
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, arrays, dtype=self.dtype)

    @functools.cached_property
    def places(self) -> dict[Any, Any]:
        """Where each device's shard belongs."""
        return self._places(self.sharding and self.sharding.memory_kind)

    @functools.cached_property
    def workplaces(self) -> dict[Any, Any]:
        """Where each device can compute on its shard, which it cannot while that is offloaded to the host."""
        return self._places(None) if self.is_offloaded else self.places

    def _places(self, memory_kind: str | None) -> dict[Any, Any]:
        return {
            device: device
            and _devices.with_layout(_devices.single_device_sharding(device, memory_kind), self.layout)
            for device in self.devices
        }

    def zeros(self, device: Any) -> Any:
        """Returns a shard at its workplace, with all bits zero."""
        import jax

        if self.shard_bytes > MOST_COPIED_ZEROS:
            return _devices.zeros(self.shard_shape, self.dtype, self.workplaces[device])
        return jax.device_put(np.zeros(self.shard_shape, self.dtype), self.workplaces[device])

    def settled(self, shards: dict[Any, Any]) -> dict[Any, Any]:
        """Starts to move `shards` from their workplaces to where they belong."""
        import jax

        return {
            device: jax.device_put(shard, self.places[device]) if self.is_offloaded else shard
            for device, shard in shards.items()
        }


class HostAssembly:
    """Builds the shards of one array in host memory. What no piece covers is zero."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.shards: dict[Shape, NDArray[Any]] = {}

    def add(self, shard: Shape, origin: Shape, piece: NDArray[Any]) -> None:
        """`shard` is the shard's origin in the array, and `origin` is the piece's in the shard."""
        shape = self._placement.shard_shape
        if piece.shape == shape:
            self.shards[shard] = piece
            return
        if shard not in self.shards:
            self.shards[shard] = np.zeros(shape, piece.dtype)
        self.shards[shard][slices_of(origin, piece.shape)] = piece

    def on_devices(self, placement: DevicePlacement) -> "DeviceAssembly":
        assembly = DeviceAssembly(placement)
        for origin, shard in self.shards.items():
            assembly.add(origin, (0,) * shard.ndim, shard)
        return assembly


class DeviceAssembly:
    """Builds the shards of one array on their devices. It starts the copies, and waits for none."""

    def __init__(self, placement: DevicePlacement) -> None:
        self._placement = placement
        self._whole: dict[Any, Any] = {}
        self._in_pieces: dict[Any, Any] = {}

    @property
    def shards(self) -> dict[Any, Any]:
        """The shard of each device that has been given a piece."""
        return self._whole | self._in_pieces

    def add(self, shard: Shape, origin: Shape, piece: NDArray[Any]) -> None:
        import jax

        placement = self._placement
        for device in placement.holders[shard]:
            if piece.shape == placement.shard_shape:
                self._whole[device] = jax.device_put(piece, placement.places[device])
                continue
            place = placement.workplaces[device]
            if device not in self._in_pieces:
                self._in_pieces[device] = _devices.zeros(placement.shard_shape, placement.dtype, place)
            self._in_pieces[device] = _devices.put_window(self._in_pieces[device], piece, origin, place)

    def finish(self) -> None:
        self._in_pieces = self._placement.settled(self._in_pieces)
