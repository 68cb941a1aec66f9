"""Completes a block of bytes in host memory, of which each process has a part, by a collective.

It goes through one device of each process, so it does not depend on the mesh that the bytes came from.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _devices


@_devices.outside_mesh()
def prepare_combining(members: tuple[int, ...], block: NDArray[np.uint8]) -> Callable[[], None]:
    """Does all that may fail in one process alone. The result fills in the bytes that are zero in `block`.

    `members` are the processes that take part, if not all do.
    """
    import jax

    sharding = _over_processes(jax.devices()[0].client, members)
    (device,) = sharding.addressable_devices
    shape = (len(sharding.device_set) * len(block),)
    program = _largest_bytes(sharding, shape)
    own = jax.device_put(block, device, may_alias=False).block_until_ready()
    side_by_side = jax.make_array_from_single_device_arrays(shape, sharding, [own])

    @_devices.outside_mesh()
    def combine() -> None:
        block[:] = jax.device_get(program(side_by_side).addressable_data(0))

    return combine


@functools.lru_cache(maxsize=16)
def _over_processes(client: Any, members: tuple[int, ...]) -> Any:
    import jax

    first = {device.process_index: device for device in reversed(client.devices())}
    mesh = jax.sharding.Mesh(np.array([first[index] for index in members or sorted(first)]), "process")
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("process"))


@functools.lru_cache(maxsize=256)
def _largest_bytes(sharding: Any, shape: tuple[int]) -> Any:
    import jax

    largest = functools.partial(jax.lax.pmax, axis_name="process")
    mapped = jax.shard_map(
        largest, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False
    )
    like = jax.ShapeDtypeStruct(shape, np.uint8, sharding=sharding)
    return jax.jit(mapped, donate_argnums=0).lower(like).compile()
