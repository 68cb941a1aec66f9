"""Lets the processes of a jax.distributed job exchange messages, from any thread and with no device."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from tensorferry._errors import Error

# As long as a save of a very large state may take.
TIMEOUT_MS = 3_600_000

_channels = itertools.count()


class Exchange:
    """All processes make their exchanges in the same order, which is how the numbers of channels agree."""

    def __init__(self, client: Any, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._client = client
        self._channel = next(_channels)
        self._round = 0

    def __call__(self, message: bytes) -> list[bytes]:
        self._round += 1
        try:
            self._client.key_value_set_bytes(self._key(self._round, self.rank), message)
            keys = [self._key(self._round, rank) for rank in range(self.size)]
            messages = [self._client.blocking_key_value_get_bytes(key, TIMEOUT_MS) for key in keys]
            # All have begun this round, so all have read the one before.
            self._client.key_value_delete(self._key(self._round - 1, self.rank))
        except RuntimeError as error:
            raise Error(f"another process of the job did not answer: {error}") from error
        return messages

    def _key(self, round_number: int, rank: int) -> str:
        return f"tensorferry/{self._channel}/{round_number}/{rank}"


@contextlib.contextmanager
def together(exchange: Exchange | None) -> Iterator[None]:
    """If the block raises in any process, it raises in all, so that none waits for one that has given up."""
    try:
        yield
    except Exception as error:
        if exchange:
            exchange(f"!{error}".encode(errors="replace"))
        raise
    for rank, message in enumerate(exchange(b".") if exchange else []):
        if message.startswith(b"!"):
            raise Error(f"process {rank} failed: {message[1:].decode()}")


def new_exchange() -> Exchange | None:
    """None for a process on its own."""
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized():
        return None
    # JAX has no public name for its key-value store.
    from jax._src.distributed import global_state

    if global_state.num_processes == 1:
        return None
    return Exchange(global_state.client, global_state.process_id, global_state.num_processes)
