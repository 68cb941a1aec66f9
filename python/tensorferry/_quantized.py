"""qwix's quantized arrays, which a tree holds as `kernel/array/{qvalue,scale,zero_point}`."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorferry import _core
from tensorferry._devices import place_of, sharding_of
from tensorferry._tree import Leaf, Path

FIELDS = ("qvalue", "scale", "zero_point")


@dataclass
class Quantized:
    weight: Leaf  # the abstract weight before quantization
    parts: dict[int, Any]  # the target's values, by their indices, in the order of FIELDS

    def from_weight(self, weight: Any, qtype: str | None, method: str | None = None) -> dict[int, Any]:
        """Quantizes bit for bit as eager qwix does. The shapes give the tiles, even for stacked layers."""
        from qwix._src.core import qarray

        qvalue, scale, *_ = self.parts.values()
        qtype = qtype or ("nf4" if qvalue.dtype == "uint4" else qvalue.dtype.name)
        method = method or ("minmax" if len(self.parts) > 2 else "absmax")
        calibration = _calibrate()(weight, qtype, scale.shape, method)
        # Under jit, the division by a constant in here would become a multiply, which rounds differently.
        scales = qarray.compute_scale_zero_point(calibration, qtype)
        shardings = tuple(place_of(part) for part in self.parts.values())
        return dict(zip(self.parts, _convert(qtype, shardings)(weight, *scales), strict=True))


def quantized_in(leaves: list[Leaf], indices: Iterable[int]) -> list[Quantized]:
    groups: dict[Path, dict[str | int, int]] = {}
    for index in indices:
        path = _core.unboxed(leaves[index].path)
        if len(path) > 2 and path[-2] == "array" and path[-1] in FIELDS:
            groups.setdefault(path[:-2], {})[path[-1]] = index
    return [_quantized(leaves, group) for group in groups.values() if {"qvalue", "scale"} <= group.keys()]


def _quantized(leaves: list[Leaf], group: dict[str | int, int]) -> Quantized:
    import jax

    qvalue, scale = leaves[group["qvalue"]], leaves[group["scale"]]
    like = jax.ShapeDtypeStruct(qvalue.value.shape, scale.value.dtype, sharding=sharding_of(qvalue.value))
    path = _core.unboxed(qvalue.path)[:-2]
    weight = replace(qvalue, path=path, value=like, raw_path=qvalue.raw_path[: len(path)])
    return Quantized(weight, {group[field]: leaves[group[field]].value for field in FIELDS if field in group})


@functools.cache
def _calibrate() -> Any:
    import jax
    from qwix._src.core import qarray

    def calibrate(weight: Any, qtype: Any, scale_shape: tuple[int, ...], method: str) -> Any:
        tiles = dict(enumerate(np.floor_divide(weight.shape, scale_shape).tolist()))
        how = qarray.HowToQuantize(
            qtype=qtype,
            channelwise_axes=[axis for axis, size in tiles.items() if size == 1],
            tiled_axes={axis: size for axis, size in tiles.items() if size > 1 and scale_shape[axis] > 1},
            calibration_method=method,
        )
        return qarray.calibrate(weight, how)

    return jax.jit(calibrate, static_argnums=(1, 2, 3))


@functools.cache
def _convert(qtype: Any, shardings: tuple[Any, ...]) -> Any:
    import jax
    from qwix._src.core import qarray

    def convert(weight: Any, scale: Any, zero_point: Any) -> tuple[Any, ...]:
        array = qarray.quantize_with_scale_zero_point(weight, qtype, scale, zero_point)
        return tuple(getattr(array, field) for field in FIELDS[: len(shardings)])

    return jax.jit(convert, out_shardings=shardings, compiler_options={"xla_allow_excess_precision": False})
