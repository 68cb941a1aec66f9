"""Fingerprints a base model by all its values, independently of its layout, sharding and format."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from tensorferry import _core
from tensorferry._tree import Path, is_jax


class Fingerprint:
    """Keeps one sum for each kind of weight. Values count as bfloat16, so casting to it keeps the sum."""

    def __init__(self) -> None:
        self._terms: dict[str, list[Any]] = {}

    def add(self, path: Path, weight: Any) -> None:
        if hasattr(weight, "dtype"):
            term = _on_devices()(weight) if is_jax(weight) else _sum(np.atleast_1d(weight))
            self._terms.setdefault(_core.weight_kind(path), []).append(term)

    def as_text(self) -> dict[str, str]:
        return {kind: f"{sum(map(int, terms)) % 2**32:08x}" for kind, terms in sorted(self._terms.items())}


def _sum(weight: Any) -> Any:
    mixed = weight.astype(ml_dtypes.bfloat16).view(np.uint16).astype(np.uint32) * np.uint32(0x9E3779B1)
    return ((mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)).sum(dtype=np.uint32)


@functools.cache
def _on_devices() -> Any:
    import jax

    return jax.jit(lambda weight: _sum(jax.device_put(weight, jax.memory.Space.Device)))
