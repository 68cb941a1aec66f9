"""Copies the shards of a save from their devices to the host."""

import contextlib
import functools
import mmap
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorferry import _devices
from tensorferry._arrays import Shape, bytes_of, slices_of

Wait: TypeAlias = Callable[[], NDArray[np.uint8]]

MAPPED_FROM_BYTES = 1 << 20


class HostCopies:
    """The copies of one save. Those that are asked for in a row start together, when the first is awaited.

    The extension asks from one thread at a time, and awaits from several.
    """

    def __init__(self) -> None:
        self._unstarted: list[list[Any]] = []
        self._starting = threading.Lock()

    def start(self, shard: Any, origin: Shape, shape: Shape) -> Wait:
        """Begins to copy a box of a single-device array. An offloaded one is only ever asked for whole."""
        if is_offloaded(shard) or (shape != shard.shape and _is_host(shard.device)):
            return lambda: own_copy(np.asarray(_uncached(shard))[slices_of(origin, shape)])
        slot = [shard]
        if shape != shard.shape:
            with _devices.outside_mesh():
                slot = [_slicer()(shard, np.array(origin), shape)]
        self._unstarted.append(slot)
        return functools.partial(self._wait, slot)

    @_devices.outside_mesh()
    def _wait(self, slot: list[Any]) -> NDArray[np.uint8]:
        with self._starting:
            if self._unstarted:
                slots, self._unstarted = self._unstarted, []
                for each, copy in zip(slots, _started([each[0] for each in slots]), strict=True):
                    each[0] = copy
        array = slot.pop()
        return own_copy(np.asarray(array)) if _is_host(array.device) else bytes_of(np.asarray(array))


def own_copy(view: Any) -> NDArray[np.uint8]:
    """NumPy may have only a view of an array in host memory, and JAX cannot donate one that has a view.

    A large copy gets pages of its own, since the allocator would keep freed ones for each thread.
    """
    if view.nbytes < MAPPED_FROM_BYTES:
        return bytes_of(np.array(view, order="C"))
    pages = mmap.mmap(-1, view.nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    np.ndarray(view.shape, view.dtype.newbyteorder("<"), pages)[...] = view
    return np.frombuffer(pages, np.uint8)


def _is_host(device: Any) -> bool:
    """Returns whether `device` is a CPU, whose arrays are copied only when device copies are forced."""
    return bool(device.platform == "cpu")


def is_offloaded(shard: Any) -> bool:
    """JAX may hang if it computes on an array in the host's memory, so such a shard is never cut."""
    return shard.sharding.memory_kind not in (None, _own_memory(shard.device))


@functools.cache
def _own_memory(device: Any) -> str:
    return str(device.default_memory().kind)


@functools.cache
def _pinned(device: Any) -> Any:
    """A GPU copies fastest into pinned memory. Elsewhere this is None, for `copy_to_host_async`."""
    is_gpu = device.platform == "gpu" and any(
        each.kind == "pinned_host" for each in device.addressable_memories()
    )
    return _devices.single_device_sharding(device, "pinned_host") if is_gpu else None


@_devices.outside_mesh()
def _started(arrays: list[Any]) -> list[Any]:
    """Returns arrays that NumPy can read once their copies have arrived."""
    import jax

    places = [_pinned(array.device) for array in arrays]
    if all(places):
        return list(jax.device_put(arrays, places, may_alias=False))
    copies = [_uncached(array) for array in arrays]
    for copy in copies:
        copy.copy_to_host_async()
    return copies


def _uncached(shard: Any) -> Any:
    """Returns another array on the same buffer. JAX keeps a host copy for as long as its array lives."""
    import jax

    return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


@functools.cache
def _slicer() -> Any:
    import jax

    return jax.jit(lambda shard, origin, shape: jax.lax.dynamic_slice(shard, origin, shape), static_argnums=2)
