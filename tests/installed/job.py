"""job.py MODEL: converts, saves and restores in the working folder, with an installed package."""

import importlib.resources
import sys
import sysconfig
import unittest
from pathlib import Path

import tensorferry

tensorferry.convert(sys.argv[1], "from-python")
weights = tensorferry.restore("from-python")
with tensorferry.CheckpointManager("run") as manager:
    manager.save(1, weights)
    assert tensorferry.load_state(weights, manager=manager).step == 1

# An error crosses from C++ to Python.
with unittest.TestCase().assertRaisesRegex(tensorferry.Error, "nowhere"):  # noqa: PT027  There is no pytest.
    tensorferry.restore("nowhere")

package = Path(str(importlib.resources.files("tensorferry")))
assert package.parent.samefile(sysconfig.get_path("platlib"))
assert (package / "py.typed").is_file()
assert (package / "_core.pyi").is_file()
