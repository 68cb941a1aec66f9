"""Moves a resumed distillation past the batches that it has used, unless MaxText has restored the data."""

from collections.abc import Callable
from typing import Any

from tensorferry._patch import replace
from tensorferry.maxtext._position import read_past

UTILS = "maxtext.trainers.post_train.distillation.distillation_utils"

_batches_used = 0


def install() -> None:
    replace(f"{UTILS}.MaxTextCheckpointManager", maybe_restore, restore_iterator)
    replace(f"{UTILS}.MaxTextToTunixIterator", __init__)


def maybe_restore(self: Any, proceed: Callable[[], Any]) -> Any:
    global _batches_used
    step, metadata = proceed()
    _batches_used = step * self.student_config.gradient_accumulation_steps
    return step, metadata


def restore_iterator(proceed: Callable[[], Any]) -> Any:
    global _batches_used
    iterator = proceed()
    if iterator is not None:
        _batches_used = 0
    return iterator


def __init__(maxtext_iterator: Any, proceed: Callable[[], None]) -> None:
    """The training data is wrapped first, and the evaluation's after it."""
    global _batches_used
    read_past(_batches_used, lambda: next(maxtext_iterator, None))
    _batches_used = 0
    proceed()
