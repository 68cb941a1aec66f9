"""Cuts and joins boxes of an array along the borders of its stored chunks."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorferry._arrays import Shape


class Box(NamedTuple):
    origin: Shape
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def clipped(self, axis: int, start: int, stop: int) -> "Box":
        """Returns the part whose indices on `axis` are in [start, stop)."""
        start, stop = max(start, self.origin[axis]), min(stop, self.origin[axis] + self.shape[axis])
        return Box(_replaced(self.origin, axis, start), _replaced(self.shape, axis, max(stop - start, 0)))

    def overlap(self, other: "Box") -> "Box":
        box = self
        for axis, (start, size) in enumerate(zip(*other, strict=True)):
            box = box.clipped(axis, start, start + size)
        return box


class Chunking(NamedTuple):
    """How an array is stored."""

    cell: Shape | None  # the shape of the chunks that are read whole, or None if any part can be read alone
    axes: Shape  # from the outermost in storage to the innermost


def _replaced(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


def _span(box: Box, cell: Shape, axis: int) -> int:
    return (box.origin[axis] + box.shape[axis] - 1) // cell[axis] - box.origin[axis] // cell[axis] + 1


def _rows(box: Box, cell: Shape, axis: int, start: int, stop: int) -> Box:
    """Returns the part of `box` in its cells [start, stop) of `axis`."""
    first = box.origin[axis] // cell[axis]
    return box.clipped(axis, (first + start) * cell[axis], (first + stop) * cell[axis])


def cell_count(box: Box, cell: Shape) -> int:
    """Returns how many cells of a grid that starts at the array's origin `box` touches."""
    return math.prod(_span(box, cell, axis) for axis in range(len(cell))) if box.size else 0


def run_of_cells(box: Box, cell: Shape, axes: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yields the few boxes that make up the cells [start, stop) of `box`, counted in the order of `axes`."""
    if start >= stop:
        return
    count = cell_count(box, cell)
    if stop - start == count:
        yield box
        return
    each = count // _span(box, cell, axes[0])
    while start < stop:
        row, within = divmod(start, each)
        rows = 1 if within else max((stop - start) // each, 1)
        part = _rows(box, cell, axes[0], row, row + rows)
        yield from run_of_cells(part, cell, axes[1:], within, min(stop - row * each, rows * each))
        start = (row + rows) * each


def blocks(box: Box, chunking: Chunking, elements: int) -> Iterator[Box]:
    """Cuts `box`, in the order of storage, into boxes of at most `elements` that share no chunk.

    The part that lies in one chunk is never cut, and so may be larger.
    """
    cell = chunking.cell or (1,) * len(box.shape)
    axis = next((axis for axis in chunking.axes if _span(box, cell, axis) > 1), None)
    if box.size <= elements or axis is None:
        yield box
        return
    span = _span(box, cell, axis)
    most = max(elements // (box.size // box.shape[axis] * cell[axis]), 1)
    rows = math.ceil(span / math.ceil(span / most))
    for row in range(0, span, rows):
        yield from blocks(_rows(box, cell, axis, row, row + rows), chunking, elements)


def slabs(shape: Shape, elements: int) -> Iterator[Box]:
    """Cuts an array in C order into contiguous boxes of at most `elements`. The first is the largest."""
    return blocks(Box((0,) * len(shape), shape), Chunking(None, tuple(range(len(shape)))), elements)


def windowed(box: Box, chunking: Chunking, elements: int) -> Iterator[tuple[Box, bool]]:
    """Yields boxes of at most `elements`, and whether each is a part of a chunk that is larger than that."""
    for block in blocks(box, chunking, elements):
        for part in blocks(block, Chunking(None, chunking.axes), elements):
            yield part, block.size > elements


def joined(origins: Iterable[Shape], shape: Shape, chunking: Chunking) -> list[Box]:
    """Joins the shards at `origins` where they touch, unless storage has one wholly after the other."""
    boxes = [Box(origin, shape) for origin in sorted(origins)]
    for axis in reversed(chunking.axes) if len(boxes) > 1 and 0 not in shape else ():
        if axis == chunking.axes[0] and (chunking.cell is None or shape[axis] % chunking.cell[axis] == 0):
            break
        by_end: dict[tuple[Shape, Shape], Box] = {}
        for box in boxes:
            face, end = _replaced(box.shape, axis, 0), box.origin[axis] + box.shape[axis]
            origin = by_end.pop((box.origin, face), box).origin
            longer = Box(origin, _replaced(face, axis, end - origin[axis]))
            by_end[_replaced(origin, axis, end), face] = longer
        boxes = sorted(by_end.values())
    return boxes
