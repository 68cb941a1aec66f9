"""Runs one conversion as Ray tasks. The extension plans, partitions and commits."""

import contextlib
import functools
import logging
import socket
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tensorferry import _core
from tensorferry._errors import Error, error_of, fields_of

# These retries are for a task whose worker or machine died. The stores retry their own transient errors.
RETRIES = 8
POLL_SECONDS = 0.1
PATIENCE_SECONDS = 10


@functools.lru_cache(maxsize=1)
def _worker(_job: uuid.UUID, words: tuple[str, ...], job_spec: str, threads: int) -> _core.Worker:
    return _core.Worker(words, job_spec, threads)


def write_task(
    job: uuid.UUID, folder: Path, words: tuple[str, ...], job_spec: str, threads: int, task: list[int]
) -> str:
    """A worker that lacks the driver's working folder can still serve absolute paths and URLs."""
    with contextlib.chdir(folder if folder.is_dir() else "."):
        return _worker(job, words, job_spec, threads).write(task)


def _require_listening(address: str) -> None:
    """Fails early if nothing listens at `address`, where Ray would retry for many minutes."""
    where = urlsplit(address if "://" in address else f"//{address}")
    if where.port is None:
        return
    try:
        socket.create_connection((where.hostname, where.port), PATIENCE_SECONDS).close()
    except OSError as error:
        raise Error(
            f"no Ray cluster answers at {address}: {error}", fix="use the address that `ray start` printed"
        ) from error


class Cluster:
    """Uses this process's connection to Ray if it has one, and leaves that open."""

    def __init__(self, address: str, words: list[str], threads: int) -> None:
        self._address, self._words, self._threads = address, tuple(words), threads
        self._connection = contextlib.ExitStack()
        self._running: list[Any] = []

    def connect(self) -> int:
        try:
            import ray
        except ImportError as error:
            raise Error("--ray needs Ray", fix="pip install 'tensorferry[ray]', on every machine") from error
        if not ray.is_initialized():
            _require_listening(self._address)
            # It warns that it sets no signal handler from this thread.
            logging.getLogger("ray._private.worker").setLevel(logging.ERROR)
            ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)
            self._connection.callback(ray.shutdown)
        cpus = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        cpus = [count for count in cpus if count] or [self._threads or 1]
        self._threads = self._threads or min(cpus)
        # A task that asks for more than any machine has would wait for ever.
        self._cpus = min(self._threads, max(cpus))
        return sum(count // self._cpus for count in cpus)

    def start(self, job_spec: str, tasks: list[list[int]]) -> None:
        import ray

        write = ray.remote(num_cpus=self._cpus, max_retries=RETRIES)(write_task)
        shared = (uuid.uuid4(), Path.cwd(), self._words, job_spec, self._threads)
        self._running.extend(write.remote(*shared, task) for task in tasks)

    def collect(self) -> str:
        import ray

        done, self._running = ray.wait(self._running, timeout=POLL_SECONDS)
        try:
            return str(ray.get(done[0])) if done else ""
        except ray.exceptions.RayError as error:
            raise error_of(*fields_of(getattr(error, "cause", error), "on a Ray worker")) from error

    def stop(self) -> None:
        with self._connection:
            if not self._running:
                return
            import ray

            for running in self._running:
                ray.cancel(running, force=True)
            ray.wait(self._running, num_returns=len(self._running), timeout=PATIENCE_SECONDS)
