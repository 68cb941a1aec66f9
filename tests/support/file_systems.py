"""The fixture `mounted`: the local disk as NFS, gcsfuse or overlayfs would answer."""

import subprocess
from pathlib import Path

import pytest

TRAITS = dict(
    disk=[],
    nfs=["FS_NO_LOCKS=1", "FS_NO_RENAME_FLAGS=1"],
    gcsfuse=["FS_NO_LOCKS=1", "FS_NO_RENAME_FLAGS=1", "FS_NO_FOLDER_RENAMES=1"],
)


@pytest.fixture(scope="session")
def mounted(tmp_path_factory):
    """mounted(kind, **variables) gives the words to put before a command. file_system.c has the variables."""
    library = tmp_path_factory.mktemp("shim") / "file_system.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", Path(__file__).with_name("file_system.c"), "-o", library], check=True
    )

    def words(kind="disk", **variables):
        return ["env", f"LD_PRELOAD={library}", *TRAITS[kind], *(f"{k}={v}" for k, v in variables.items())]

    return words
