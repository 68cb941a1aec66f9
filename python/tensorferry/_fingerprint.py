"""Fingerprints a base model by all its values, independently of its layout, sharding and format.

src/lora/fingerprint.cc computes the same sums from files.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from tensorferry import _core
from tensorferry._arrays import Shape, Type, described, slices_of
from tensorferry._boxes import slabs
from tensorferry._options import absolute, model_options
from tensorferry._tree import Leaf, Path, is_jax

HOST_SLAB_VALUES = 1 << 18


class Fingerprint:
    """Keeps two sums for each kind of weight. Values count as bfloat16, so casting to it keeps them.

    Each of `trees` is all the weights of the model, in a form in which some of them will be added.
    """

    def __init__(self, *trees: Iterable[Leaf]) -> None:
        self._terms: dict[Path, tuple[str, int, Shape, list[int]]] = {}
        for tree in trees:
            arrays = [leaf for leaf in tree if hasattr(leaf.value, "dtype")]
            types = [(leaf.path, Type("array", "", "bfloat16", tuple(leaf.value.shape))) for leaf in arrays]
            self._terms |= zip((leaf.path for leaf in arrays), _core.sum_terms(described(types)), strict=True)
        self._sums: dict[Path, tuple[Any, Any]] = {}

    def add(self, path: Path, weight: Any) -> None:
        if hasattr(weight, "dtype"):
            _, axis, layers, multipliers = self._terms[path]
            how = tuple(range(axis, axis + len(layers))), np.array(multipliers, np.uint32).reshape(layers)
            self._sums[path] = (_on_devices() if is_jax(weight) else _on_host)(weight, *how)

    def as_fields(self) -> dict[str, dict[str, str]]:
        unordered: dict[str, int] = {}
        ordered: dict[str, int] = {}
        for path, totals in self._sums.items():
            kinds = _core.weight_kind(path), self._terms[path][0]
            for sums, kind, total in zip((unordered, ordered), kinds, totals, strict=True):
                sums[kind] = sums.get(kind, 0) + int(total)
        return {
            name: {kind: f"{total % 2**32:08x}" for kind, total in sorted(sums.items())}
            for name, sums in dict(sums=unordered, ordered_sums=ordered).items()
        }


def sums_of(fields: Any, name: str) -> dict[str, str]:
    """`fields` is a stored result of `Fingerprint.as_fields()`. It comes from a file, so may be malformed."""
    sums = fields.get(name) if isinstance(fields, dict) else None
    return sums if isinstance(sums, dict) else {}


def differing_kinds(stored: Any, now: Any) -> str:
    """Names the first kinds of weights in which two fingerprints differ, or returns an empty text."""
    name = "ordered_sums" if sums_of(stored, "ordered_sums") and sums_of(now, "ordered_sums") else "sums"
    old, new = sums_of(stored, name), sums_of(now, name)
    shared = sorted(old.keys() & new.keys())
    differing = [kind for kind in shared if old[kind] != new[kind]] if shared else sorted(new)
    more = f" and {len(differing) - 4} more" if len(differing) > 4 else ""
    return ascii(", ".join(differing[:4]))[1:-1] + more if old else ""


def base_record(
    base: _core.Checkpoint | None, options: _core.ModelOptions, fingerprint: Fingerprint
) -> dict[str, Any]:
    """Returns the `base` of an adapter's record. It has a family if our recipe arranged the weights."""
    path = base and absolute(base.pinned_path)
    model = None
    if base and (base.is_safetensors or "family" in base.provenance):
        # A converted base describes itself, so the record is whole even if a named config cannot be read.
        model = _core.Model.of(base, options) or _core.Model.of(base, model_options(None, None, None))
    known = dict(family=model.family, choices=model.hidden_choices()) if model else {}
    return dict(path=path) | known | fingerprint.as_fields()


def _addends(
    numpy: Any, weight: Any, layer_axes: tuple[int, ...], multipliers: Any, first: int = 0
) -> tuple[Any, Any]:
    """Returns the addends of the unordered and of the ordered sum. Positions count from `first`."""
    golden, second = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
    value = weight.astype(ml_dtypes.bfloat16).view(np.uint16).astype(np.uint32) * golden
    value ^= value >> 15
    own_axes = tuple(axis for axis in range(weight.ndim) if axis not in layer_axes)
    # The position is built from one range for each axis, so that it is sharded as the weight is.
    place = numpy.full((1,) * weight.ndim, np.uint32(first * int(golden) % 2**32))
    for i, axis in enumerate(own_axes):
        stride = math.prod(weight.shape[each] for each in own_axes[i + 1 :]) * int(golden) % 2**32
        steps = numpy.arange(weight.shape[axis], dtype=np.uint32) * np.uint32(stride)
        place = place + steps.reshape([-1 if each == axis else 1 for each in range(weight.ndim)])
    place = (place ^ (place >> 15)) * second
    place = (place ^ (place >> 13)) | np.uint32(1)
    place = place * numpy.expand_dims(multipliers, own_axes)
    return value * second, value * place


def _on_host(weight: Any, layer_axes: tuple[int, ...], multipliers: Any) -> tuple[Any, Any]:
    """Goes through a few rows of one layer at a time, so that NumPy's temporaries stay small."""
    layers = np.moveaxis(np.atleast_1d(weight), layer_axes, range(len(layer_axes)))
    totals = np.zeros(2, np.uint64)
    for index in np.ndindex(multipliers.shape):
        layer = layers[index]
        first = 0
        for slab in slabs(layer.shape, HOST_SLAB_VALUES):
            addends = _addends(np, layer[slices_of(*slab)], (), multipliers[index], first)
            totals += np.array([each.sum(dtype=np.uint32) for each in addends])
            first += slab.size
    return totals[0], totals[1]


@functools.cache
def _on_devices() -> Any:
    import jax

    def sums(weight: Any, layer_axes: tuple[int, ...], multipliers: Any) -> tuple[Any, Any]:
        addends = _addends(
            jax.numpy, jax.device_put(weight, jax.memory.Space.Device), layer_axes, multipliers
        )
        # XLA fuses one reduction of both with all that leads to it. For two, the CPU would store the addends.
        zeros, axes = (np.uint32(0), np.uint32(0)), range(weight.ndim)
        unordered, ordered = jax.lax.reduce(addends, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), axes)
        return unordered, ordered

    return jax.jit(sums, static_argnums=1)
