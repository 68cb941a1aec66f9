"""Stands in for Tunix's checkpoint manager in fine-tuning."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from tensorferry._errors import Error
from tensorferry._patch import UnfitError, find, require_all_taken
from tensorferry._tree import flatten, flatten_values, nest
from tensorferry.maxtext import _lora, _plan
from tensorferry.maxtext._position import position_of
from tensorferry.maxtext._steps import steps_of

STOCK = "tunix.sft.checkpoint_manager.CheckpointManager"
OPTIMIZER = "optimizer_state"
TUNIX_KEEPS = 3


def install() -> None:
    stock = find(STOCK)
    for name in ("__init__", *(name for name in vars(stock) if not name.startswith("_"))):
        if not hasattr(CheckpointManager, name):
            raise UnfitError(f"tensorferry does not know {STOCK}.{name}")
        require_all_taken(f"{STOCK}.{name}", getattr(CheckpointManager, name))

    def choose(cls: type, *args: Any, **keywords: Any) -> Any:
        plan = _plan.latest()
        is_ours = cls is stock and plan.config and not plan.for_orbax
        return CheckpointManager(*args, **keywords) if is_ours else object.__new__(cls)

    stock.__new__ = choose


class CheckpointManager:
    def __init__(self, root_directory: str | None = None, options: Any = None) -> None:
        """MaxText has made both arguments from the flags, which are read here."""
        config = self._config = _plan.latest().config
        keep = config.max_num_checkpoints_to_keep or TUNIX_KEEPS
        is_enabled = root_directory and config.enable_checkpointing
        self._steps = steps_of(config, item="model_params", max_to_keep=keep) if is_enabled else None
        self._position = position_of(self)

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
        self._position.advance(step)
        if not (force or self._steps.should_save(step)):
            return self._steps.save(step, None)  # It may have an earlier save's error to raise.
        tree = _as_stored(_trained(model, optimizer, save_only_lora_params))
        position = None if self._position.state is None else self._position
        lora = _plan.lora_record or None
        return self._steps.save(
            step, tree, iterator=position, metadata=custom_metadata, lora=lora, force=force
        )

    def maybe_restore(
        self,
        model: Any,
        optimizer: Any = None,
        step: int | None = None,
        restore_only_lora_params: bool = False,
    ) -> tuple[int, Any]:
        if step is not None:
            raise Error(f"the launcher resumes fine-tuning from the newest intact step, not from step {step}")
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
        step = self._position.step = loaded.step or 0
        return step, self._steps.metadata(step)

    def latest_step(self) -> int | None:
        return self._steps.latest_step() if self._steps else None

    def wait(self) -> None:
        if self._steps:
            self._steps.wait_until_finished()

    def close(self) -> None:
        if self._steps:
            self._steps.close()


def _trained(model: Any, optimizer: Any, only_adapter: bool) -> Any:
    state = nnx.state(model, nnx.LoRAParam if only_adapter else ...)
    if optimizer is not None:
        state[OPTIMIZER] = nnx.state(optimizer, nnx.optimizer.OptState)
    return state


def _as_stored(state: Any) -> Any:
    """Returns the state as plain dicts, which the manager does not convert to the Linen layout."""
    return nest((leaf.path, leaf.value) for leaf in flatten(state)[0])
