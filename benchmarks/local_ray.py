"""A Ray cluster of two nodes on this machine, which listens on loopback and asks nothing of the outside."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

LOOPBACK = "127.0.0.1"
SWITCHES = dict(
    RAY_USAGE_STATS_ENABLED="0",
    # Despite its name it holds on Linux too: Ray then takes loopback, and does not look for a route outside.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_AUTH_MODE="token",
    RAY_enable_metrics_collection="0",
    RAY_worker_niceness="0",
)


@dataclass
class LocalRay:
    address: str
    environment: dict[str, str]  # for a driver
    process: subprocess.Popen[str]

    def kill_second_node(self) -> None:
        print("kill", file=self.process.stdin, flush=True)


@contextlib.contextmanager
def running(package: Path, environment: Mapping[str, str] = os.environ, nodes: int = 2) -> Iterator[LocalRay]:
    """Each node has one CPU, imports tensorferry from the folder `package`, and has that environment."""
    # A socket's path is short, so Ray's folder cannot be just anywhere.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        own = dict(HOME=home, RAY_TMPDIR=home, RAY_AUTH_TOKEN=secrets.token_hex(), PYTHONPATH=str(package))
        environment = {**environment, **SWITCHES, **own}
        command = [sys.executable, "-P", __file__, str(nodes)]
        pipe = subprocess.PIPE
        # A node gives its helper processes a fixed time to start, which a busy machine may miss.
        for _ in range(3):
            with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as process:
                for address in (line for line in process.stdout or () if line.startswith(LOOPBACK)):
                    yield LocalRay(address.strip(), environment, process)
                    return
        raise RuntimeError("Ray did not start")


def serve(nodes: int) -> None:
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Counts that are given are not looked for. For TPUs that would ask Google Cloud's metadata server.
    node = dict(num_cpus=1, num_gpus=0, resources=dict(TPU=0), node_ip_address=LOOPBACK)
    # Ray starts this server even with the dashboard and usage statistics off, and it asks three clouds'
    # metadata servers where it is running.
    with mock.patch.object(Node, "start_api_server"):
        cluster = Cluster(True, head_node_args=node | dict(include_dashboard=False, no_monitor=True))
    others = [cluster.add_node(**node) for _ in range(nodes - 1)]
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(others.pop(), allow_graceful=False)
    cluster.shutdown()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
