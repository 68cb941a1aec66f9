"""The state of a data iterator, stored as MaxText stores Grain's."""

import json
import sys
from typing import Any, Protocol, runtime_checkable

from tensorferry import _core
from tensorferry._errors import DamagedError, Error
from tensorferry._options import as_json
from tensorferry._process_group import Channel


@runtime_checkable
class Stateful(Protocol):
    def get_state(self) -> Any: ...


@runtime_checkable
class Resumable(Stateful, Protocol):
    def set_state(self, state: Any, /) -> None: ...


def state_of(iterator: Stateful | None) -> str:
    if iterator is None:
        return ""
    state = iterator.get_state()
    try:
        # Grain's DataLoader gives JSON that is encoded already.
        return json.dumps(json.loads(state) if isinstance(state, bytes) else state, default=as_json)
    except (TypeError, ValueError) as error:
        raise Error(f"the iterator's state cannot be stored as JSON: {error}") from error


def data_index(iterator: Stateful | None, channel: Channel | None) -> int:
    """Returns the number by which a job deals out its data. On TPUs it is not the id in jax.distributed."""
    if channel is None:
        return 0
    return channel.rank if iterator is None else int(sys.modules["jax"].process_index())


def own_state(
    checkpoint: _core.Checkpoint, iterator: Resumable | None, weights_only: bool, rank: int, size: int
) -> tuple[str, list[str]]:
    """Returns this process's stored state, or an empty one with a note that says why."""
    states = checkpoint.iterator_states
    if iterator is None or weights_only:
        reason = "only weights are restored" if weights_only else "no iterator was passed for it"
        return "", [f"the step has a data iterator's state, and {reason}"] if states else []
    if not states:
        return "", ["the checkpoint has no data iterator's state, so the iterator stays where it is"]
    if len(states) != size:
        raise Error(
            f"the step has the data iterators of {len(states)} processes, and this job has {size}",
            fix="restore without the iterator, and deal the data out anew from iterator_states(step)",
        )
    try:
        json.loads(states[rank])
    except ValueError as error:
        raise DamagedError(
            f"the data iterator's state beside {checkpoint.path!r} is not JSON: {error}"
        ) from error
    return states[rank], []


def resume(iterator: Resumable | None, state: str) -> None:
    if iterator is not None and state:
        iterator.set_state(state.encode() if isinstance(iterator.get_state(), bytes) else json.loads(state))
