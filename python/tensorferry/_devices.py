"""Moves shards between JAX's devices and the host, a window at a time where that is a copy."""

import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._arrays import Shape, bytes_of
from tensorferry._errors import Error
from tensorferry._tree import is_abstract, is_jax


def shares_host_memory(device: Any) -> bool:
    """With TENSORFERRY_FORCE_DEVICE_COPIES=1 none does, so that a CPU rehearses an accelerator's path."""
    return device.platform == "cpu" and os.environ.get("TENSORFERRY_FORCE_DEVICE_COPIES", "") in ("", "0")


def single_device_sharding(device: Any, memory_kind: str | None = None) -> Any:
    import jax

    # JAX 0.12.1 deprecates the class for a function that earlier releases lack.
    names = vars(jax.sharding)
    make = names.get("make_single_device_sharding") or names["SingleDeviceSharding"]
    return make(device, memory_kind=memory_kind)


def sharding_of(like: Any) -> Any:
    """Returns None if the target does not pin a device, so that a jitted function may move the array."""
    if not is_jax(like):
        return None
    jax, sharding = sys.modules["jax"], like.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = jax.sharding.get_mesh()
        if sharding.mesh.empty:
            return None
        if mesh.empty:
            raise Error("the target is sharded over an abstract mesh: restore it inside jax.set_mesh(mesh)")
        return jax.sharding.NamedSharding(mesh, sharding.spec)
    return sharding if is_abstract(like) or like.committed else None


@contextlib.contextmanager
def outside_mesh() -> Iterator[None]:
    """Leaves the caller's `jax.set_mesh`, under which JAX refuses to compute on a single device."""
    jax = sys.modules.get("jax")
    with jax.set_mesh(None) if jax and not jax.sharding.get_mesh().empty else contextlib.nullcontext():
        yield


def fetcher(shard: Any) -> Callable[[Shape, Shape], NDArray[np.uint8]]:
    """Copies boxes of a single-device array to the host. JAX would keep a host copy of the array itself."""
    import jax

    @outside_mesh()
    def fetch(origin: Shape, shape: Shape) -> NDArray[np.uint8]:
        piece = jax.numpy.copy(shard) if shape == shard.shape else jax.lax.dynamic_slice(shard, origin, shape)
        return bytes_of(np.asarray(piece))

    return fetch


def windows(shape: Shape, elements: int) -> Iterator[tuple[Shape, Shape]]:
    """Yields contiguous boxes of at most `elements` that cover `shape`."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= elements)
    inner = shape[axis + 1 :]
    rows = elements // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], rows):
            yield (*outer, start, *[0] * len(inner)), (*[1] * axis, min(rows, shape[axis] - start), *inner)


def zeros(shape: Shape, dtype: str, device: Any) -> Any:
    """Allocates on `device`. Given only `device=`, JAX would allocate on the default one and copy."""
    import jax

    with jax.default_device(device):
        return jax.numpy.zeros(shape, dtype, device=device)


@functools.cache
def _updater() -> Any:
    import jax

    return jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


def put_whole(array: NDArray[Any], device: Any, memory_kind: str | None) -> Any:
    import jax

    place = device and single_device_sharding(device, memory_kind)
    return jax.device_put(array, place, may_alias=False).block_until_ready()


def put_window(shard: Any, window: NDArray[Any], origin: Shape) -> Any:
    """Writes `window` into `shard` in place on its device, and returns the result."""
    import jax

    device = shard.sharding if shard.committed else None
    return _updater()(shard, jax.device_put(window, device, may_alias=False), origin).block_until_ready()
