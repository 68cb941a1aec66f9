"""Decodes the zstd frames of an Orbax item with the libzstd that tensorferry links, and does no more.

Run as `python -m benchmarks.bare_zstd ITEM REPEATS`. It prints the median seconds of one pass over all
frames, with a thread for each processor. The frames are in memory before the clock starts.
"""

import ctypes
import ctypes.util
import os
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorstore

MAGIC = b"\x28\xb5\x2f\xfd"
WINDOW_BYTES = 256 << 10


class Buffer(ctypes.Structure):
    """ZSTD_inBuffer and ZSTD_outBuffer."""

    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("position", ctypes.c_size_t))


zstd = ctypes.CDLL(ctypes.util.find_library("zstd"))
zstd.ZSTD_createDCtx.restype = ctypes.c_void_p


def frames_of(item: Path) -> list[bytes]:
    """Each value is a shard: one frame, and an index after it."""
    store = tensorstore.KvStore.open(dict(driver="ocdbt", base=f"file://{item.resolve()}/")).result()
    values = (store.read(key).result().value for key in store.list().result())
    return sorted((value for value in values if value.startswith(MAGIC)), key=len, reverse=True)


def decode(frames: Iterator[bytes]) -> None:
    context = ctypes.c_void_p(zstd.ZSTD_createDCtx())
    window = ctypes.create_string_buffer(WINDOW_BYTES)
    for frame in frames:
        source, wanted = Buffer(frame, len(frame), 0), 1
        while wanted:
            target = Buffer(ctypes.cast(window, ctypes.c_char_p), WINDOW_BYTES, 0)
            wanted = zstd.ZSTD_decompressStream(context, ctypes.byref(target), ctypes.byref(source))
            if wanted < 0:
                sys.exit("a frame is corrupt")
    zstd.ZSTD_freeDCtx(context)


def timed_pass(frames: list[bytes]) -> float:
    threads, start = len(os.sched_getaffinity(0)), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(decode, [iter(frames)] * threads))
    return time.perf_counter() - start


if __name__ == "__main__":
    stored = frames_of(Path(sys.argv[1]))
    print(statistics.median(timed_pass(stored) for _ in range(int(sys.argv[2]))))
