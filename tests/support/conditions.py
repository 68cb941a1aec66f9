"""What the tests of the Python package do to it from outside, and what they see of it."""

import contextlib
import logging
import os
import resource
import signal
from pathlib import Path
from unittest import mock

import pytest

each_device_kind = pytest.mark.parametrize("device_kind", ["cpu", "accelerator"])


def full(*values):
    """A case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def devices_of_kind(device_kind):
    """With "accelerator", arrays are copied to and from the host as if it could not reach their memory."""
    if device_kind == "cpu":
        return contextlib.nullcontext()
    return mock.patch.dict(os.environ, TENSORFERRY_FORCE_DEVICE_COPIES="1")


@contextlib.contextmanager
def logged(level=logging.INFO):
    """Yields the list of what the package logs at that level or above."""
    messages, logger = [], logging.getLogger("tensorferry")
    handler, before = logging.Handler(level), logger.level
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def warnings():
    return logged(logging.WARNING)


def assert_mentions(said, *words):
    """`said` is an error or a list of notes."""
    text = "\n".join(said) if isinstance(said, list | tuple) else str(said)
    assert all(word in text for word in words), f"not all of {words} are in:\n{text}"


@contextlib.contextmanager
def files_limited_to(size, fatal=False):
    """A write beyond `size` fails as on a full disk, or with `fatal` ends the process there and then."""
    if fatal:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def files(folder):
    return {path.relative_to(folder): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def damage(folder, how):
    """Harms the largest file below `folder`."""
    sizes = files(folder)
    path = folder / max(sizes, key=sizes.get)
    data = bytearray(path.read_bytes())
    middle = len(data) // 2
    if how == "deleted":
        path.unlink()
    elif how == "truncated":
        path.write_bytes(data[:middle])
    else:
        # Zeros may be padding, which nothing reads.
        data[next(i for i in range(middle, len(data)) if data[i])] ^= 0x10
        path.write_bytes(data)


@contextlib.contextmanager
def bytes_read():
    """Yields a function that says how many bytes the process has read from files since the block began."""

    def total():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = total()
    yield lambda: total() - before


@contextlib.contextmanager
def compilations():
    """Yields a list that gets an entry for each program that JAX compiles."""
    import jax

    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
