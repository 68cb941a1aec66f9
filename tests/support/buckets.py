"""Fixtures: `s3`, `gcs`, and `bucket` for each in turn. The servers are real ones, on loopback."""

import itertools
import json
import subprocess
import urllib.request
from dataclasses import dataclass

import pytest

from benchmarks import servers

NUMBERS = itertools.count()


@dataclass
class Bucket:
    """An empty bucket. tensorferry reaches it through `proxy`; rclone, our witness, goes there directly."""

    url: str
    proxy: servers.Proxy
    environment: dict  # what leads there. The fixture has set it for this process

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def rclone(self, *args):
        words = (str(word).replace("://", ":") for word in args)
        done = subprocess.run(servers.rclone(*words), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def upload(self, folder, name):
        self.rclone("copy", folder, self / name)
        return self / name

    def download(self, name, folder):
        self.rclone("copy", self / name, folder)
        return folder

    def files(self):
        return sorted(self.rclone("lsf", "--recursive", "--files-only", "--fast-list", self.url).splitlines())


def bucket_behind(proxy, scheme, environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return Bucket(f"{scheme}://bucket-{next(NUMBERS)}", proxy, environment)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as url:
        yield url


@pytest.fixture(scope="session")
def gcs_server():
    with servers.gcs_emulator() as url:
        yield url


@pytest.fixture
def s3(s3_server, monkeypatch):
    with servers.Proxy(s3_server) as proxy:
        environment = servers.s3_environment(s3_server) | dict(AWS_ENDPOINT_URL=proxy.url)
        bucket = bucket_behind(proxy, "s3", environment, monkeypatch)
        bucket.rclone("mkdir", bucket.url)
        yield bucket
        bucket.rclone("purge", bucket.url)


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    with servers.Proxy(gcs_server) as proxy:
        environment = dict(
            STORAGE_EMULATOR_HOST=proxy.url,
            RCLONE_CONFIG_GS_TYPE="gcs",
            RCLONE_CONFIG_GS_ANONYMOUS="true",
            RCLONE_CONFIG_GS_NO_CHECK_BUCKET="true",
            RCLONE_CONFIG_GS_ENDPOINT=f"{gcs_server}/storage/v1/",
        )
        bucket = bucket_behind(proxy, "gs", environment, monkeypatch)
        name = json.dumps(dict(name=bucket.url.removeprefix("gs://"))).encode()
        create = urllib.request.Request(
            f"{gcs_server}/storage/v1/b", name, {"Content-Type": "application/json"}
        )
        urllib.request.urlopen(create).close()
        yield bucket
        urllib.request.urlopen(f"{gcs_server}/wipe").close()


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)
