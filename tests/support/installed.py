"""What `make install` gives a user."""

import subprocess

from support import cli


def install(prefix):
    subprocess.run(["cmake", "--install", cli.PROGRAM.parent, "--prefix", prefix], check=True)
    return prefix


def build(project, prefix):
    """Builds a user's CMake project against the package in `prefix`, and returns its build folder."""
    folder = prefix.with_name("build")
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_CXX_FLAGS=-Wall -Werror"]
    subprocess.run(["cmake", "-S", project, "-B", folder, "-G", "Ninja", *flags], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder
