"""Each way to install tensorferry gives one that works outside the checkout, with only its dependencies.

The wheels and single files are those that `make wheel` has left in dist/.
"""

import os
import platform
import re
import shutil
import ssl
import subprocess
import sys
import zipfile

import pytest

from support import cli
from support.mocks import Mock

pytestmark = pytest.mark.full

JOBS = cli.ROOT / "tests/installed"
MACHINE = platform.machine()
GLIBC = re.compile(r"lib(c|dl|m|pthread|rt)\.so\.\d|ld-linux.*")
each_machine = pytest.mark.parametrize("machine", sorted({MACHINE, "aarch64"}))
each_python = pytest.mark.parametrize("python", ["cp311-cp311", "cp312-abi3"])


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, check=True, env=environment, **options)


def output(*command):
    return run(*command, stdout=subprocess.PIPE, text=True, cwd=cli.ROOT).stdout


def wheel(python, machine=MACHINE):
    (file,) = cli.ROOT.glob(f"dist/tensorferry-*-{python}-manylinux_2_28_{machine}.whl")
    return file


def single_file(machine=MACHINE):
    (file,) = cli.ROOT.glob(f"dist/tensorferry-*-linux-{machine}")
    return file


def require_portable(file, besides=()):
    """It needs only glibc 2.28 and the libraries of `besides`, and no folder of the machine that built it."""
    dynamic = output("readelf", "--dynamic", "--version-info", "--program-headers", "--wide", file)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert {name for name in needed if not GLIBC.fullmatch(name)} == set(besides)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", dynamic))) <= 28
    assert not re.search("RPATH|RUNPATH|TEXTREL", dynamic)
    assert re.search(r"GNU_STACK.* RW ", dynamic)
    assert not re.search(rb"build-wheel/\w+/(tools|libraries)", file.read_bytes())


def install_and_work(requirement, model, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv/bin"
    run(programs / "pip", "install", "--quiet", "--no-cache-dir", requirement, cwd=folder)
    run(programs / "python", JOBS / "job.py", model, cwd=folder)
    run(JOBS / "job.sh", model, programs / "tensorferry", cwd=folder)
    run(programs / "tensorferry", "diff", "maxtext", "run", cwd=folder)
    assert (folder / "venv/share/bash-completion/completions/tensorferry").is_file()
    # Only the Python half, to which the program hands --prompt, looks for the tokenizer.
    command = [programs / "tensorferry", "generate", model, "--prompt", "Hello"]
    assert "has no tokenizer.json" in subprocess.run(command, capture_output=True, text=True).stderr


@each_machine
def test_the_single_file_needs_only_glibc(machine):
    require_portable(single_file(machine))


@each_machine
@each_python
def test_a_wheel_is_small_and_self_contained(python, machine, tmp_path):
    assert wheel(python, machine).stat().st_size <= 20 << 20
    with zipfile.ZipFile(wheel(python, machine)) as archive:
        assert not [name for name in archive.namelist() if name.endswith((".a", ".h", ".cmake"))]
        archive.extractall(tmp_path)
    (program,) = tmp_path.glob("*.data/scripts/tensorferry")
    require_portable(program)

    (extension,) = tmp_path.glob("tensorferry/_core*.so")
    require_portable(extension, besides=["libgcc_s.so.1"])
    # No other symbol can take the place of one of TensorStore's or JAX's, or be replaced by one.
    symbols = [line.split() for line in output("readelf", "--dyn-syms", "--wide", extension).splitlines()[3:]]
    assert [each[-1] for each in symbols if "UND" not in each and "LOCAL" not in each] == ["PyInit__core"]

    (notices,) = tmp_path.glob("*.dist-info/licenses/third-party-licenses.txt")
    licensed = re.findall(r"(?m)^======== (\S+).*\n\s+[^=\s]", notices.read_text())
    libraries = {*output("scripts/library-packages.sh").split(), "nanobind", "liblz4-dev", "zlib1g-dev"}
    assert libraries <= {re.sub(r"boost[\d.]+", "boost", name) for name in licensed}


def make_certificate(folder, host):
    """Returns a self-signed certificate's file, which also holds its key, and its name in a hashed folder."""
    file = folder / f"{host}.pem"
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={host} -addext subjectAltName=DNS:{host}"
    run("openssl", *request.split(), "-keyout", file, "-out", file, capture_output=True)
    return file, output("openssl", "x509", "-hash", "-noout", "-in", file).strip() + ".0"


# The files of `ours` hold the server's authority, and those of `others` do not. HASH is a hashed name.
@pytest.mark.parametrize(
    ("ours", "others", "answer"),
    [
        (["ssl/certs/HASH", "ssl/certs/ca-certificates.crt"], ["debian_version"], "does not exist"),
        (["pki/tls/certs/ca-bundle.crt"], [], "does not exist"),
        (["pki/tls/certs/ca-bundle.crt"], ["ssl/certs/HASH"], "does not exist"),
        (["pki/ca-trust/extracted/pem/tls-ca-bundle.pem"], [], "does not exist"),
        (["ssl/ca-bundle.pem"], [], "does not exist"),
        ([], ["pki/tls/certs/ca-bundle.crt"], "set SSL_CERT_FILE"),
    ],
    ids=["debian", "red-hat", "red-hat-with-a-hashed-file", "fedora", "suse", "untrusted"],
)
def test_the_single_file_finds_the_system_s_certificates(ours, others, answer, tmp_path, monkeypatch):
    for host, paths in {"localhost": ours, "other": others}.items():
        certificate, hashed = make_certificate(tmp_path, host)
        for path in paths:
            file = tmp_path / "etc" / path.replace("HASH", hashed)
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(certificate, file)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "localhost.pem")
    mock = Mock(lambda *_: (200, b"<ListBucketResult/>"))
    mock.socket = context.wrap_socket(mock.socket, server_side=True)
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://localhost:{mock.server_port}")
    with_that_etc = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount --bind etc /etc && "$@"',
        "-",
    ]
    with mock:
        command = [*with_that_etc, single_file(), "inspect", "s3://bucket/run"]
        assert answer in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr


