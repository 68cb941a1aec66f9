"""Arrays that are read when they are used."""

import bisect
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorferry import _core
from tensorferry._arrays import Shape
from tensorferry._boxes import Box, Chunking, windowed
from tensorferry._windows import Window, read_windows

# A slice with steps, or an array of another dtype, is read through two windows of this size.
WINDOW_BYTES = 8 << 20


class LazyArray:
    """A stored array that is read on demand. `open` returns these.

    `np.asarray(x)` reads all of it. An index of integers and slices, such as `x[2, 10:20]`, reads only the
    chunks that it needs. `dtype`, `shape`, `ndim`, `size`, `nbytes` and `len(x)` are as in NumPy, and read
    no data.
    """

    def __init__(self, checkpoint: _core.Checkpoint, index: int, dtype: str, shape: Shape) -> None:
        self._checkpoint = checkpoint
        self._index = index
        self._dtype = np.dtype(dtype)
        self._shape = shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyArray({self.dtype.name}{list(self.shape)})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"{self} is not in memory, so it cannot be had without a copy")
        everything = [range(size) for size in self.shape]
        # NumPy has to see the values to choose the length of a string.
        is_sized = dtype is not None and np.dtype(dtype).itemsize > 0
        return np.asarray(self._read(everything, np.dtype(dtype) if is_sized else self.dtype), dtype)

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not any(part is Ellipsis for part in parts):
            parts.append(...)
        if len(parts) > self.ndim + 1:
            raise IndexError(f"too many indices for {self}")
        rest = next(i for i, part in enumerate(parts) if part is Ellipsis)
        parts[rest : rest + 1] = [slice(None)] * (self.ndim + 1 - len(parts))
        chosen: list[range] = []
        within: list[int | slice] = []
        for part, size in zip(parts, self.shape, strict=True):
            if isinstance(part, bool) or not isinstance(part, (slice, int, np.integer)):
                raise IndexError(f"{self} takes integers, slices and `...`: call np.asarray on it first")
            if isinstance(part, slice):
                indices = range(size)[part]
                direction = 1 if indices.step > 0 else -1
                chosen.append(indices[::direction])
                within.append(slice(None, None, direction))
            else:
                position = range(size)[operator.index(part)]
                chosen.append(range(position, position + 1))
                within.append(0)
        return self._read(chosen, self.dtype)[tuple(within)]

    def _read(self, chosen: list[range], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Returns the elements at the `chosen` indices of each axis, which ascend."""
        shape, resources = tuple(map(len, chosen)), _core.Resources("", 0)
        if 0 in shape:
            return np.empty(shape, dtype)
        if dtype == self.dtype and _hull(chosen).shape == shape:
            (buffer,), _ = self._checkpoint.read([(self._index, *_hull(chosen))], resources)
            return np.ndarray(shape, dtype, buffer)
        result = np.empty(shape, dtype)
        cell, axes, _ = self._checkpoint.chunking(self._index)
        steps = tuple(slice(None, None, indices.step) for indices in chosen)

        def deliver(place: tuple[slice, ...], hull: Box, buffers: list[memoryview]) -> None:
            result[place] = np.ndarray(hull.shape, self.dtype, buffers[0])[steps]

        def windows() -> Iterator[Window]:
            elements = WINDOW_BYTES // self.dtype.itemsize
            for box, is_in_chunk in windowed(_hull(chosen), Chunking(cell, axes), elements):
                place = _chosen_in(box, chosen)
                if all(part.start < part.stop for part in place):
                    hull = _hull([indices[part] for indices, part in zip(chosen, place, strict=True)])
                    yield Window([(self._index, *hull)], is_in_chunk, functools.partial(deliver, place, hull))

        read_windows(self._checkpoint, windows, 0, resources)
        return result


def _hull(chosen: list[range]) -> Box:
    return Box(tuple(each[0] for each in chosen), tuple(each[-1] + 1 - each[0] for each in chosen))


def _chosen_in(box: Box, chosen: list[range]) -> tuple[slice, ...]:
    """Returns which of the `chosen` indices of each axis lie in `box`."""
    return tuple(
        slice(bisect.bisect_left(indices, start), bisect.bisect_left(indices, start + size))
        for indices, start, size in zip(chosen, *box, strict=True)
    )
