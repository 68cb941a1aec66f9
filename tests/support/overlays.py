"""Runs tests again with other releases of the real tools."""

import os
import subprocess
import sys

from support.cli import ROOT


def run_tests(overlay, versions, *tests):
    """`overlay` names a file of requirements/, and `versions` are those that it must bring."""
    folder = subprocess.check_output([ROOT / "scripts/install-overlay.sh", overlay], text=True).strip()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables["PYTHONPATH"] = folder
    script = f"""
import importlib.metadata, sys, pytest
assert all(importlib.metadata.version(name) == version for name, version in {versions}.items())
sys.exit(pytest.main())"""
    command = [sys.executable, "-c", script, "-q", *tests]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
    print(done.stdout.splitlines()[-1])
