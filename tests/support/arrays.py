"""Random arrays and small trees for the tests of storage formats."""

import itertools

import ml_dtypes
import numpy as np

from support.weights import BF16

DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(
        "int2",
        "int4",
        "float4_e2m1fn",
        "bfloat16",
        "float16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ),
    *(
        f"float8_{kind}"
        for kind in ("e3m4", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
    ),
]

# The ways in which Orbax stores an item: (OCDBT, zarr version, compression).
FORMS = {
    f"{'ocdbt' if ocdbt else 'files'}-zarr{zarr}-{compression}": (ocdbt, zarr, compression)
    for ocdbt, zarr, compression in itertools.product((True, False), (3, 2), ("none", "zstd", "planes"))
}


def form_flags(form):
    ocdbt, zarr, compression = FORMS[form]
    return ["--zarr", zarr, "--compress", compression, *([] if ocdbt else ["--no-ocdbt"])]


def values(shape, dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)
    rng = np.random.default_rng([*shape, *dtype.name.encode()])
    if dtype.name == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if "int" in dtype.name:
        limits, wide = ml_dtypes.iinfo(dtype), np.uint64 if dtype.name[0] == "u" else np.int64
        return np.asarray(rng.integers(limits.min, limits.max, shape, wide, endpoint=True)).astype(dtype)
    if "complex" in dtype.name:
        return np.asarray(rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)
    if dtype.name == "float8_e8m0fnu":
        return np.exp2(rng.integers(-20, 20, shape)).astype(np.float32).astype(dtype)
    return np.asarray(rng.normal(size=shape)).astype(dtype)


def every_dtype():
    special = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-40], np.float32)
    return {name: values((5, 7), name) for name in DTYPES} | dict(
        special=special, zeros=np.zeros((4, 4), BF16)
    )


def small_tree():
    """Values on both sides of the 1,024 bytes up to which OCDBT holds them in its nodes."""
    layers = dict(kernel=values((24, 3, 4, 6), np.float32), scale=values((24, 3), BF16))
    params = dict(embedding=values((56, 24), BF16), layers=layers, bias=values((7,), np.float32))
    return dict(params=params, step=values((), np.int32))


def bit_patterns(shape, dtype):
    """Random bits, among which a float has NaNs with payloads, subnormals and both zeros."""
    dtype, rng = np.dtype(dtype), np.random.default_rng([*shape, *dtype.encode()])
    limit = dict(bool=2, int2=4, int4=16, float4_e2m1fn=16).get(dtype.name, 256)
    array = rng.integers(0, limit, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)
    array.reshape(-1)[:1] = -0.0 if "float" in dtype.name and "e8m0" not in dtype.name else 1
    return array
