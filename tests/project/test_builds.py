"""The builds that CI does not make, the wheel's and conda-forge's, keep up with the one that it does."""

import re
import subprocess

from support.cli import ROOT


def test_the_wheel_knows_how_to_build_every_library():
    packages = subprocess.check_output([ROOT / "scripts/library-packages.sh"], text=True).split()
    cases = re.findall(r"(?m)^ +([\w| -]+)\)", (ROOT / "scripts/wheel/build-libraries.sh").read_text())
    assert packages
    assert set(packages) <= set(" ".join(cases).split())


def test_the_source_includes_the_headers_that_newer_releases_of_fmt_need():
    files = [file for pattern in ("src/**/*.cc", "src/**/*.h", "tests/*/*.cc") for file in ROOT.glob(pattern)]
    texts = {file: file.read_text() for file in files}
    assert not [file for file, text in texts.items() if "<fmt/core.h>" in text]
    assert not [file for file, text in texts.items() if "fmt::join" in text and "<fmt/ranges.h>" not in text]
