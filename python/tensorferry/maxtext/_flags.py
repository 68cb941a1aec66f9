"""Stops a run whose checkpoint flags cannot be honoured, and keeps the config of one that goes ahead."""

import os
from collections.abc import Mapping
from typing import Any

from tensorferry._errors import Error
from tensorferry.maxtext import _sources
from tensorferry.maxtext._patch import replace

# This is an environment variable, because MaxText refuses flags that it does not know.
ALLOW = "TENSORFERRY_LORA_ALLOW"

PATHWAYS = "under Pathways the shards are not in this process"
REPLICATOR = "it needs the replicator service; enable_emergency_checkpoint keeps a local tier without one"
ELASTIC = "elastic training restores from snapshots of its own"
OUTRIGHT = "an old step is removed outright"
REFUSED = {
    "enable_single_controller": PATHWAYS,
    "colocated_python_checkpointing": PATHWAYS,
    "colocated_python_data_input": PATHWAYS,
    "elastic_enabled": ELASTIC,
    "grain_use_elastic_iterator": "each process saves an iterator of its own",
    "enable_multi_tier_checkpointing": REPLICATOR,
    "use_replicator_service": REPLICATOR,
    "enable_continuous_checkpointing": "steps are saved by checkpoint_period",
    "enable_single_replica_ckpt_restoring": "every process reads its own shards",
    "async_checkpointing_timeout_secs": "a save has no deadline",
    "checkpoint_todelete_subdir": OUTRIGHT,
    "checkpoint_todelete_full_path": OUTRIGHT,
    "enable_checkpoint_cloud_logger": "it reports from inside Orbax",
    "enable_diloco": "DiLoCo has a checkpoint layout of its own",
    "use_lineage": "that model has a weight layout of its own",
    "lora_input_adapters_path": "serving adapters are read by a path of their own",
    "convert_checkpoint_if_possible": "load_parameters_path takes the Hugging Face model as it is",
}

_configs: list[Any] = []


def install() -> None:
    replace("maxtext.configs.pyconfig", _prepare_for_pydantic, _initialize_pydantic)


def current_config() -> Any:
    if not _configs:
        raise Error("Tunix's trainer was made before MaxText's config")
    return _configs[-1]


def _initialize_pydantic(stock: Any, argv: Any, config_class: Any, kwargs: dict[str, Any]) -> Any:
    _configs[:] = [stock(argv, config_class, **kwargs)]
    _sources.warn_of_other_settings(_configs[0])
    return _configs[0]


def _prepare_for_pydantic(stock: Any, raw_keys: Any, config_class: Any) -> Any:
    """Runs after files, arguments and variables are merged, and before any service has started."""
    flags = stock(raw_keys, config_class)
    refuse(_unmet(flags))
    return flags


def _unmet(flags: Mapping[str, Any]) -> dict[str, str]:
    unmet = {f"{flag}={flags[flag]}": reason for flag, reason in REFUSED.items() if flags.get(flag)}
    factor = flags.get("expansion_factor_real_data", -1)
    if flags.get("dataset_type") == "grain" and float(factor) not in (-1, 1):
        unmet[f"expansion_factor_real_data={factor}"] = REFUSED["grain_use_elastic_iterator"]
    if "proxy" in os.environ.get("JAX_PLATFORMS", ""):
        unmet[f"JAX_PLATFORMS={os.environ['JAX_PLATFORMS']}"] = PATHWAYS
    return unmet


def refuse(unmet: Mapping[str, str]) -> None:
    if unmet:
        lines = "".join(f"  {flag}: {reason}\n" for flag, reason in unmet.items())
        raise Error(
            f"tensorferry cannot honour:\n{lines[:-1]}", fix="leave that out, or run MaxText on its own"
        )
