"""Completes the arrays of which each replica has read a part, by a collective between the devices.

What a device has not read is zero, so the largest of the replicas' bit patterns is the stored one. That holds
however the reading was divided, and for every dtype.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _devices
from tensorferry._arrays import Shape, origin_of, type_of
from tensorferry._assembly import DevicePlacement
from tensorferry._boxes import slabs
from tensorferry._process_group import Channel, on_all_processes
from tensorferry._replicas import TINY_BYTES, Shards
from tensorferry._tree import Leaf, is_jax

# One program exchanges at most this much for each device, and takes a few times that in device memory.
MOST_BATCH_BYTES = 128 << 20
MOST_BATCH_ARRAYS = 256
AXES = ("shard", "replica")


class Replicas(NamedTuple):
    """A sharding under which several processes hold the same shard."""

    shards: Shards
    mesh: Any  # has a row of devices for each shard
    devices_per_process: int
    digest: str


@functools.lru_cache(maxsize=256)
def replicas_of(sharding: Any, shape: Shape) -> Replicas | None:
    """Returns None unless a shard is on the devices of several processes, and those can run collectives."""
    import jax

    if sharding is None or sharding.is_fully_addressable:
        return None
    shard_shape = sharding.shard_shape(shape)
    if math.prod(shard_shape) * len(sharding.device_set) == math.prod(shape):
        return None
    if (
        next(iter(sharding.device_set)).platform == "cpu"
        and not jax.config.jax_cpu_collectives_implementation
    ):
        return None
    rows: dict[Shape, list[Any]] = {}
    for device, slices in sharding.devices_indices_map(shape).items():
        rows.setdefault(origin_of(slices), []).append(device)
    holders = {origin: tuple(sorted({each.process_index for each in row})) for origin, row in rows.items()}
    if all(len(processes) == 1 for processes in holders.values()):
        return None
    return Replicas(
        Shards(shard_shape, holders),
        jax.sharding.Mesh(np.array(list(rows.values())), AXES),
        math.ceil(len(sharding.device_set) / len(set().union(*holders.values()))),
        digest_of([(origin, [device.id for device in row]) for origin, row in rows.items()]),
    )


def has_replicas(leaves: list[Leaf]) -> bool:
    """Returns whether the processes would divide the reading of any of a target's leaves."""
    arrays = [(type_of(leaf), _devices.sharding_of(leaf.value)) for leaf in leaves if is_jax(leaf.value)]
    replicated = [kind for kind, sharding in arrays if replicas_of(sharding, kind.shape)]
    return sum(math.prod(kind.shape) * np.dtype(kind.dtype).itemsize for kind in replicated) > TINY_BYTES


