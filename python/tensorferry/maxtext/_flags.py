"""Stops a run whose checkpoint flags cannot be honoured, and keeps the config of one that goes ahead."""

import os
from collections.abc import Mapping
from typing import Any

from tensorferry._errors import Error
from tensorferry.maxtext import _allow, _record
from tensorferry.maxtext._arithmetic import OWN, dotted, parsed
from tensorferry.maxtext._patch import find, replace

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
_given: set[str] = set()


def install() -> None:
    replace("maxtext.configs.pyconfig", _prepare_for_pydantic, _initialize_pydantic)


def has_config() -> bool:
    return bool(_configs)


def is_given(flag: str) -> bool:
    return flag in _given


def current_config() -> Any:
    if not _configs:
        raise Error("Tunix's trainer was made before MaxText's config")
    return _configs[-1]


def _initialize_pydantic(stock: Any, argv: Any, config_class: Any, kwargs: dict[str, Any]) -> Any:
    _allow.words()
    _given.clear()
    _given.update(_given_flags(argv, kwargs))
    _configs[:] = [stock(argv, config_class, **kwargs)]
    return _configs[0]


def _given_flags(argv: Any, kwargs: dict[str, Any]) -> set[str]:
    """Returns the flags that the user has set, as opposed to base.yml and the model's own file."""
    pyconfig = find("maxtext.configs.pyconfig")
    file, arguments = pyconfig._resolve_or_infer_config(argv, **kwargs)
    in_files = pyconfig._get_child_yaml_keys(file)
    if OWN in in_files:
        in_files |= dotted({OWN: pyconfig._load_config(file)[OWN]}).keys()
    in_variables = {name[2:].lower() for name in os.environ if name.startswith("M_")}
    return {*parsed(arguments), *dotted(kwargs), *in_files, *in_variables}


def _prepare_for_pydantic(stock: Any, raw_keys: Any, config_class: Any) -> Any:
    """Runs after files, arguments and variables are merged, and before any service has started."""
    refuse(_unmet(raw_keys))
    _record.complete(raw_keys, _given)
    return stock(raw_keys, config_class)


def _unmet(flags: Mapping[str, Any]) -> dict[str, str]:
    unmet = {
        f"{flag}={flags[flag]}": reason
        for flag, reason in REFUSED.items()
        if str(flags.get(flag) or "none").lower() != "none"
    }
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
