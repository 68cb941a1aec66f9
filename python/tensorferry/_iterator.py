"""The state of a data iterator, stored as MaxText stores Grain's."""

import json
from typing import Any, Protocol, runtime_checkable

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._options import as_json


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


def own_state(
    checkpoint: _core.Checkpoint, iterator: Resumable | None, weights_only: bool, index: int, size: int
) -> tuple[str, list[str]]:
    """Returns this process's stored state, or an empty one with a note that says why."""
    states = checkpoint.iterator_count
    # The file is verified even if it is not used, so that the choice of a step does not depend on that.
    state = checkpoint.iterator_state(index) if index < states and not weights_only else ""
    if iterator is None or weights_only:
        reason = "only weights are restored" if weights_only else "no iterator was passed for it"
        return "", [f"the step has a data iterator's state, and {reason}"] if states else []
    if not states:
        return "", ["the checkpoint has no data iterator's state, so the iterator stays where it is"]
    if states != size:
        raise Error(
            f"the step has the data iterators of {states} processes, and this job has {size}",
            fix="restore without the iterator, and deal the data out anew from iterator_states(step)",
        )
    return state, []


def resume(iterator: Resumable | None, state: str) -> None:
    if iterator is not None and state:
        iterator.set_state(state.encode() if isinstance(iterator.get_state(), bytes) else json.loads(state))