def digest_of(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


class Division(NamedTuple):
    """One division of reading among the replicas."""

    digest: str  # is equal in processes that have divided the same arrays in the same way
    read_alone: Callable[[], dict[int, Any]]  # reads those arrays in full


@dataclass
class Incomplete:
    """Stands for an array of which this process has read only its share."""

    division: Division
    index: int  # its key in what `division.read_alone` returns
    placement: DevicePlacement
    shards: dict[Any, Any]  # lacks the devices that have read nothing
    wrap: Callable[[Any], Any] = field(default=lambda array: array)  # makes the leaf's value of the array

    @property
    def replicas(self) -> Replicas:
        replicas = replicas_of(self.placement.sharding, self.placement.shape)
        assert replicas
        return replicas


def exchanged(values: dict[int, Any], channel: Channel | None, budget: int) -> dict[int, Any]:
    """Returns `values` with every `Incomplete` replaced by its array.

    All processes of `channel` call this, once they have agreed that each has read its share.
    """
    if channel is None:
        return values
    incomplete = {key: value for key, value in sorted(values.items()) if isinstance(value, Incomplete)}
    digest = digest_of([(value.division.digest, value.index) for value in incomplete.values()])
    agreed = channel.decide(f"{digest} {budget}".encode(), _agreed_budget)
    if agreed:
        arrays = _exchange(incomplete, int(agreed)) if incomplete else {}
    else:
        # The targets or the files differ between the processes, so their shares do not add up.
        with on_all_processes(channel):
            arrays = _read_alone(incomplete)
    return values | {key: incomplete[key].wrap(array) for key, array in arrays.items()}


def _agreed_budget(messages: list[bytes]) -> bytes:
    """Returns the smallest budget of all processes, or nothing if their digests differ."""
    digests, budgets = zip(*(message.split() for message in messages), strict=True)
    return min(budgets, key=int) if len(set(digests)) == 1 else b""


def _read_alone(incomplete: dict[int, Incomplete]) -> dict[int, Any]:
    for value in incomplete.values():
        value.shards.clear()
    read = functools.cache(lambda division: division.read_alone())
    return {key: read(value.division)[value.index] for key, value in incomplete.items()}


@_devices.outside_mesh()
def _exchange(incomplete: dict[int, Incomplete], budget: int) -> dict[int, Any]:
    import jax

    alike: dict[tuple[Any, str], list[int]] = {}
    for key, value in incomplete.items():
        if value.placement.devices:
            alike.setdefault((value.replicas.mesh, value.placement.dtype), []).append(key)
    for keys in alike.values():
        # On the CPU a device's memory is the host's, and a batch is there about four times over.
        limit = min(budget // 6 // incomplete[keys[0]].replicas.devices_per_process, MOST_BATCH_BYTES)
        for batch in _batches([incomplete[key] for key in keys], limit):
            _exchange_batch(batch, limit)
            jax.block_until_ready([list(value.shards.values()) for value in batch])
    return {key: value.placement.assembled(value.shards) for key, value in incomplete.items()}


def _batches(values: list[Incomplete], limit: int) -> Iterator[list[Incomplete]]:
    """Arrays of one shape come together, so that the batches of a model's layers are the same program."""
    batch: list[Incomplete] = []
    size = 0
    for value in sorted(
        values, key=lambda value: (-value.placement.shard_bytes, value.placement.shard_shape)
    ):
        if batch and (size + value.placement.shard_bytes > limit or len(batch) == MOST_BATCH_ARRAYS):
            yield batch
            batch, size = [], 0
        batch.append(value)
        size += value.placement.shard_bytes
    yield batch


def _exchange_batch(batch: list[Incomplete], limit: int) -> None:
    """Completes the `shards` of each. A shard of more than `limit` bytes comes alone, and goes in slabs."""
    mesh, first = batch[0].replicas.mesh, batch[0].placement
    layouts = tuple(value.placement.layout for value in batch)
    arrays = tuple(map(_side_by_side, batch))
    if first.shard_bytes <= limit:
        arrays = _program(mesh, layouts, None)(arrays, None)
    else:
        boxes = list(slabs(first.shard_shape, max(limit // np.dtype(first.dtype).itemsize, 1)))
        # All slabs take the first one's shape. Where one then overlaps another, the values stay as they are.
        for box in boxes:
            arrays = _program(mesh, layouts, boxes[0].shape)(arrays, np.array(box.origin))
    for value, array in zip(batch, arrays, strict=True):
        value.shards = value.placement.settled(
            {shard.device: shard.data for shard in array.addressable_shards}
        )


def _side_by_side(value: Incomplete) -> Any:
    """Returns the shards of all devices as one array, so that XLA does not take the replicas for equal."""
    import jax

    placement, mesh, shards = value.placement, value.replicas.mesh, []
    for device in placement.devices:
        shard = value.shards.pop(device, None)
        if shard is None:
            shard = placement.zeros(device)
        elif placement.is_offloaded:
            shard = jax.device_put(shard, placement.workplaces[device])
        shards.append(shard)
    rows, *rest = placement.shard_shape
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(AXES))
    return jax.make_array_from_single_device_arrays((mesh.size * rows, *rest), sharding, shards)


@functools.lru_cache(maxsize=256)
def _program(mesh: Any, layouts: tuple[Any, ...], slab_shape: Shape | None) -> Any:
    """Returns a function that takes arrays and the origin of a slab, or None, and completes them in place."""
    import jax

    def complete(shards: tuple[Any, ...], origin: Any) -> tuple[Any, ...]:
        bits = [_devices.as_bits(shard) for shard in shards]
        if slab_shape is None:
            # One collective serves all. On the CPU, processes could start several in different orders.
            merged = _merged(jax.numpy.concatenate([each.ravel() for each in bits]))
            parts = jax.numpy.split(merged, list(itertools.accumulate(each.size for each in bits[:-1])))
            bits = [part.reshape(each.shape) for part, each in zip(parts, bits, strict=True)]
        else:
            slab = _merged(jax.lax.dynamic_slice(bits[0], tuple(origin), slab_shape))
            bits = [jax.lax.dynamic_update_slice(bits[0], slab, tuple(origin))]
        return tuple(_devices.from_bits(each, shards[0].dtype) for each in bits)

    own, shared = jax.sharding.PartitionSpec(AXES), jax.sharding.PartitionSpec()
    places = tuple(_devices.with_layout(jax.sharding.NamedSharding(mesh, own), layout) for layout in layouts)
    mapped = jax.shard_map(complete, mesh=mesh, in_specs=(own, shared), out_specs=own, check_vma=False)
    return jax.jit(mapped, out_shardings=places, donate_argnums=0)


def _merged(bits: Any) -> Any:
    """Returns the largest of the replicas' values, for any dtype that `as_bits` gives."""
    import jax

    if bits.dtype.kind == "c":
        parts = _merged(jax.numpy.stack([_devices.as_bits(bits.real), _devices.as_bits(bits.imag)]))
        return jax.lax.complex(*_devices.from_bits(parts, bits.real.dtype))
    upcast = bits.astype(np.uint8) if bits.dtype.itemsize == 1 else bits
    return jax.lax.pmax(upcast, "replica").astype(bits.dtype)
