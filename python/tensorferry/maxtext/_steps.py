"""The manager that MaxText's flags describe, and the iterator that it saves."""

from typing import Any

from tensorferry._iterator import Resumable
from tensorferry._manager import CheckpointManager
from tensorferry.maxtext import _flags, _record


class Steps(CheckpointManager):
    def load_checkpointables(self, step: int, targets: dict[str, Any]) -> dict[str, Any]:
        """Implements the Orbax method that standalone_checkpointer calls."""
        return {"items": self.restore(step, targets["items"])}

    def skip_damaged_steps(self) -> None:
        """Reads the newest steps, so that `latest_step` is the one that a restore will take."""
        self._run.skip_damaged_steps()


def storage(use_ocdbt: bool, use_zarr3: bool) -> dict[str, Any]:
    return dict(ocdbt=use_ocdbt, zarr=3 if use_zarr3 else 2)


def _limit(config: Any, flag: str) -> int | None:
    """Returns None unless the user has set the flag. Stock pre-training ignores the 8 GB of staging too."""
    gigabytes = getattr(config, flag)
    return int(gigabytes * 10**9) if gigabytes and _flags.is_given(flag) else None


def steps_of(config: Any, **options: Any) -> Steps:
    usual = dict(
        save_interval_steps=config.checkpoint_period,
        max_to_keep=config.max_num_checkpoints_to_keep,
        asynchronous=config.async_checkpointing,
        memory=_limit(config, "checkpoint_storage_concurrent_gb"),
        staging_memory=_limit(config, "checkpoint_storage_device_host_concurrent_gb"),
        **storage(config.checkpoint_storage_use_ocdbt, config.checkpoint_storage_use_zarr3),
    )
    steps = Steps(str(config.checkpoint_dir), **usual | options)
    # MaxText asks for the steps several times before its first save, in every process.
    steps._run.remember_steps(True)
    _record.attach(steps, config, resumes=True)
    return steps


def grain_iterator(config: Any, iterator: Any) -> Resumable | None:
    """Returns None for other pipelines, whose iterators have no state, or none that holds their position."""
    while hasattr(iterator, "data_iterator"):
        iterator = iterator.data_iterator
    return getattr(iterator, "local_iterator", None) if config.dataset_type == "grain" else None
