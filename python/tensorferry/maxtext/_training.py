"""Gives pre-training's loop our manager, and makes its initial state. Orbax's managers are left alone."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from tensorferry._errors import Error
from tensorferry._initial import initialised
from tensorferry._load import Conversion, imported
from tensorferry._manager import CheckpointManager
from tensorferry._patch import find, replace
from tensorferry.maxtext import _lora, _plan, _sources
from tensorferry.maxtext._position import grain_iterator
from tensorferry.maxtext._steps import steps_of

CHECKPOINTING = "maxtext.common.checkpointing"

get_abstract_state = find("maxtext.utils.maxtext_utils.get_abstract_state")
reached_preemption = find(f"{CHECKPOINTING}.reached_preemption")
restored_linen_to_nnx = find(f"{CHECKPOINTING}.restored_linen_to_nnx")
to_checkpoint_dict = find("maxtext.common.train_state_nnx.to_checkpoint_dict")

# Other callers of MaxText's functions may use any method of Orbax's manager.
_is_in_loop = contextvars.ContextVar("is_in_loop", default=False)
_after_restore: list[Callable[[], None]] = []


def install() -> None:
    replace("maxtext.utils.train_utils", setup_train_loop, create_rampup_manager)
    replace("maxtext.utils.train_utils", create_checkpoint_manager, takes_all=True)
    replace("maxtext.utils.maxtext_utils", setup_initial_state, takes_all=True)
    replace(CHECKPOINTING, latest_step, all_steps, wait_until_finished, save_checkpoint, takes_all=True)


def setup_train_loop(config: Any, proceed: Callable[[], Any]) -> Any:
    token = _is_in_loop.set(not _plan.of(config).for_orbax)
    try:
        return proceed()
    finally:
        _is_in_loop.reset(token)


def create_checkpoint_manager(config: Any, mesh: Any, init_state_fn: Any, proceed: Callable[[], Any]) -> Any:
    if not _is_in_loop.get():
        return proceed()
    if config.enable_emergency_checkpoint:
        manager = steps_of(
            config,
            item="default",  # where Orbax's emergency manager looks
            local_directory=str(config.local_checkpoint_directory),
            local_save_interval_steps=config.local_checkpoint_period,
        )
    elif config.enable_checkpointing:
        manager = steps_of(config, item="items")
    else:
        return None
    # Before it restores, MaxText asks for the newest step, to see if the run is over.
    latest = manager.latest_step()
    if latest is not None and latest + 1 >= config.steps:
        manager._run.skip_damaged_steps()
    return manager


def create_rampup_manager(proceed: Callable[[], Any]) -> Any:
    """MaxText sizes the first batch by the newest step, and only the restore finds which step is intact."""
    rampup = proceed()
    if rampup is not None and _is_in_loop.get():
        _after_restore.append(lambda: vars(rampup).update(vars(proceed())))
    return rampup


def latest_step(checkpoint_manager: Any, proceed: Callable[[], Any]) -> Any:
    return (
        checkpoint_manager.latest_step() if isinstance(checkpoint_manager, CheckpointManager) else proceed()
    )


def all_steps(checkpoint_manager: Any, proceed: Callable[[], Any]) -> Any:
    return checkpoint_manager.all_steps() if isinstance(checkpoint_manager, CheckpointManager) else proceed()


def wait_until_finished(checkpoint_manager: Any, proceed: Callable[[], Any]) -> None:
    if isinstance(checkpoint_manager, CheckpointManager):
        checkpoint_manager.wait_until_finished()
    else:
        proceed()


def save_checkpoint(
    checkpoint_manager: Any,
    step: int,
    state: Any,
    config: Any,
    data_iterator: Any,
    force: bool,
    backup: bool,
    proceed: Callable[[], Any],
) -> Any:
    if not isinstance(checkpoint_manager, CheckpointManager):
        return proceed()
    if backup:
        raise Error("a save with backup=True needs enable_multi_tier_checkpointing")
    if config is None:  # Then the tree is as it is to be stored, and the step may exist.
        return step not in checkpoint_manager.all_steps() and checkpoint_manager.save(
            step, state, force=bool(force)
        )
    # MaxText would not save the last step again if only the local folder had it.
    is_last = config.save_checkpoint_on_completion and step == config.steps - 1
    is_preempted = config.enable_autocheckpoint and reached_preemption(checkpoint_manager, step)
    return checkpoint_manager.save(
        step,
        to_checkpoint_dict(state),
        iterator=grain_iterator(config, data_iterator),
        metadata=dict(scan_layers=config.scan_layers),
        lora=_plan.lora_record or None,
        force=bool(force or is_last or is_preempted),
    )


def setup_initial_state(
    data_iterator: Any,
    config: Any,
    mesh: Any,
    checkpoint_manager: Any,
    init_state_fn: Callable[[], Any],
    is_training: bool,
    snapshotter: Any,
    proceed: Callable[..., Any],
) -> Any:
    """MaxText would initialise a whole state beside the restored one. This makes only what is not read."""
    if not (_is_in_loop.get() or isinstance(checkpoint_manager, CheckpointManager)):
        return proceed()
    if snapshotter is not None:
        raise Error("a restore from a snapshot needs elastic_enabled")
    target, annotations, shardings = get_abstract_state(config, mesh, init_state_fn, is_training)
    if config.optimizer_memory_host_offload:
        # Such a state cannot be made by one jitted function, so MaxText makes it.
        afresh = dict(load_parameters_path="", load_full_state_path="", source_checkpoint_layout="orbax")
        target = proceed(data_iterator=None, config=config.replace(**afresh), checkpoint_manager=None)[0]
    with linen.logical_axis_rules(config.logical_axis_rules):
        state, source = _restore(
            config, target, checkpoint_manager, data_iterator, lambda: to_checkpoint_dict(init_state_fn())
        )
        state = initialised(state, init_state_fn)
    if config.optimizer_memory_host_offload:
        state = jax.device_put(state, shardings)  # Casting the step has moved it to the device.
    return state, annotations, shardings, data_iterator, source != "nothing"


def _restore(
    config: Any, target: Any, manager: CheckpointManager | None, data_iterator: Any, init: Callable[[], Any]
) -> tuple[Any, str]:
    """Returns the state, whose caches are still the target's, and its source."""
    # MaxText restores the iterator only from the run's own steps: another run often used other data.
    iterator = grain_iterator(config, data_iterator)
    borrows_state = config.load_full_state_path and not (manager and manager.all_steps())
    # The manager raises if it has steps and none is intact, so a resume never comes to the first weights.
    needs_first = config.lora.enable_lora or not (manager and _plan.of(config).is_resume)
    loaded = _lora.load_state(
        to_checkpoint_dict(target),
        config,
        manager=manager,
        iterator=None if borrows_state else iterator,
        init=init,
        conversion_fn=_conversion(config.checkpoint_conversion_fn),
        **_sources.of(config) if needs_first else {},
    )
    if borrows_state and iterator and loaded.source == "run":  # Only some local folders had the step.
        return _restore(config, target, manager, data_iterator, init)
    while _after_restore:
        _after_restore.pop()()
    return restored_linen_to_nnx(loaded.state, target), loaded.source


def _conversion(name: str | None) -> Conversion | None:
    function = imported(name or None, "checkpoint_conversion_fn")
    if function is None:
        return None

    def convert(tensors: dict[str, Any]) -> Any:
        # MaxText hands the function JAX's arrays. They stay on the host.
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return function({key: jax.device_put(tensors.pop(key)) for key in list(tensors)})

    return convert
