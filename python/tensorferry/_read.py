"""Reads a checkpoint's leaves into NumPy arrays, or into the shards of JAX arrays.

What has to be copied after it is read goes through windows, which are cut so that no chunk is read twice.
"""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry import _core, _devices
from tensorferry._arrays import Shape, Type
from tensorferry._assembly import DeviceAssembly, DevicePlacement, HostAssembly, Placement
from tensorferry._boxes import Box, Chunking, joined, windowed
from tensorferry._errors import MismatchError, Routine
from tensorferry._exchange import Division, Incomplete, digest_of, replicas_of
from tensorferry._replicas import ReplicatedArray, boxes_to_read
from tensorferry._tree import name_of
from tensorferry._windows import Window, read_windows

# The engine's plan takes memory for each box.
MOST_BOXES = 4096
# Small leaves of one type go in groups of up to this many elements, which saves time and memory for each.
SMALL_GROUP_ELEMENTS = 1024
CHECKED_AT_ONCE = 1 << 16


@dataclass(slots=True)
class _Group:
    """Leaves that are read together, since they share their chunks as stacked layers do, or are small."""

    leaves: list[int]
    placement: Placement
    chunking: Chunking
    boxes: list[Box]  # what this process reads of each leaf
    division: Division | None = None  # is set if the other replicas read the rest


class _Step(NamedTuple):
    """The part of a group that is read in one window."""

    group: _Group
    pieces: list[tuple[Shape, Box]]  # each lies in one shard, and comes with that shard's origin
    staged_bytes: int
    is_first: bool = True
    is_last: bool = True
    is_streamed: bool = False  # it is a part of one chunk, which stays open for the next step


