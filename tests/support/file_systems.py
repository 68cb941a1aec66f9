"""The fixture `mounted`: the local disk as NFS, gcsfuse or overlayfs would answer."""

import functools
import subprocess
import tempfile
from pathlib import Path

import pytest

TRAITS = dict(
    disk=[],
    nfs=["FS_NO_LOCKS=1", "FS_NO_RENAME_FLAGS=1"],
    gcsfuse=["FS_NO_LOCKS=1", "FS_NO_RENAME_FLAGS=1", "FS_NO_FOLDER_RENAMES=1"],
)


@functools.cache
def _library():
    folder = tempfile.TemporaryDirectory()
    source = Path(__file__).with_name("file_system.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", f"{folder.name}/shim.so"], check=True)
    return folder, f"{folder.name}/shim.so"


def preloaded(kind="disk", **variables):
    """Returns the words to put before a command. file_system.c has the variables."""
    return ["env", f"LD_PRELOAD={_library()[1]}", *TRAITS[kind], *(f"{k}={v}" for k, v in variables.items())]


@pytest.fixture(scope="session")
def mounted():
    return preloaded
