"""Moves shards between JAX's devices and the host, a window at a time where that is a copy."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._arrays import Shape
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
        return jax.sharding.NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    return sharding if is_abstract(like) or like.committed else None


def layout_of(like: Any, sharding: Any) -> Any:
    """Returns the layout that the target's shards have on a device, or None if it is the default one."""
    if sharding is None or not isinstance(like.dtype, np.dtype):
        return None
    if not is_abstract(like) and (like.is_deleted() or not sharding.addressable_devices):
        return None
    layout = like.format.layout
    return layout if layout and layout != _default_layout(sharding, like.shape, like.dtype) else None


@functools.lru_cache(maxsize=1024)
def _default_layout(sharding: Any, shape: Shape, dtype: Any) -> Any:
    import jax
    from jax.experimental.layout import Layout

    device = next(iter(sharding.addressable_devices or sharding.device_set))
    try:
        return Layout.from_pjrt_layout(
            device.client.get_default_layout(dtype, sharding.shard_shape(shape), device)
        )
    except jax.errors.JaxRuntimeError:
        return None  # The backend does not say, so every layout is asked for.


def with_layout(sharding: Any, layout: Any) -> Any:
    """Returns the place that `jax.device_put` and `jax.jit` take for both."""
    from jax.experimental.layout import Format

    return sharding if layout is None else Format(layout, sharding)


def place_of(like: Any) -> Any:
    sharding = sharding_of(like)
    return with_layout(sharding, layout_of(like, sharding))


@contextlib.contextmanager
def outside_mesh() -> Iterator[None]:
    """Leaves the caller's `jax.set_mesh`, under which JAX refuses to compute on a single device, and the
    caller's transfer guard, which is not meant for a checkpoint's copies."""
    with contextlib.ExitStack() as stack:
        if jax := sys.modules.get("jax"):
            stack.enter_context(jax.transfer_guard("allow"))
            if not jax.sharding.get_mesh().empty:
                stack.enter_context(jax.set_mesh(None))
        yield


def bits_of(dtype: Any) -> int:
    """Returns the width of an element on a device, where types narrower than a byte are packed."""
    digits = re.search(r"\d+", np.dtype(dtype).name)
    return int(digits[0]) if digits else 8


def as_bits(array: Any) -> Any:
    """Views numbers as unsigned integers, which XLA moves unchanged. An upcast could alter a NaN."""
    import jax

    if array.dtype.kind in "bc":
        return array
    return jax.lax.bitcast_convert_type(array, np.dtype(f"uint{bits_of(array.dtype)}"))


def from_bits(bits: Any, dtype: Any) -> Any:
    import jax

    return bits if bits.dtype == dtype else jax.lax.bitcast_convert_type(bits, dtype)


def zeros(shape: Shape, dtype: str, place: Any) -> Any:
    """Allocates an array whose bits are all zero. `place` is a sharding, a format or None."""
    return _jitted(_zero_bits, place, static_argnums=(0, 1))(shape, dtype)


def put_window(shard: Any, window: NDArray[Any], origin: Shape, place: Any) -> Any:
    """Starts to write `window` into `shard`, which is at `place` and is donated, and returns the result."""
    import jax

    on_device = jax.device_put((window, np.array(origin)), place and shard.sharding)
    return _jitted(_updated, place, donate_argnums=0)(shard, *on_device)


@functools.lru_cache(maxsize=1024)
def _jitted(function: Callable[..., Any], place: Any, **options: Any) -> Any:
    import jax

    return jax.jit(function, out_shardings=place, **options)


def _zero_bits(shape: Shape, dtype: str) -> Any:
    import jax

    bits = jax.eval_shape(as_bits, jax.ShapeDtypeStruct(shape, dtype))
    return from_bits(jax.numpy.zeros(shape, bits.dtype), np.dtype(dtype))


def _updated(shard: Any, window: Any, origin: Any) -> Any:
    import jax

    return from_bits(
        jax.lax.dynamic_update_slice(as_bits(shard), as_bits(window), tuple(origin)), shard.dtype
    )
