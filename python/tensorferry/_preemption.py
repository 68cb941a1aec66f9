"""Detects the notice that a machine gets before it is preempted."""

import signal
import threading
from types import FrameType

from tensorferry._errors import Error


class Preemption:
    """Catches SIGTERM until it is closed. With several processes JAX does, and picks one step for all."""

    def __init__(self, is_distributed: bool) -> None:
        self._is_distributed = is_distributed
        self._reached = False
        if is_distributed:
            return
        if threading.current_thread() is not threading.main_thread():
            raise Error("save_on_preemption needs the manager to be made on the main thread")
        self._previous = signal.signal(signal.SIGTERM, self._notice)

    def _notice(self, number: int, frame: FrameType | None) -> None:
        self._reached = True
        if callable(self._previous):
            self._previous(number, frame)

    def reached(self, step: int) -> bool:
        if self._is_distributed and not self._reached:
            from jax.experimental import multihost_utils

            self._reached = multihost_utils.reached_preemption_sync_point(step)
        return self._reached

    def close(self) -> None:
        if not self._is_distributed and signal.getsignal(signal.SIGTERM) == self._notice:
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
