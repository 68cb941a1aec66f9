"""Adds the data's position and the LoRA record to the steps that Tunix's own manager saves and restores."""

import copy
from collections.abc import Callable
from typing import Any

import jax

from tensorferry import _core
from tensorferry._adapter import with_record
from tensorferry._errors import Error
from tensorferry._iterator import resume
from tensorferry._patch import replace
from tensorferry.maxtext import _entry, _plan
from tensorferry.maxtext._position import grain_iterator, position_of


def install() -> None:
    replace("maxtext.trainers.post_train.hooks.BaseDataHooks", load_next_train_batch)
    replace("tunix.sft.checkpoint_manager.CheckpointManager", __init__, _save_checkpointables, maybe_restore)


def load_next_train_batch(self: Any, train_ctx: Any, proceed: Callable[[], Any]) -> Any:
    """Tunix restores before it has the data, and rewinds that when training begins. This comes after both."""
    iterator = grain_iterator(self.config, self.train_data_iterator)
    position_of(train_ctx.checkpoint_manager).follow(iterator, train_ctx.iter_steps, proceed)
    return proceed()


def __init__(options: Any, proceed: Callable[..., None]) -> None:
    """Fine-tuning and DPO do not pass these two flags on, and Tunix would then keep only three steps."""
    config = _plan.latest().config
    if config is None or not _entry.current.is_tunix_trainer:
        return proceed()
    if not config.enable_checkpointing and _entry.current.manager:
        return proceed(root_directory=None)
    if config.max_num_checkpoints_to_keep and getattr(options, "max_to_keep", 0) is None:
        options = copy.copy(options)
        options.max_to_keep = config.max_num_checkpoints_to_keep
    return proceed(options=options)


def _save_checkpointables(
    self: Any, step: int, checkpointables: dict[str, Any], custom_metadata: Any, proceed: Callable[..., Any]
) -> Any:
    position = position_of(self)
    position.advance(step)
    beside = {} if position.state is None else {"iter": position}
    metadata = with_record(custom_metadata, _plan.lora_record) if _plan.lora_record else custom_metadata
    return proceed(checkpointables=beside | checkpointables, custom_metadata=metadata)


def maybe_restore(self: Any, model: Any, proceed: Callable[[], Any]) -> Any:
    step, metadata = proceed()
    if not step:
        return step, metadata
    try:
        checkpoint = _core.Checkpoint(str(self._checkpointer.directory), step, "")
    except Error as error:
        # Orbax has restored it, so it is in a form that only Orbax reads.
        if error.kind != "invalid":
            raise
        return step, metadata
    position = position_of(self)
    position.step = step
    if checkpoint.iterator_count == jax.process_count():
        resume(position, checkpoint.iterator_state(jax.process_index()))
    if _plan.lora_record:
        from tensorferry.maxtext import _lora

        _lora.require_same_adapter(model, checkpoint.path)
    return step, metadata
