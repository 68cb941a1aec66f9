"""Times one job on s3://slow: python -m benchmarks.slow_store_job CONTENDER save|restore TREE FOLDER

It prints JSON: the seconds, the MiB by which resident memory grew beyond the result, and the tree's bytes.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from orbax.checkpoint._src.serialization import tensorstore_utils

import tensorferry
from benchmarks.checkpointers import Tree, orbax
from benchmarks.checkpointing import TREES, make_tree, small_leaves
from benchmarks.measure import remove
from benchmarks.resident import Growth

URL = "s3://slow/checkpoint"


@contextlib.contextmanager
def orbax_on_s3(folder: Path) -> Iterator[None]:
    """Orbax takes no s3:// path. So it gets `folder`, and TensorStore's S3 driver wherever it would use the
    one for Cloud Storage. Its small files of metadata stay on the disk, which is in its favour."""

    def kvstore(directory: str) -> dict[str, Any]:
        if "ocdbt.process" in directory:
            Path(directory).mkdir(parents=True, exist_ok=True)  # Orbax finds the databases by their folders.
        key = str(Path(directory).relative_to(folder)).replace(".orbax-checkpoint-tmp", "")
        place = dict(bucket="slow", path=f"{key}/", endpoint=os.environ["AWS_ENDPOINT_URL"])
        return dict(driver="s3", aws_region="us-east-1", aws_credentials=dict(type="environment"), **place)

    as_on_gcs = dict(
        _use_gcs_driver=lambda _: True,
        _DEFAULT_OCDBT_TARGET_DATA_FILE_SIZE=tensorstore_utils._GCS_OCDBT_TARGET_DATA_FILE_SIZE,
    )
    with (
        mock.patch.multiple(tensorstore_utils, **as_on_gcs),
        mock.patch("orbax.checkpoint._src.path.gcs_utils.get_kvstore_for_gcs", kvstore),
    ):
        yield


def perform(contender: str, action: str, tree: Tree, folder: Path) -> object:
    if contender == "tensorferry" and action == "save":
        tensorferry.save(URL, tree)
        return None
    if contender == "tensorferry":
        return tensorferry.restore(URL, tree)
    stock = orbax()
    assert stock.restore
    with orbax_on_s3(folder):
        return (stock.save if action == "save" else stock.restore)(folder / "checkpoint", tree)


def main(contender: str, action: str, name: str, folder: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    tree = jax.block_until_ready(make_tree(small_leaves(1) if name == "leaf" else TREES[name]))
    size = sum(array.nbytes for array in tree.values())
    target = {key: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for key, x in tree.items()}
    if action == "save":
        remove(Path(folder))
    # A virtual machine hands idle memory back to its host, and the first touch can be 30 times slower.
    np.ones(size, np.uint8)
    growth, start = Growth(), time.perf_counter()
    result: Any = jax.block_until_ready(
        perform(contender, action, tree if action == "save" else target, Path(folder))
    )
    seconds, mib = time.perf_counter() - start, growth.peak_mib()
    if action == "restore":
        assert all(np.array_equal(result[key], tree[key]) for key in tree)
        mib -= size / 2**20
    print(json.dumps([seconds, mib, size]))


if __name__ == "__main__":
    main(*sys.argv[1:])
