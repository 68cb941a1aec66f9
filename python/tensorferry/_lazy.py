"""Arrays that are read when they are used."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorferry import _core
from tensorferry._arrays import Shape


class LazyArray:
    """A stored array. `np.asarray(x)` reads all of it, and `x[2, 10:20]` only what that needs."""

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
        return np.asarray(self._read((0,) * self.ndim, self.shape), dtype)

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not any(part is Ellipsis for part in parts):
            parts.append(...)
        if len(parts) > self.ndim + 1:
            raise IndexError(f"too many indices for {self}")
        rest = next(i for i, part in enumerate(parts) if part is Ellipsis)
        parts[rest : rest + 1] = [slice(None)] * (self.ndim + 1 - len(parts))
        origin, shape = [], []
        within: list[int | slice] = []
        for part, size in zip(parts, self.shape, strict=True):
            if isinstance(part, bool) or not isinstance(part, (slice, int, np.integer)):
                raise IndexError(f"{self} takes integers, slices and `...`: call np.asarray on it first")
            if isinstance(part, slice):
                chosen = range(size)[part]
                ends = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
                within.append(slice(None, None, chosen.step))
            else:
                ends = [range(size)[operator.index(part)]] * 2
                within.append(0)
            origin.append(ends[0])
            shape.append(ends[1] + 1 - ends[0])
        return self._read(tuple(origin), tuple(shape))[tuple(within)]

    def _read(self, origin: Shape, shape: Shape) -> NDArray[Any]:
        (buffer,), _ = self._checkpoint.read([(self._index, origin, shape)], _core.Resources("", 0))
        return np.ndarray(shape, self.dtype, buffer)
