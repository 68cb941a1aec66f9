"""The peer of a job whose output outgrows its input: `python write_bytes.py FILE SIZE` writes and syncs."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    block = memoryview(os.urandom(4 << 20))  # A virtual disk may skip zeros.
    left = int(sys.argv[2])
    with Path(sys.argv[1]).open("wb", buffering=0) as file:
        while left:
            left -= file.write(block[:left])
        os.fsync(file.fileno())
