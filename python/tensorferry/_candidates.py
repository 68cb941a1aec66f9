"""Drives every restore: the extension offers checkpoints in turn, until one is intact in all processes."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

from tensorferry import _core, _iterator
from tensorferry._errors import Routine, report
from tensorferry._process_group import Channel, is_alone, process_index

Read: TypeAlias = Callable[[_core.Checkpoint, bool], tuple[dict[int, Any], list[str]]]
# Returns the checkpoint to read in place of the one that was opened, and whether only its weights count.
Prepare: TypeAlias = Callable[[_core.Checkpoint], tuple[_core.Checkpoint, bool]]


class Candidates:
    """Keeps the last candidate's result. On exit it logs the notes and, on success, sets the iterator."""

    values: dict[int, Any]
    checkpoint: _core.Checkpoint | None
    _last_notes: list[str]

    def __init__(self, read: Read, iterator: _iterator.Resumable | None, channel: Channel | None) -> None:
        self.notes: list[str] = []
        self._read, self._iterator, self._channel = read, iterator, channel
        self._place = process_index(channel), channel.size if channel else 1
        self._forget()

    def from_run(self, run: _core.Run, step: int | None) -> bool:
        """Returns False if the run has no step."""
        if run.restore(step, self._try, self.notes) is None:
            self._forget()
        return self.checkpoint is not None

    def from_path(
        self,
        path: str,
        wants_optimizer: bool,
        step: int | None = None,
        item: str = "",
        prepare: Prepare = lambda checkpoint: (checkpoint, False),
    ) -> None:
        def attempt(checkpoint: _core.Checkpoint) -> None:
            self._try(*prepare(checkpoint))

        # Processes that do not communicate could choose different steps.
        may_choose = self._channel is not None or is_alone()
        _core.restore(path, step, item, wants_optimizer, may_choose, self._channel, attempt, self.notes)

    def _try(self, checkpoint: _core.Checkpoint, weights_only: bool = False) -> None:
        self._forget()
        state, notes = _iterator.own_state(checkpoint, self._iterator, weights_only, *self._place)
        self._last_notes = checkpoint.restore_notes()
        self.values, adaptations = self._read(checkpoint, weights_only)
        self.checkpoint, self._iterator_state = checkpoint, state
        self._last_notes += adaptations + (list(map(Routine, notes)) if weights_only else notes)

    def _forget(self) -> None:
        """Drops the last candidate, which may have worked here but failed in another process."""
        self.values, self.checkpoint, self._iterator_state, self._last_notes = {}, None, "", []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.notes += self._last_notes
        if kind is None:
            _iterator.resume(self._iterator, self._iterator_state)
        report(self.notes)
