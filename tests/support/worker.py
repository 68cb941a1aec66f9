"""Runs tests in one long-lived child with four JAX devices, where they share what has been compiled."""

import functools
import gc
import multiprocessing
import os
import sys
import traceback

from support.forked import TIMEOUT_SECONDS


def serve(connection, parents_end):
    parents_end.close()
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes longer than running.
    gc.freeze()
    while True:
        module, name, args, kwargs = connection.recv()
        try:
            connection.send((getattr(sys.modules[module], name).__wrapped__(*args, **kwargs), None))
        except BaseException:
            connection.send((None, traceback.format_exc()))


@functools.cache
def worker():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=serve, args=(theirs, ours), daemon=True)
    child.start()
    theirs.close()
    return child, ours


def in_worker(function):
    """Makes a module's function run in the worker. Its arguments and its result must pickle."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        child, connection = worker()
        try:
            connection.send((function.__module__, function.__name__, args, kwargs))
            if not connection.poll(TIMEOUT_SECONDS):
                raise TimeoutError(function.__name__)
            result, failure = connection.recv()
        except BaseException:
            child.kill()
            worker.cache_clear()
            raise
        if failure:
            raise ChildProcessError(failure)
        return result

    return call
