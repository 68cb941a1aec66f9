"""Lets the processes of a jax.distributed job exchange messages, from any thread and with no device."""

import contextlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from tensorferry import _core
from tensorferry._devices import sharding_of
from tensorferry._errors import Error, error_of, fields_of
from tensorferry._tree import Leaf, is_jax

# This is as long as a save of a very large state may take.
TIMEOUT_SECONDS = 3600
# Signals cannot interrupt JAX's wait, so it waits in slices of this length.
SLICE_MS = 500
# Takes the place of a message from a process that has left the channel. No other message is empty.
GONE = b""

_channels = itertools.count()
_inherited_client: Any = None


class Channel:
    """An all-gather of bytes. All processes make their channels in the same order, so the numbers agree."""

    def __init__(self, client: Any, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._client = client
        self._channel = next(_channels)
        self._round = 0
        self._breakdown: tuple[str, ...] = ()

    def __call__(self, message: bytes) -> list[bytes]:
        """Gathers all messages. After an incomplete round the processes are out of step, and calls raise."""
        if self._breakdown:
            raise Error(*self._breakdown)
        self._round += 1
        try:
            self._client.key_value_set_bytes(self._key(self._round, self.rank), message)
            messages = [self._receive(rank) for rank in range(self.size)]
            # All have begun this round, so all have read the one before.
            self._client.key_value_delete(self._key(self._round - 1, self.rank))
        except RuntimeError as error:
            self._breakdown = (f"another process of the job did not answer: {error}",)
            raise Error(*self._breakdown) from error
        except BaseException:
            self._breakdown = _interrupted(self.rank)
            with contextlib.suppress(RuntimeError):
                self._client.key_value_set_bytes(self._key(self._round + 1, self.rank), GONE)
            raise
        if GONE in messages:
            self._breakdown = _interrupted(messages.index(GONE))
            raise Error(*self._breakdown)
        return messages

    def _receive(self, rank: int) -> bytes:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                return bytes(
                    self._client.blocking_key_value_get_bytes(self._key(self._round, rank), SLICE_MS)
                )
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error) or time.monotonic() > deadline:
                    raise
            _core.raise_if_stopped()

    def _key(self, round_number: int, rank: int) -> str:
        return f"tensorferry/{self._channel}/{round_number}/{rank}"


def _interrupted(rank: int) -> tuple[str, str, str]:
    """Returns the problem, the cause and the fix."""
    problem = f"process {rank} was interrupted while it waited for the others"
    return problem, "", "make a new CheckpointManager in every process"


@contextlib.contextmanager
def on_all_processes(channel: Channel | None) -> Iterator[None]:
    """If the block raises in any process, it raises in all, so that none waits for one that has given up."""
    try:
        yield
    except Exception as error:
        if channel:
            channel(json.dumps(fields_of(error, f"process {channel.rank} failed")).encode())
        raise
    for message in channel(b".") if channel else []:
        if message != b".":
            raise error_of(*json.loads(message))


def _job() -> Any:
    """Returns JAX's distributed state, or None for a single process, which includes a forked child."""
    # JAX has no public name for its key-value store.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is None or state.client in (None, _inherited_client) or state.num_processes == 1:
        return None
    return state


def _leave_job() -> None:
    global _inherited_client
    if job := _job():
        _inherited_client = job.client


os.register_at_fork(after_in_child=_leave_job)


def is_alone() -> bool:
    return _job() is None


def spans_job(leaves: list[Leaf]) -> bool:
    """Returns whether there are several processes, and one of the arrays is sharded over all of them."""
    job = _job()
    shardings = {sharding_of(leaf.value) for leaf in leaves if job and is_jax(leaf.value)} - {None}
    return any(
        len({device.process_index for device in each.device_set}) == job.num_processes for each in shardings
    )


def new_channel() -> Channel | None:
    """Returns None for a single process."""
    job = _job()
    return Channel(job.client, job.process_id, job.num_processes) if job else None
