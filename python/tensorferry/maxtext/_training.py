"""Patches the manager, the saves and the initial state of pre-training and of MaxText's utilities."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen

from tensorferry._initial import initialised
from tensorferry._load import Conversion, imported
from tensorferry.maxtext import _flags, _lora, _record, _sources
from tensorferry.maxtext._patch import find, replace
from tensorferry.maxtext._steps import Steps, grain_iterator, steps_of, storage

get_abstract_state = find("maxtext.utils.maxtext_utils.get_abstract_state")
reached_preemption = find("maxtext.common.checkpointing.reached_preemption")
restored_linen_to_nnx = find("maxtext.common.checkpointing.restored_linen_to_nnx")
to_checkpoint_dict = find("maxtext.common.train_state_nnx.to_checkpoint_dict")


_after_restore: list[Callable[[], None]] = []


def install() -> None:
    replace("maxtext.utils.train_utils", create_checkpoint_manager, create_rampup_manager)
    replace("maxtext.utils.maxtext_utils", setup_initial_state)
    replace(
        "maxtext.common.checkpointing",
        create_orbax_checkpoint_manager,
        latest_step,
        all_steps,
        wait_until_finished,
        save_checkpoint,
        load_state_if_possible,
    )


def create_checkpoint_manager(config: Any) -> Steps | None:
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
        manager.skip_damaged_steps()
    return manager


def create_rampup_manager(proceed: Callable[[], Any]) -> Any:
    """MaxText sizes the first batch by the newest step, and only the restore finds which step is intact."""
    rampup = proceed()
    if rampup is not None:
        _after_restore.append(lambda: vars(rampup).update(vars(proceed())))
    return rampup


def create_orbax_checkpoint_manager(
    checkpoint_dir: Any,
    enable_checkpointing: bool,
    use_async: bool,
    save_interval_steps: int,
    use_ocdbt: bool,
    use_zarr3: bool,
    max_num_checkpoints_to_keep: int | None,
) -> Steps | None:
    if not enable_checkpointing:
        return None
    steps = Steps(
        str(checkpoint_dir),
        item="items",
        asynchronous=use_async,
        save_interval_steps=save_interval_steps,
        max_to_keep=max_num_checkpoints_to_keep,
        **storage(use_ocdbt, use_zarr3),
    )
    if _flags.has_config():
        _record.attach(steps, _flags.current_config(), resumes=False)
    return steps


def latest_step(checkpoint_manager: Steps) -> int | None:
    return checkpoint_manager.latest_step()


def all_steps(checkpoint_manager: Steps) -> list[int]:
    return checkpoint_manager.all_steps()


def wait_until_finished(checkpoint_manager: Steps) -> None:
    checkpoint_manager.wait_until_finished()


def save_checkpoint(
    checkpoint_manager: Steps, step: int, state: Any, config: Any, data_iterator: Any, force: bool
) -> bool:
    if config is None:  # The utilities pass the tree as it is to be stored, and offer steps that exist.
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
        lora=_lora.record(),
        force=bool(force or is_last or is_preempted),
    )


def setup_initial_state(
    stock: Any,
    data_iterator: Any,
    config: Any,
    mesh: Any,
    checkpoint_manager: Steps | None,
    init_state_fn: Callable[[], Any],
    is_training: bool,
) -> tuple[Any, ...]:
    """MaxText would initialise a whole state beside the restored one. This makes only what is not read."""
    target, annotations, shardings = get_abstract_state(config, mesh, init_state_fn, is_training)
    if config.optimizer_memory_host_offload:
        # Such a state cannot be made by one jitted function, so MaxText makes it.
        afresh = dict(load_parameters_path="", load_full_state_path="", source_checkpoint_layout="orbax")
        target = stock(None, config.replace(**afresh), mesh, None, init_state_fn, is_training)[0]
    with linen.logical_axis_rules(config.logical_axis_rules):
        state, source = _restore(
            config, target, checkpoint_manager, data_iterator, lambda: to_checkpoint_dict(init_state_fn())
        )
        state = initialised(state, init_state_fn)
    if config.optimizer_memory_host_offload:
        state = jax.device_put(state, shardings)  # Casting the step has moved it to the device.
    return state, annotations, shardings, data_iterator, source != "nothing"


def load_state_if_possible(
    checkpoint_manager: Steps | None, data_iterator: Any, abstract_unboxed_pre_state: Any, maxtext_config: Any
) -> tuple[Any, None]:
    """Serves standalone_checkpointer, which takes a full state from it or calls setup_initial_state."""
    has_step = checkpoint_manager is not None and checkpoint_manager.latest_step() is not None
    is_orbax = maxtext_config.source_checkpoint_layout == "orbax"
    if not has_step and not (is_orbax and maxtext_config.load_full_state_path):
        return None, None
    state, _ = _restore(maxtext_config, abstract_unboxed_pre_state, checkpoint_manager, data_iterator, None)
    return {"items": state}, None


def _restore(
    config: Any, target: Any, manager: Steps | None, data_iterator: Any, init: Callable[[], Any] | None
) -> tuple[Any, str]:
    """Returns the state, whose caches are still the target's, and its source."""
    # MaxText restores the iterator only from the run's own steps: another run often used other data.
    iterator = grain_iterator(config, data_iterator)
    borrows_state = config.load_full_state_path and not (manager and manager.all_steps())
    loaded = _lora.load_state(
        to_checkpoint_dict(target),
        config,
        manager=manager,
        iterator=None if borrows_state else iterator,
        init=init,
        conversion_fn=_conversion(config.checkpoint_conversion_fn),
        **_sources.of(config),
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
