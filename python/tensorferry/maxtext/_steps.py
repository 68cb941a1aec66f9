"""The manager that MaxText's flags describe."""

from typing import Any

from tensorferry._errors import DamagedError
from tensorferry._manager import CheckpointManager
from tensorferry.maxtext import _plan, _record


def _limit(config: Any, flag: str) -> int | None:
    """Returns None unless the user has set the flag. Stock pre-training ignores the 8 GB of staging too."""
    gigabytes = getattr(config, flag)
    return int(gigabytes * 10**9) if gigabytes and flag in _plan.of(config).given else None


def steps_of(config: Any, **options: Any) -> CheckpointManager:
    """Every step carries the model. Raises if the run's steps hold another one."""
    usual = dict(
        save_interval_steps=config.checkpoint_period,
        max_to_keep=config.max_num_checkpoints_to_keep,
        asynchronous=config.async_checkpointing,
        memory=_limit(config, "checkpoint_storage_concurrent_gb"),
        staging_memory=_limit(config, "checkpoint_storage_device_host_concurrent_gb"),
        ocdbt=config.checkpoint_storage_use_ocdbt,
        zarr=3 if config.checkpoint_storage_use_zarr3 else 2,
    )
    steps = CheckpointManager(str(config.checkpoint_dir), **usual | options)
    # MaxText asks for the steps several times before its first save, in every process.
    steps._run.remember_steps(True)
    plan = _plan.of(config)
    if plan.record:
        _require_same_model(plan, steps)
        steps._run.set_model(*_record.model_of(plan))
    return steps


def _require_same_model(plan: _plan.Plan, steps: CheckpointManager) -> None:
    for step in reversed(steps.all_steps()):
        try:
            checkpoint = steps._run.peek(step)
        except DamagedError:
            continue
        if "run.flags" in checkpoint.provenance:
            # The restore names a tensor of the wrong shape, and no variable allows that.
            _record.require_same_model(plan, checkpoint, with_structure=False)
            return
