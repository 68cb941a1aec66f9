"""Checkpoints that are chunked and compressed as stock MaxText stores them."""

import shutil
import subprocess
import sys

from support import cli


def in_zstd_frames(source, folder):
    """The model as MaxText's converter stores it: scanned, in 16 compressed frames a tensor."""
    cli.convert(source, folder / "tiles")
    command = [
        sys.executable,
        "-m",
        "benchmarks.rechunk",
        folder / "tiles/0/items",
        folder / "frames/0/items",
    ]
    subprocess.run(command, cwd=cli.ROOT, check=True)
    shutil.rmtree(folder / "tiles")
    return folder / "frames"
