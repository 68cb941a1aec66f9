"""Stores a checkpoint as MaxText's converter does, which itself needs several times the model in memory.

That converter cuts each tensor for 16 devices, and Orbax makes each device's share one zstd frame.
Run as `python -m benchmarks.rechunk SOURCE_ITEM DESTINATION_ITEM`; the source is OCDBT with zarr 3.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import tensorstore

DEVICES = 16


def array_spec(item: Path, name: str) -> dict[str, Any]:
    return dict(driver="zarr3", kvstore=dict(driver="ocdbt", base=f"file://{item.resolve()}/", path=name))


def rechunk_array(source: Path, destination: Path, name: str) -> None:
    array = tensorstore.open(array_spec(source, name)).result()
    share = list(array.shape)
    axis = next((axis for axis, size in enumerate(share[:2]) if size % DEVICES == 0), None)
    if axis is not None:
        share[axis] //= DEVICES
    frame = [
        dict(name="bytes", configuration=dict(endian="little")),
        dict(name="zstd", configuration=dict(level=3)),
    ]
    metadata = dict(
        chunk_grid=dict(name="regular", configuration=dict(chunk_shape=share)),
        codecs=[dict(name="sharding_indexed", configuration=dict(chunk_shape=share, codecs=frame))],
    )
    spec = array_spec(destination, name) | dict(metadata=metadata, store_data_equal_to_fill_value=True)
    copy = tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()
    if axis is None:
        copy.write(array.read().result()).result()
        return
    for start in range(0, array.shape[axis], share[axis]):
        box = tensorstore.d[axis][start : start + share[axis]]
        copy[box].write(array[box].read().result()).result()


def rechunk(source: Path, destination: Path) -> None:
    shutil.copytree(source / "huggingface", destination / "huggingface")
    shutil.copy(source / "_METADATA", destination)
    for entry in json.loads((source / "_METADATA").read_text())["tree_metadata"].values():
        if not entry["value_metadata"]["skip_deserialize"]:
            rechunk_array(source, destination, ".".join(key["key"] for key in entry["key_metadata"]))


if __name__ == "__main__":
    rechunk(Path(sys.argv[1]), Path(sys.argv[2]))