def test_the_wheel(tiny, tmp_path):
    install_and_work(wheel("cp312-abi3"), tiny("qwen3"), tmp_path)


def test_the_source_distribution(tiny, tmp_path):
    run("make", "sdist", f"DIST={tmp_path}/dist", cwd=cli.ROOT)
    (sdist,) = tmp_path.glob("dist/*.tar.gz")
    install_and_work(sdist, tiny("qwen3"), tmp_path)


def test_a_git_url(tiny, tmp_path):
    install_and_work(f"git+{cli.ROOT.as_uri()}", tiny("qwen3"), tmp_path)


ON_UBUNTU = """
test "$(id -u)" != 0
if command -v cc gcc c++ g++ sudo; then exit 1; fi
mkdir by-wheel by-file
python/bin/python -m venv venv
venv/bin/pip install --quiet --cert /etc/ssl/certs/ca-certificates.crt tensorferry-*.whl
(cd by-wheel && ../installed/job.sh ~/model ~/venv/bin/tensorferry)
(cd by-wheel && ../venv/bin/python ../installed/job.py ~/model)
(cd by-file && ../installed/job.sh ~/model ~/tensorferry-*-linux-*)
"""


@pytest.mark.parametrize(("version", "python"), [("3.11", "cp311-cp311"), ("3.14", "cp312-abi3")])
def test_an_ordinary_user_of_a_bare_ubuntu(version, python, smollm2, tmp_path):
    home = tmp_path / "home"
    shutil.copytree(smollm2, home / "model")
    shutil.copytree(JOBS, home / "installed")
    shutil.copy(wheel(python), home)
    shutil.copy(single_file(), home)
    # Ubuntu 22.04's own Python is 3.10. The user gets a copy, as the installed files are links to a cache.
    run(cli.ROOT / "scripts/install-conda.sh", tmp_path / "python", f"python={version}")
    shutil.copytree(tmp_path / "python", home / "python", symlinks=True)
    run(cli.ROOT / "scripts/wheel/in-ubuntu.sh", home, "bash", "-exc", ON_UBUNTU)
