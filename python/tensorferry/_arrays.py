"""What kind of value a leaf is, and NumPy buffers for the extension."""

import math
import sys
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401  Gives NumPy the names of bfloat16 and the narrow types.
import numpy as np
from numpy.typing import NDArray

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._tree import Leaf, name_of

Shape: TypeAlias = tuple[int, ...]

NUMBERS = (bool, int, float, complex)
# XLA takes a buffer over without a copy only if it starts on a cache line.
ALIGNMENT = 64
# A counter that is kept must not keep a block alive.
SMALL_BYTES = 64 * 2**10


class Type(NamedTuple):
    kind: str
    text: str = ""  # a string's value, or the generator of a random key
    dtype: str = ""
    shape: Shape = ()


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_abstract(value: Any) -> bool:
    return is_jax(value) and not isinstance(value, sys.modules["jax"].Array)


def type_of(leaf: Leaf) -> Type:
    value = leaf.value
    if leaf.empty:
        return Type(leaf.empty)
    if isinstance(value, str):
        return Type("string", value)
    if isinstance(value, (np.generic, *NUMBERS)):
        return Type("scalar", "", np.asarray(value).dtype.name)
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise Error(f"{name_of(leaf.path)} is a {type(value).__name__}, not an array, a number or a string")
    if isinstance(value.dtype, np.dtype):
        # An abstract array may claim 64 bits that JAX, as it is configured, would drop in silence.
        dtype = value.dtype
        if is_abstract(value):
            dtype = sys.modules["jax"].dtypes.canonicalize_dtype(dtype)
        return Type("array", "", dtype.name, tuple(value.shape))
    if not is_jax(value):
        raise Error(f"{name_of(leaf.path)} is a {type(value).__name__}: convert it to a NumPy or JAX array")
    import jax

    # A typed random key. Only an array tells its generator, so an abstract one is traced.
    generator = []

    def data_of(key: Any) -> Any:
        generator.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    data = jax.eval_shape(data_of, jax.ShapeDtypeStruct(value.shape, value.dtype))
    return Type("key", generator[0], "uint32", tuple(data.shape))


def describe(tree: _core.Tree, leaf: Leaf) -> Type:
    """Adds the leaf to `tree`, without its data."""
    kind = type_of(leaf)
    tree.add_leaf(leaf.path, kind.kind, kind.text)
    if kind.dtype:
        tree.set_type(kind.dtype, kind.shape)
    return kind


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Shares the memory of an array that is in C order and little-endian, and copies any other."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


class Pool:
    """Cuts arrays out of blocks. NumPy asks for huge pages only from 4 MiB on, and without them the page
    faults cost more than the reading. A block lives as long as any of its arrays."""

    def __init__(self, block_bytes: int = 0) -> None:
        self._block_bytes = block_bytes
        self._unused = np.empty(0, np.uint8)

    def allocate(self, shape: Shape, dtype: str) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        is_alone = size < SMALL_BYTES or size > self._block_bytes // 2
        if not is_alone and size + ALIGNMENT > self._unused.size:
            self._unused = np.empty(self._block_bytes, np.uint8)
        memory = np.empty(size + ALIGNMENT, np.uint8) if is_alone else self._unused
        start = -memory.__array_interface__["data"][0] % ALIGNMENT
        if not is_alone:
            self._unused = memory[start + size :]
        return memory[start : start + size].view(dtype).reshape(shape)


def origin_of(index: tuple[slice, ...]) -> Shape:
    return tuple(part.start or 0 for part in index)


def slices_of(origin: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))
