"""Writes a model of any size as a Hugging Face folder, quickly and in little memory."""

import functools
import json
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from benchmarks.shapes import Model

# Values repeat with this period. It is a prime, so no two rows line up, and it is beyond zstd's window.
POOL_VALUES = 16_777_213


@functools.cache
def pool(kind: str) -> memoryview:
    """Random bytes that look like trained tensors of one kind."""
    rng = np.random.default_rng(0)
    if kind == "I64":  # the numbers of experts
        return memoryview(rng.integers(0, 8, POOL_VALUES, np.int64).tobytes())
    if kind in ("U8", "I8", "F8_E8M0"):
        low, high = (118, 124) if kind == "F8_E8M0" else (0, 256)
        return memoryview(rng.integers(low, high, POOL_VALUES, np.uint8).tobytes())
    normal = rng.standard_normal(POOL_VALUES, np.float32)
    if kind == "F8_E4M3":
        return memoryview((100 * normal).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).tobytes())
    if kind == "F32":  # block scales
        return memoryview((2e-4 + 1e-4 * np.abs(normal)).tobytes())
    return memoryview((0.02 * normal).astype(ml_dtypes.bfloat16).tobytes())


def write_values(file: BinaryIO, name: str, dtype: str, size: int) -> None:
    values = pool("F8_E8M0" if name.endswith("_scales") else dtype)
    start = zlib.crc32(name.encode()) % POOL_VALUES * (len(values) // POOL_VALUES)
    while size:
        size -= file.write(values[start : start + size])
        start = 0


def write_shard(path: Path, model: Model, names: list[str], sparse: bool) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape = model.tensors[name]
        header[name] = dict(dtype=dtype, shape=shape, data_offsets=(end, end := end + model.size(name)))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if sparse:
            file.truncate(file.seek(end, os.SEEK_CUR))
        else:
            for name in names:
                write_values(file, name, model.tensors[name][0], model.size(name))


def write_model(folder: Path, model: Model, shards: int = 1, sparse: bool = False) -> Path:
    """With `sparse` the values are holes in the files, which take no room."""
    folder.mkdir(parents=True)
    total = sum(map(model.size, model.tensors))
    files: dict[str, list[str]] = {}
    before = 0
    for name in model.tensors:
        numbered = f"model-{before * shards // total + 1:05}-of-{shards:05}.safetensors"
        files.setdefault(numbered if shards > 1 else "model.safetensors", []).append(name)
        before += model.size(name)
    for file, names in files.items():
        write_shard(folder / file, model, names, sparse)

    side_files: dict[str, Any] = {}
    if shards > 1:
        where = {name: file for file, names in files.items() for name in names}
        side_files["model.safetensors.index.json"] = dict(metadata=dict(total_size=total), weight_map=where)
    if model.config:
        side_files["config.json"] = model.config
        # MaxText's exporter insists on a tokenizer.
        words = dict(type="WordLevel", vocab={"?": 0}, unk_token="?")
        side_files["tokenizer.json"] = dict(version="1.0", added_tokens=[], model=words)
        side_files["tokenizer_config.json"] = dict(tokenizer_class="PreTrainedTokenizerFast")
    for file, content in side_files.items():
        (folder / file).write_text(json.dumps(content))
    return folder
