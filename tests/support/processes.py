"""Jobs of several processes under jax.distributed, on loopback."""

import faulthandler
import functools
import socket

import jax
from jax._src.lib import xla_client

from support import forked

LOOPBACK = "127.0.0.1"
# A process that waits for another for this long prints its stacks and ends.
PATIENCE_SECONDS = 400


def start(count, function, *args, devices=1, heartbeat_seconds=100, **kwargs):
    """Starts function(process_index, ...) in each of `count` processes, and returns what waits for each."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        address = f"{LOOPBACK}:{probe.getsockname()[1]}"

    def member(index):
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, file=2, exit=True)
        # Only the first process writes the cache, and only it finds its programs there. On the CPU, one that
        # was loaded and one that was compiled then wait for each other in different all-reduces.
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes longer than running.
        # Collectives would otherwise listen on whatever address the machine's name has.
        xla = xla_client._xla
        xla.make_gloo_tcp_collectives = functools.partial(xla.make_gloo_tcp_collectives, hostname=LOOPBACK)
        jax.distributed.initialize(
            address,
            count,
            index,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=heartbeat_seconds,
            shutdown_timeout_seconds=60,
        )
        result = function(index, *args, **kwargs)
        jax.distributed.shutdown()
        return result

    return [forked.start(member, index, devices=devices) for index in range(count)]


def run(count, function, *args, **kwargs):
    """The result of each process. If any fails, the failures of all are raised."""
    results, failures = [], []
    for wait in start(count, function, *args, **kwargs):
        try:
            results.append(wait())
        except (ChildProcessError, EOFError) as failure:
            failures.append(failure)
    if failures:
        raise ExceptionGroup(function.__name__, failures)
    return results
