"""Each way to install the package gives one that works outside the checkout, with only its dependencies."""

import os
import subprocess
import sys
import zipfile

import pytest

from support import cli

pytestmark = pytest.mark.full

JOB = """
import importlib.resources, sys
import numpy, tensorferry
tensorferry.convert(sys.argv[1], "maxtext")
weights = tensorferry.restore("maxtext")
with tensorferry.CheckpointManager("run") as manager:
    manager.save(1, weights)
    assert tensorferry.load_state(weights, manager=manager).step == 1
package = importlib.resources.files("tensorferry")
assert str(package).startswith(sys.prefix)
assert (package / "py.typed").is_file() and (package / "_core.pyi").is_file()
"""


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, check=True, env=environment, **options)


def install_and_work(requirement, model, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv/bin"
    run(programs / "pip", "install", "--quiet", "--no-cache-dir", requirement, cwd=folder)
    run(programs / "python", "-c", JOB, model, cwd=folder)
    run(programs / "tensorferry", "diff", "maxtext", "run", cwd=folder)
    run(programs / "tensorferry", "diff", model, "maxtext", cwd=folder)
    assert (folder / "venv/share/bash-completion/completions/tensorferry").is_file()
    # Only the Python half, to which the program hands --prompt, looks for the tokenizer.
    command = [programs / "tensorferry", "generate", model, "--prompt", "Hello"]
    assert "has no tokenizer.json" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_wheel_is_self_contained(tiny, tmp_path):
    run("make", "wheel", f"DIST={tmp_path}/dist", cwd=cli.ROOT)
    (wheel,) = tmp_path.glob("dist/*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.endswith((".a", ".h", ".cmake"))]
    install_and_work(wheel, tiny("qwen3"), tmp_path)

    (extension,) = tmp_path.glob("venv/lib/*/site-packages/tensorferry/_core*.so")
    lines = run("ldd", extension, capture_output=True, text=True).stdout.splitlines()
    from_the_system = {
        line.split(".so")[0].strip() for line in lines if "=>" in line and "/venv/" not in line
    }
    glibc = {"libc", "libdl", "libm", "libpthread", "libresolv"}
    assert from_the_system <= glibc | {"libgcc_s", "libstdc++", "libz"}


def test_the_source_distribution(tiny, tmp_path):
    run("make", "sdist", f"DIST={tmp_path}/dist", cwd=cli.ROOT)
    (sdist,) = tmp_path.glob("dist/*.tar.gz")
    install_and_work(sdist, tiny("qwen3"), tmp_path)


def test_a_git_url(tiny, tmp_path):
    install_and_work(f"git+{cli.ROOT.as_uri()}", tiny("qwen3"), tmp_path)
