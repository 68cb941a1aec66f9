"""On tmpfs, threads that write one file at once go through mappings."""

import tempfile
from pathlib import Path

from support import cli


def test_many_threads_write_one_file(midsize):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        output = Path(folder) / "model.safetensors"
        peak = cli.peak_mib("convert", midsize, output, "--threads", 4, "--memory", "64MiB")
        assert peak <= 64 + 32
        assert cli.digests(output) == cli.digests(midsize)
