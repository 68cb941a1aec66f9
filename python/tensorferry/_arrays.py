"""Classifies the values of leaves, and makes NumPy buffers for the extension."""

import functools
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401  Gives NumPy the names of bfloat16 and the narrow types.
import numpy as np
from numpy.typing import NDArray

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._tree import Leaf, Path, is_abstract, is_jax, name_of

Shape: TypeAlias = tuple[int, ...]

NUMBERS = (bool, int, float, complex)


class Type(NamedTuple):
    kind: str
    text: str = ""  # a string's value, or the PRNG implementation of a random key
    dtype: str = ""
    shape: Shape = ()


def type_of(leaf: Leaf) -> Type:
    value = leaf.value
    if leaf.empty:
        return Type(leaf.empty)
    if isinstance(value, str):
        return Type("string", value)
    if isinstance(value, (np.generic, *NUMBERS)):
        return Type("scalar", "", _name(np.asarray(value).dtype))
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        raise Error(f"{name_of(leaf.path)} is a {type(value).__name__}, not an array, a number or a string")
    dtype = value.dtype
    if isinstance(dtype, np.dtype):
        # An abstract array may claim 64 bits that JAX, as it is configured, would silently truncate.
        if dtype.itemsize > 4 and is_abstract(value):
            dtype = sys.modules["jax"].dtypes.canonicalize_dtype(dtype)
        return _array_type(dtype, tuple(value.shape))
    if not is_jax(value):
        raise Error(f"{name_of(leaf.path)} is a {type(value).__name__}: convert it to a NumPy or JAX array")
    key = _key_type(dtype)
    return key._replace(shape=(*value.shape, *key.shape))


@functools.lru_cache(maxsize=1024)
def _array_type(dtype: np.dtype[Any], shape: Shape) -> Type:
    """Lets the many leaves of one type share one object."""
    return Type("array", "", dtype.name, shape)


@functools.cache
def _name(dtype: np.dtype[Any]) -> str:
    """Caches the name, which NumPy recomputes on every access."""
    return dtype.name


@functools.cache
def _key_type(dtype: Any) -> Type:
    """Returns the type of a typed random key. Only an array shows its PRNG, so an abstract one is traced."""
    import jax

    generator = []

    def data_of(key: Any) -> Any:
        generator.append(str(jax.random.key_impl(key)))
        return jax.random.key_data(key)

    data = jax.eval_shape(data_of, jax.ShapeDtypeStruct((), dtype))
    return Type("key", generator[0], "uint32", tuple(data.shape))


def described(leaves: Iterable[tuple[Path, Type]]) -> _core.Tree:
    """Returns a tree that has paths and types, but no data."""
    tree = _core.Tree()
    for path, kind in leaves:
        tree.add_leaf(path, *kind)
    return tree


def described_compactly(leaves: Iterable[tuple[Path, Type]]) -> _core.Tree:
    """Works like `described` in half the memory. The leaves of one type cannot be told apart in a view."""
    tree, first = _core.Tree(), dict[Type, int]()
    for index, (path, kind) in enumerate(leaves):
        if first.setdefault(kind, index) == index:
            tree.add_leaf(path, *kind)
        else:
            tree.add_leaf_like(path, first[kind])
    return tree


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Shares the memory of an array that is in C order and little-endian, and copies any other."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


def origin_of(index: tuple[slice, ...]) -> Shape:
    return tuple([part.start or 0 for part in index])


def slices_of(origin: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))
