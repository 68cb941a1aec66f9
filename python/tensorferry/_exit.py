"""Finishes the last save when a script exits or drops its manager, or reports why it failed."""

import atexit
import contextlib
import functools
import os
import signal
import sys
import weakref
from collections.abc import Callable
from typing import NoReturn

from tensorferry import _core
from tensorferry._errors import logger, report


def finish_with(owner: object, run: _core.Run) -> None:
    """Arranges to wait for `run` when `owner` is dropped, or else when the process exits."""
    at_exit = functools.partial(_finish_at_exit, run)
    # Exit handlers run newest first, and this one must come before jax.distributed shuts down.
    atexit.register(at_exit)
    weakref.finalize(owner, _finish_dropped, run, at_exit).atexit = False


def _finish(run: _core.Run) -> None:
    if run.is_inherited:
        return
    for wait in (run.wait_for_save, run.drain):
        try:
            wait()
        except Exception as error:  # A failed copy from a device raises JAX's own error.
            logger.error("the last save failed: %s", error)
            _core.fail_at_exit()
    report(run.take_notes())


def _finish_dropped(run: _core.Run, at_exit: Callable[[], None]) -> None:
    """If the wait is interrupted, the exit handler keeps the save alive."""
    _finish(run)
    atexit.unregister(at_exit)


def _finish_at_exit(run: _core.Run) -> None:
    try:
        if _was_interrupted_twice() and not run.is_inherited and run.is_busy():
            raise KeyboardInterrupt
        _finish(run)
    except KeyboardInterrupt:
        _abandon(128 + signal.SIGINT)
    except SystemExit:  # It comes from a signal handler.
        _abandon(1)


def _was_interrupted_twice() -> bool:
    """Returns whether the program is dying of a second Ctrl-C, which ended a wait such as `close`."""
    last = getattr(sys, "last_value", None)
    return isinstance(last, KeyboardInterrupt) and isinstance(last.__context__, KeyboardInterrupt)


def _abandon(status: int) -> NoReturn:
    """Ends the process as a kill would, since the interpreter cannot shut down under the save's threads."""
    logger.error("the last save was interrupted, and is abandoned")
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(status)
