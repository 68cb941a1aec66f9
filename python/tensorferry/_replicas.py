"""Plans which process reads which part of the arrays that several processes hold. It needs no JAX.

The processes that hold the same shards are a team. A team lays its shards end to end, as they are stored,
and each member takes a few long runs of whole chunks. Every member works that out alone, from its own shards.
"""

import bisect
import functools
import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry._arrays import Shape
from tensorferry._boxes import Box, Chunking, cell_count, joined, run_of_cells

# All holders read the smallest arrays, up to this many bytes together: an exchange would take longer.
TINY_BYTES = 128 << 10
# An array of which any part can be read alone is divided in pieces of this size.
PIECE_BYTES = 64 << 10
# A member takes several runs, as the parts of a state differ in how well they are compressed.
MOST_RUNS = 16
LEAST_RUN_BYTES = 4 << 20


@dataclass(frozen=True, eq=False)
class Shards:
    """A sharding of arrays of one shape. Planning is fastest if such arrays share one object."""

    shape: Shape  # of one shard
    holders: Mapping[Shape, tuple[int, ...]]  # the sorted processes that hold the shard at each origin


class ReplicatedArray(NamedTuple):
    shape: Shape
    element_bytes: int
    chunking: Chunking
    shards: Shards


class _Region(NamedTuple):
    """A box that one team holds, and the cells into which it may be divided."""

    box: Box
    cell: Shape
    cells: int
    cell_bytes: int


@dataclass
class _Team:
    size: int
    member: int  # this process's place in it
    arrays: list[int] = field(default_factory=list)
    regions: list[_Region] = field(default_factory=list)  # one for each entry of `arrays`


def boxes_to_read(arrays: Sequence[ReplicatedArray], process: int) -> list[list[Box] | None]:
    """Returns the boxes of each array that `process` reads for its team, or None if all holders read it.

    Over all processes, the boxes cover each shard once. The shards that `process` lacks may be left out.
    """
    teams: dict[tuple[int, ...], _Team] = {}

    @functools.cache
    def regions_of(array: ReplicatedArray) -> list[tuple[_Team, _Region]]:
        origins: dict[tuple[int, ...], list[Shape]] = {}
        for origin, holders in array.shards.holders.items():
            place = bisect.bisect_left(holders, process)
            if holders[place : place + 1] == (process,):
                teams.setdefault(holders, _Team(len(holders), place))
                origins.setdefault(holders, []).append(origin)
        return [
            (teams[holders], _region(box, array))
            for holders, held in origins.items()
            for box in joined(held, array.shards.shape, array.chunking)
        ]

    tiny = _tiny(arrays)
    boxes: dict[int, list[Box]] = {index: [] for index in range(len(arrays)) if index not in tiny}
    for index in boxes:
        for team, region in regions_of(arrays[index]):
            team.arrays.append(index)
            team.regions.append(region)
    for team in teams.values():
        for number, start, stop in _runs(team):
            index, region = team.arrays[number], team.regions[number]
            boxes[index] += run_of_cells(region.box, region.cell, arrays[index].chunking.axes, start, stop)
    return [boxes.get(index) for index in range(len(arrays))]


def _tiny(arrays: Sequence[ReplicatedArray]) -> set[int]:
    sizes = np.array([math.prod(array.shape) * array.element_bytes for array in arrays], np.int64)
    order = np.argsort(sizes, kind="stable")
    scalars = {index for index, array in enumerate(arrays) if not array.shape}
    return scalars | set(order[np.cumsum(sizes[order]) <= TINY_BYTES].tolist())


def _region(box: Box, array: ReplicatedArray) -> _Region:
    if chunk := array.chunking.cell:
        return _Region(box, chunk, cell_count(box, chunk), math.prod(chunk) * array.element_bytes)
    cell, room = [1] * len(box.shape), PIECE_BYTES // array.element_bytes
    for axis in reversed(array.chunking.axes):
        size = box.shape[axis]
        cell[axis] = box.origin[axis] + size if size <= room else max(room, 1)
        room //= size
    cells = cell_count(box, tuple(cell))
    return _Region(box, tuple(cell), cells, max(box.size * array.element_bytes // cells, 1))


def _runs(team: _Team) -> Iterator[tuple[int, int, int]]:
    """Yields this member's runs, each as the number of a region and the range of its cells."""
    counts = np.array([region.cells for region in team.regions], np.int64)
    sizes = np.array([region.cell_bytes for region in team.regions], np.int64)
    share = int(counts @ sizes) // team.size + 1
    # The end of a run is rounded to a cell, so cells that are a large part of a share are dealt out first.
    is_coarse = 16 * sizes > share
    lightest = [(0, member) for member in range(team.size)]
    for number in sorted(np.flatnonzero(is_coarse).tolist(), key=lambda number: -sizes[number]):
        taken: Counter[int] = Counter()
        for _ in range(counts[number]):
            load, member = lightest[0]
            heapq.heapreplace(lightest, (load + team.regions[number].cell_bytes, member))
            taken[member] += 1
        start = sum(count for member, count in taken.items() if member < team.member)
        yield number, start, start + taken[team.member]
    loads = [load for load, _ in sorted(lightest, key=lambda entry: entry[1])]

    counts[is_coarse] = 0
    ends = np.cumsum(counts).tolist()
    for start, stop in _even_runs(counts, sizes, np.array(loads, np.int64), share, team.member):
        while start < stop:
            number = bisect.bisect_right(ends, start)
            first = ends[number] - team.regions[number].cells
            yield number, start - first, min(stop, ends[number]) - first
            start = ends[number]


def _even_runs(
    counts: NDArray[np.int64], sizes: NDArray[np.int64], loads: NDArray[np.int64], share: int, member: int
) -> Iterator[tuple[int, int]]:
    """Yields the runs that bring `member`'s load up to `share`, as ranges of all regions' cells in a row.

    In each round the members take a run in turn. What one gains or loses by rounding, its next run makes up.
    """
    first_cells, first_bytes = np.cumsum(counts) - counts, np.cumsum(counts * sizes) - counts * sizes
    rounds = min(max(share // LEAST_RUN_BYTES, 1), MOST_RUNS)
    cell = position = 0
    for done in range(1, rounds + 1):
        wanted = position + np.cumsum(np.maximum(share * done // rounds - loads, 0))
        region = np.searchsorted(first_bytes, wanted, "right") - 1
        within = np.minimum(
            (wanted - first_bytes[region] + sizes[region] // 2) // sizes[region], counts[region]
        )
        cells, positions = first_cells[region] + within, first_bytes[region] + within * sizes[region]
        yield int(cells[member - 1]) if member else cell, int(cells[member])
        loads = loads + np.diff(positions, prepend=position)
        cell, position = int(cells[-1]), int(positions[-1])
