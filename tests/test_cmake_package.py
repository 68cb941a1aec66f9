"""The installed package serves a C++ program outside this repository."""

import json
import subprocess

from support import cli


def test_a_program_builds_against_the_installed_package(tiny, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    for args in (
        ["--install", cli.PROGRAM.parent, "--prefix", prefix],
        ["-S", cli.ROOT / "tests/consumer", "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ):
        subprocess.run(["cmake", *args], check=True)

    command = [build / "consumer", tiny("qwen3"), tmp_path / "output"]
    assert json.loads(subprocess.check_output(command))["layout"] == "unscanned"
    assert subprocess.run(command).returncode == 1  # The destination is taken, and the error is caught.
    subprocess.run([prefix / "bin/tensorferry", "diff", tiny("qwen3"), tmp_path / "output"], check=True)