class Reader:
    """Gathers requests, and reads nothing before `take`.

    With `shares`, an array that several processes hold may come back as an `Incomplete`. All those processes
    then request the same arrays, and name the same `source`.
    """

    def __init__(
        self,
        checkpoint: _core.Checkpoint,
        resources: _core.Resources,
        shares: bool = False,
        source: str = "",
    ) -> None:
        # The paths are left out, so that the leaves of one type share one object.
        shared = functools.cache(Type)
        self.types = [shared(*leaf[1:]) for leaf in checkpoint.leaves()]
        self.notes: list[str] = []
        self._checkpoint, self._resources, self._shares = checkpoint, resources, shares
        self._source = source
        self._window_bytes = resources.budget // 4
        self._requests: dict[int, Placement] = {}
        self._on_host = functools.cache(Placement)
        self._on_devices = functools.cache(DevicePlacement)

    def on_host(self, index: int, dtype: str) -> None:
        self._requests[index] = self._on_host(self.types[index].shape, dtype)

    def on_devices(self, index: int, dtype: str, sharding: Any, layout: Any = None) -> None:
        """Requests a leaf on devices. With no sharding, it goes to the default device, uncommitted."""
        self._requests[index] = self._on_devices(self.types[index].shape, dtype, sharding, layout)

    def take(self) -> dict[int, Any]:
        """Returns the leaves that were requested since the last call, keyed by index."""
        requests, self._requests = self._requests, {}
        return self._take(requests, self._shares)

    def _take(self, requests: dict[int, Placement], shares: bool) -> dict[int, Any]:
        groups = self._grouped(requests)
        if shares:
            self._divide(groups)
        self._checkpoint.require_held(
            (leaf, *box) for group in groups for leaf in group.leaves for box in group.boxes
        )
        return self._read(groups)

    def _grouped(self, requests: dict[int, Placement]) -> list[_Group]:
        @functools.cache
        def plan(placement: Placement, cell: Shape | None, axes: Shape) -> tuple[Chunking, list[Box]]:
            chunking = Chunking(cell, axes)
            return chunking, joined(placement.holders, placement.shard_shape, chunking)

        groups: list[_Group] = []
        open_groups: dict[object, _Group] = {}
        for index, placement in requests.items():
            cell, axes, first_chunk = self._checkpoint.chunking(index)
            key = first_chunk, placement, cell, axes
            if (group := open_groups.get(key)) is None:
                groups.append(group := _Group([], placement, *plan(placement, cell, axes)))
            group.leaves.append(index)
            if first_chunk or (len(group.leaves) + 1) * math.prod(placement.shape) <= SMALL_GROUP_ELEMENTS:
                open_groups[key] = group
            else:
                open_groups.pop(key, None)
        return groups

    def _divide(self, groups: list[_Group]) -> None:
        """Leaves the groups that other processes hold too with only this process's share of their boxes."""
        replicated, arrays, description = [], [], []
        for group in groups:
            where = group.placement
            if isinstance(where, DevicePlacement) and (replicas := replicas_of(where.sharding, where.shape)):
                replicated.append(group)
                arrays.append(
                    ReplicatedArray(where.shape, self._stored_bytes(group), group.chunking, replicas.shards)
                )
                description.append((group.leaves, where.dtype, arrays[-1][:3], replicas.digest))
        if not arrays:
            return
        import jax

        leaves = self._checkpoint.leaves()
        paths = [leaves[index][0] for group in replicated for index in group.leaves]
        shares = zip(replicated, boxes_to_read(arrays, jax.process_index()), strict=True)
        divided = [(group, boxes) for group, boxes in shares if boxes is not None]
        requests = {index: group.placement for group, _ in divided for index in group.leaves}
        division = Division(
            digest_of((description, paths, self._source)), functools.partial(self._take, requests, False)
        )
        for group, boxes in divided:
            group.boxes, group.division = boxes, division

    @_devices.outside_mesh()
    def _read(self, groups: list[_Group]) -> dict[int, Any]:
        delivery = _Delivery(self._checkpoint, self.types)

        def windows() -> Iterator[Window]:
            delivery.clear()
            for steps in self._packed(step for group in groups for step in self._steps(group)):
                boxes = [
                    (leaf, *box) for step in steps for leaf in step.group.leaves for _, box in step.pieces
                ]
                yield Window(boxes, steps[0].is_streamed, functools.partial(delivery.add, steps))

        reserved = 0 if all(map(self._is_read_in_place, groups)) else 2 * self._window_bytes
        self.notes += map(Routine, read_windows(self._checkpoint, windows, reserved, self._resources))
        return delivery.values

    def _packed(self, steps: Iterable[_Step]) -> Iterator[list[_Step]]:
        """The first window is half full, so that two which are downloaded at once do not end together."""
        window: list[_Step] = []
        staged, boxes = self._window_bytes // 2, 0
        for step in steps:
            is_full = staged + step.staged_bytes > self._window_bytes or boxes >= MOST_BOXES
            if window and (is_full or step.is_streamed or window[0].is_streamed):
                yield window
                window, staged, boxes = [], 0, 0
            window.append(step)
            staged += step.staged_bytes
            boxes += len(step.pieces) * len(step.group.leaves)
        if window:
            yield window

    def _steps(self, group: _Group) -> Iterator[_Step]:
        placement = group.placement
        if self._is_read_in_place(group):
            yield _Step(
                group, [(origin, Box(origin, placement.shard_shape)) for origin in placement.holders], 0
            )
            return
        converted = np.dtype(placement.dtype).itemsize * len(group.leaves)
        element_bytes = self._stored_bytes(group) + converted * self._is_cast(group)
        pieces = _in_shards(group.boxes, placement)
        # A step that has all the pieces puts them together on the host, so that nothing is compiled for them.
        with_gaps = {shard for shard, box in pieces if box.shape != placement.shard_shape}
        staged = sum(box.size for _, box in pieces) * element_bytes
        staged += len(with_gaps) * math.prod(placement.shard_shape) * converted
        if staged <= self._window_bytes:
            yield _Step(group, pieces, staged)
            return
        elements = max(self._window_bytes // 2 // element_bytes, 1)
        parts = (part for box in group.boxes for part in windowed(box, group.chunking, elements))
        for number, (part, is_streamed) in enumerate(parts):
            pieces = _in_shards([part], placement)
            yield _Step(group, pieces, part.size * element_bytes, number == 0, False, is_streamed)
        yield _Step(group, [], 0, is_first=False)

    def _is_read_in_place(self, group: _Group) -> bool:
        return group.placement.adopts and group.division is None and not self._is_cast(group)

    def _is_cast(self, group: _Group) -> bool:
        return any(self.types[index].dtype != group.placement.dtype for index in group.leaves)

    def _stored_bytes(self, group: _Group) -> int:
        """Returns the bytes that are read for one element of all the group's leaves."""
        return sum(np.dtype(self.types[index].dtype).itemsize for index in group.leaves)


def _in_shards(boxes: list[Box], placement: Placement) -> list[tuple[Shape, Box]]:
    shards = [Box(origin, placement.shard_shape) for origin in placement.holders]
    overlaps = [(shard.origin, box.overlap(shard)) for box in boxes for shard in shards]
    return [(origin, box) for origin, box in overlaps if box.size or not math.prod(placement.shape)]


class _Delivery:
    """Takes the windows as they have been read, and builds the leaves' values."""

    def __init__(self, checkpoint: _core.Checkpoint, types: list[Type]) -> None:
        self.values: dict[int, Any] = {}
        self._checkpoint, self._types = checkpoint, types
        self._unfinished: dict[int, HostAssembly | DeviceAssembly] = {}

    def clear(self) -> None:
        self.values, self._unfinished = {}, {}

    def add(self, window: list[_Step], buffers: list[memoryview]) -> None:
        """Starts all the window's copies to the devices, and then waits for them."""
        buffers.reverse()
        copying: dict[int, DeviceAssembly] = {}
        for step in window:
            for index in step.group.leaves:
                assembly = self._assemble(index, step, buffers)
                if isinstance(assembly, DeviceAssembly):
                    copying[index] = assembly
        for assembly in copying.values():
            for shard in assembly.shards.values():
                shard.block_until_ready()

    def _assemble(self, index: int, step: _Step, buffers: list[memoryview]) -> HostAssembly | DeviceAssembly:
        group, placement = step.group, step.group.placement
        if not step.is_first:
            assembly = self._unfinished.pop(index)
        elif isinstance(placement, DevicePlacement) and not step.is_last:
            assembly = DeviceAssembly(placement)
        else:
            assembly = HostAssembly(placement)
        for shard, box in step.pieces:
            origin = tuple(map(operator.sub, box.origin, shard))
            assembly.add(shard, origin, self._typed(index, placement.dtype, box.shape, buffers.pop()))
        if not step.is_last:
            self._unfinished[index] = assembly
            return assembly
        if isinstance(assembly, HostAssembly):
            if not isinstance(placement, DevicePlacement) or (placement.adopts and group.division is None):
                self.values[index] = placement.adopted(assembly.shards)
                return assembly
            assembly = assembly.on_devices(placement)
        assert isinstance(placement, DevicePlacement)
        assembly.finish()
        if group.division:
            self.values[index] = Incomplete(group.division, index, placement, assembly.shards)
        else:
            self.values[index] = placement.assembled(assembly.shards)
        return assembly

    def _typed(self, index: int, dtype: str, shape: Shape, buffer: memoryview) -> NDArray[Any]:
        """The extension casts between the floats of up to 32 bits. What is cast here must keep its values."""
        stored = self._types[index].dtype
        array: NDArray[Any] = np.ndarray(shape, stored, buffer)
        if stored == dtype:
            return array
        converted = array.astype(dtype)
        for start in range(0, array.size, CHECKED_AT_ONCE):
            old, new = (each.reshape(-1)[start : start + CHECKED_AT_ONCE] for each in (array, converted))
            # NumPy compares an integer with a float as floats, so the way back is tried too.
            if not all(np.array_equal(each, old, True) for each in (new, new.astype(stored))):
                name = name_of(self._checkpoint.leaves()[index][0])
                raise MismatchError(f"{name} is {stored}, with values that {dtype} cannot hold")
        return converted
