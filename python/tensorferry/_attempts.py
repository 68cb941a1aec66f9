"""The checkpoints that the extension offers a job, one after another, until one is whole everywhere."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

from tensorferry import _core, _iterator
from tensorferry._errors import report
from tensorferry._process_group import Channel

Read: TypeAlias = Callable[[_core.Checkpoint, bool], tuple[dict[int, Any], list[str]]]


class Attempts:
    """The last one counts. If the block ends well, the iterator is set; either way, the notes are logged."""

    def __init__(self, read: Read, iterator: _iterator.Resumable | None, channel: Channel | None) -> None:
        self.notes: list[str] = []
        self.values: dict[int, Any] = {}
        self.checkpoint: _core.Checkpoint | None = None
        self._read = read
        self._iterator = iterator
        self._place = (channel.rank, channel.size) if channel else (0, 1)
        self._iterator_state = ""
        self._last_notes: list[str] = []

    def __call__(self, checkpoint: _core.Checkpoint, weights_only: bool = False) -> None:
        self.forget()
        state, notes = _iterator.own_state(checkpoint, self._iterator, weights_only, *self._place)
        self._last_notes = checkpoint.restore_notes()
        self.values, adaptations = self._read(checkpoint, weights_only)
        self.checkpoint, self._iterator_state = checkpoint, state
        self._last_notes += adaptations + notes

    def forget(self) -> None:
        """An attempt that worked here may have failed in another process."""
        self.values, self.checkpoint, self._iterator_state, self._last_notes = {}, None, "", []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.notes += self._last_notes
        if kind is None:
            _iterator.resume(self._iterator, self._iterator_state)
        report(self.notes)
