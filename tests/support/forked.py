"""Runs the real tools in forked children, so that they are imported once and each use starts afresh.

The test process itself must never compute with JAX or torch: their thread pools do not survive a fork.
"""

import functools
import gc
import multiprocessing
import os
import traceback

TIMEOUT_SECONDS = 900


def start(function, *args, devices=1, **kwargs):
    """Starts `function` in a child with that many JAX devices, and returns a function that waits for it."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
        gc.freeze()  # MaxText collects garbage once a tensor, which is slow with everything imported.
        try:
            sender.send((function(*args, **kwargs), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    child = context.Process(target=work)
    child.start()
    sender.close()

    def wait():
        try:
            if not receiver.poll(TIMEOUT_SECONDS):
                raise TimeoutError(function.__name__)
            result, failure = receiver.recv()
        finally:
            child.kill()
            child.join()
        if failure:
            raise ChildProcessError(failure)
        return result

    return wait


def forked(function):
    """Makes `function` run in a child and take `devices=N`. Its result must pickle."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        return start(function, *args, **kwargs)()

    return call
