"""Fine-tuning: stands in for Tunix's checkpoint manager, and resumes the data too."""

from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from tensorferry._errors import logger
from tensorferry._iterator import resume, state_of
from tensorferry._tree import flatten, flatten_values, nest
from tensorferry.maxtext import _flags, _lora, _sources
from tensorferry.maxtext._patch import find, replace
from tensorferry.maxtext._steps import grain_iterator, steps_of

OPTIMIZER = "optimizer_state"
TUNIX_KEEPS = 3


def install() -> None:
    for method in ("save", "maybe_restore", "latest_step", "close"):
        find(f"tunix.sft.checkpoint_manager.CheckpointManager.{method}")
    find("tunix.sft.checkpoint_manager").CheckpointManager = CheckpointManager
    replace("maxtext.trainers.post_train.hooks.BaseDataHooks", load_next_train_batch)


def load_next_train_batch(stock: Any, self: Any, train_ctx: Any) -> Any:
    """Tunix restores before it has the data, and rewinds that when training begins. This comes after both."""
    iterator = grain_iterator(self.config, self.train_data_iterator)
    train_ctx.checkpoint_manager.follow(iterator, train_ctx.iter_steps, lambda: stock(self, train_ctx))
    return stock(self, train_ctx)


class CheckpointManager:
    def __init__(self, root_directory: str | None = None, options: Any = None) -> None:
        config = self._config = _flags.current_config()
        if config.enable_emergency_checkpoint:
            _flags.refuse({"enable_emergency_checkpoint=True": "fine-tuning has no local tier"})
        if config.enable_autocheckpoint:
            _flags.refuse({"enable_autocheckpoint=True": "Tunix's loop does not stop for a preemption"})
        if path := _sources.of(config).get("state_path"):
            reason = (
                "fine-tuning would start from random weights; load_parameters_path takes those of a state"
            )
            _flags.refuse({f"load_full_state_path={path}": reason})
        keep = config.max_num_checkpoints_to_keep or TUNIX_KEEPS
        is_enabled = root_directory and config.enable_checkpointing
        self._steps = steps_of(config, item="model_params", max_to_keep=keep) if is_enabled else None
        self._is_following = False
        self._iterator: Any = None
        self._position = _Position()
        self._offered_step: int | None = None

    def follow(self, iterator: Any, batches_used: int, next_batch: Callable[[], Any]) -> None:
        """At the first call, moves the data to where the restored step left it."""
        if self._is_following:
            return
        self._is_following, self._iterator = True, iterator
        if iterator is not None and self._position.state is not None:
            resume(iterator, state_of(self._position))
        elif batches_used:
            logger.warning("the step holds no position in the data: reading past %d batches", batches_used)
            for _ in range(batches_used):
                next_batch()

    def save(
        self,
        step: int,
        model: Any,
        optimizer: Any = None,
        save_only_lora_params: bool = False,
        force: bool = False,
        custom_metadata: Mapping[str, Any] | None = None,
    ) -> bool:
        if self._steps is None:
            return False
        # Tunix offers its last step again after it has drawn one batch too many.
        if step != self._offered_step and self._iterator is not None:
            self._position.state = self._iterator.get_state()
        self._offered_step = step
        if not (force or self._steps.should_save(step)):
            return self._steps.save(step, None)  # It may have an earlier save's error to raise.
        tree = _as_stored(_trained(model, optimizer, save_only_lora_params))
        position = None if self._position.state is None else self._position
        return self._steps.save(
            step, tree, iterator=position, metadata=custom_metadata, lora=_lora.record(), force=force
        )

    def maybe_restore(
        self, model: Any, optimizer: Any = None, restore_only_lora_params: bool = False
    ) -> tuple[int, Any]:
        if self._steps is None or self._steps.latest_step() is None:
            return 0, {}
        target = _trained(model, optimizer, restore_only_lora_params)
        position = self._position if self._config.dataset_type == "grain" else None
        loaded = _lora.load_state(_as_stored(target), self._config, manager=self._steps, iterator=position)
        values = {leaf.path: leaf.value for leaf in flatten(loaded.state)[0]}
        leaves, build = flatten_values(target)
        state = build(values[leaf.path] for leaf in leaves)
        if optimizer is not None:
            nnx.update(optimizer, state.pop(OPTIMIZER))
        nnx.update(model, state)
        step = self._offered_step = loaded.step or 0
        return step, self._steps.metadata(step)

    def latest_step(self) -> int | None:
        return self._steps.latest_step() if self._steps else None

    def wait(self) -> None:
        if self._steps:
            self._steps.wait_until_finished()

    def close(self) -> None:
        if self._steps:
            self._steps.close()


class _Position:
    """Holds an iterator's state, detached from the iterator."""

    def __init__(self) -> None:
        self.state: Any = None

    def get_state(self) -> Any:
        return self.state

    def set_state(self, state: Any, /) -> None:
        self.state = state


def _trained(model: Any, optimizer: Any, only_adapter: bool) -> Any:
    state = nnx.state(model, nnx.LoRAParam if only_adapter else ...)
    if optimizer is not None:
        state[OPTIMIZER] = nnx.state(optimizer, nnx.optimizer.OptState)
    return state


def _as_stored(state: Any) -> Any:
    """Returns the state as plain dicts, which the manager does not convert to the Linen layout."""
    return nest((leaf.path, leaf.value) for leaf in flatten(state)[0])
