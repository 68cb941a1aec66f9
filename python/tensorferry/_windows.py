"""Reads through two windows of host memory: the extension fills one while the other is handed on."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from tensorferry import _core
from tensorferry._arrays import Shape
from tensorferry._errors import DamagedError

# A leaf's index, an origin and a shape.
LeafBox: TypeAlias = tuple[int, Shape, Shape]


class Window(NamedTuple):
    boxes: list[LeafBox]
    # The boxes are a part of a chunk that no window can hold. It stays open, and is not decoded again.
    is_streamed: bool
    deliver: Callable[[list[memoryview]], None]  # is given the bytes of each box, on the caller's thread


def read_windows(
    checkpoint: _core.Checkpoint,
    windows: Callable[[], Iterator[Window]],
    reserved_bytes: int,
    resources: _core.Resources,
) -> list[str]:
    """Returns notes on rounding. After damage, `windows` may be called again to start afresh."""
    has_streamed = False

    def read(streams: bool) -> list[str]:
        waiting: deque[Window] = deque()

        def requests() -> Iterator[tuple[list[LeafBox], bool]]:
            nonlocal has_streamed
            for window in windows():
                waiting.append(window)
                has_streamed |= window.is_streamed
                yield window.boxes, streams and window.is_streamed

        return checkpoint.read_windows(
            requests(), lambda buffers: waiting.popleft().deliver(buffers), reserved_bytes, resources
        )

    try:
        return read(streams=True)
    except DamagedError:
        if not has_streamed:
            raise
    # Only a second read confirms damage, and the engine makes one only of the chunks that it reads itself.
    return read(streams=False)
