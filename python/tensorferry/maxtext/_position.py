"""Follows the position in the data for Tunix's trainers, which would start their data again on a resume."""

from collections.abc import Awaitable, Callable
from typing import Any

import jax

from tensorferry._errors import logger
from tensorferry._iterator import Resumable, resume, state_of


class Position:
    """Holds an iterator's state as it was at a step. It is also one of Orbax's stateful checkpointables."""

    def __init__(self) -> None:
        self.state: Any = None
        self.step: int | None = None
        self._iterator: Resumable | None = None
        self._is_following = False

    def get_state(self) -> Any:
        return self.state

    def set_state(self, state: Any, /) -> None:
        self.state = state

    def follow(self, iterator: Resumable | None, batches_used: int, next_batch: Callable[[], Any]) -> None:
        """At the first call, moves the data to where the restored step left it."""
        if self._is_following:
            return
        self._is_following, self._iterator = True, iterator
        if iterator is not None and self.state is not None:
            resume(iterator, state_of(self))
        else:
            read_past(batches_used, next_batch)

    def advance(self, step: int) -> None:
        # Tunix offers its last step again after it has drawn one batch too many.
        if step != self.step and self._iterator is not None:
            self.state = self._iterator.get_state()
        self.step = step

    async def save(self, directory: Any) -> Awaitable[None]:
        text, name = state_of(self), f"process_{jax.process_index()}-of-{jax.process_count()}.json"

        async def write() -> None:
            (await directory.await_creation() / name).write_text(text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        raise TypeError("a position is restored with set_state")


def position_of(manager: Any) -> Position:
    """`manager` is Tunix's checkpoint manager, or ours in its place."""
    position: Position = vars(manager).setdefault("_tensorferry_position", Position())
    return position


def read_past(batches: int, next_batch: Callable[[], Any]) -> None:
    if batches:
        logger.warning("the step holds no position in the data: reading past %d batches", batches)
    for _ in range(batches):
        next_batch()


def grain_iterator(config: Any, iterator: Any) -> Resumable | None:
    """Returns None for other pipelines, whose iterators have no state, or none that holds their position."""
    while hasattr(iterator, "data_iterator"):
        iterator = iterator.data_iterator
    is_local = config.dataset_type == "grain" and not config.colocated_python_data_input
    return getattr(iterator, "local_iterator", None) if is_local else None
