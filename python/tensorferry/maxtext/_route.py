"""Decides from MaxText's flags who keeps a run's steps, and who loads its first weights."""

import os
import re
from collections.abc import Iterable
from typing import Any

from tensorferry import _core
from tensorferry._errors import Error, logger
from tensorferry.maxtext import _entry, _fit, _frozen
from tensorferry.maxtext._arithmetic import Flags, flags_for, text_of
from tensorferry.maxtext._plan import Plan

PATHWAYS = ("enable_single_controller", "colocated_python_checkpointing", "colocated_python_data_input")
ONLY_ORBAX = (
    "elastic_enabled",
    "grain_use_elastic_iterator",
    "enable_multi_tier_checkpointing",
    "use_replicator_service",
    "enable_continuous_checkpointing",
    "async_checkpointing_timeout_secs",
    "checkpoint_todelete_subdir",
    "checkpoint_todelete_full_path",
    "enable_checkpoint_cloud_logger",
    "enable_diloco",
    "use_lineage",
)
IGNORED_BY_TUNIX = (
    "enable_emergency_checkpoint",
    "enable_autocheckpoint",
    "enable_multi_tier_checkpointing",
    "enable_continuous_checkpointing",
    "checkpoint_todelete_subdir",
    "checkpoint_todelete_full_path",
)
# With these, MaxText pads, repeats, fuses, renames or leaves out weights as it loads them.
RESHAPING = (
    "prefuse_moe_weights",
    "moe_flat_fsdp_weights",
    "padded_base_moe_mlp_dim",
    "checkpoint_is_quantized",
    "lora_input_adapters_path",
    "use_lineage",
)
# Our manager honours these, or they do not concern a manager.
HONOURED = re.compile(
    r"""load_parameters_path | load_full_state_path | source_checkpoint_layout | checkpoint_conversion_fn
    | enable_checkpointing | checkpoint_dir | checkpoint_period | async_checkpointing | enable_autocheckpoint
    | max_num_checkpoints_to_keep | save_checkpoint_on_(start|completion) | enable_orbax_v1
    | enable_emergency_checkpoint | local_checkpoint_(directory|period) | enable_single_replica_ckpt_restoring
    | checkpoint_storage_(use_ocdbt|use_zarr3|(device_host_)?concurrent_gb|target_data_file_size_bytes)
    | convert_checkpoint_if_possible | load_checkpoint_only_once | safetensors_dynamic_streaming
    | standalone_checkpointer_\w+ | force_unroll | save_quantized_params_path | hf_lora_adapter_path
    | moe_tc_routing_checkpoint""",
    re.VERBOSE,
)
ABOUT_CHECKPOINTS = re.compile("checkpoint|ckpt|orbax|snapshot|replicator", re.IGNORECASE)


def decide(plan: Plan, config_class: Any) -> None:
    flags, entry = plan.flags, _entry.current
    pathways = _set_among(PATHWAYS, flags)
    if "proxy" in os.environ.get("JAX_PLATFORMS", ""):
        pathways.append(f"JAX_PLATFORMS={os.environ['JAX_PLATFORMS']}")
    loading = pathways + _reshaping(plan)
    saving = loading + _set_among(ONLY_ORBAX, flags) + _unknown(flags, config_class)
    factor = flags.get("expansion_factor_real_data", -1)
    if flags.get("dataset_type") == "grain" and float(factor) not in (-1, 1):
        saving.append(f"expansion_factor_real_data={factor}")
    plan.for_stock_loader = ", ".join(loading) or _fit.problem("weights")
    manager = "tunix" if entry.manager == "fine-tuning" else "training"
    plan.for_orbax = ", ".join(dict.fromkeys(saving)) or _fit.problem(manager, "lora", "weights")
    if not entry.manager:
        plan.for_orbax = "this module is neither pre-training nor fine-tuning"
    elif plan.for_orbax:
        logger.warning("Orbax's manager keeps the steps of this run, with the hook: %s", plan.for_orbax)
    _refuse_ignored_flags(plan)
    _frozen.carry_over(plan)
    _frozen.require_named(plan)


def _is_set(value: Any) -> bool:
    return str(value or "none").lower() != "none"


def _set_among(names: Iterable[str], flags: Flags) -> list[str]:
    return [f"{name}={flags[name]}" for name in names if _is_set(flags.get(name))]


def _reshaping(plan: Plan) -> list[str]:
    flags = plan.flags
    if flags.get("source_checkpoint_layout") == "safetensors_dynamic":
        return ["no recipe knows the model"]
    if not flags.get("load_parameters_path"):
        return []
    reasons = _set_among(RESHAPING, flags)
    if str(flags.get("attention")).startswith("vllm"):
        reasons.append(f"attention={flags['attention']}")
    if flags.get("vision_projector_type", "default") != "default":
        reasons.append(f"vision_projector_type={flags['vision_projector_type']}")
    if plan.source and not plan.is_resume and not plan.has_model and _has_scales(plan.source):
        reasons.append("the first weights are quantized")
    return reasons


def _has_scales(checkpoint: _core.Checkpoint) -> bool:
    paths = {tuple(leaf[0]) for leaf in checkpoint.leaves()}
    return any((*path[:-1], f"{path[-1]}_scale") in paths for path in paths if path)


def _unknown(flags: Flags, config_class: Any) -> list[str]:
    """Returns the changed flags that concern checkpoints by their names, or by MaxText's grouping of them."""
    groups = [group for group in config_class.__mro__ if ABOUT_CHECKPOINTS.search(group.__name__)]
    grouped = {name for group in groups for name in getattr(group, "model_fields", ())}
    defaults = defaults_of(config_class) | flags_for([])
    return [
        f"{name}={value}"
        for name, value in flags.items()
        if (name in grouped or ABOUT_CHECKPOINTS.search(name))
        and not HONOURED.fullmatch(name)
        and (_is_set(value) or _is_set(defaults.get(name)))
        and text_of(value) != text_of(defaults.get(name))
    ]


def defaults_of(config_class: Any) -> Flags:
    """Returns the values of the flags that no file sets. RL's file does not build on base.yml."""
    values = {
        name: getattr(each.default, "value", each.default) for name, each in config_class.model_fields.items()
    }
    return {
        name: value for name, value in values.items() if isinstance(value, str | float | int | list | None)
    }


def _refuse_ignored_flags(plan: Plan) -> None:
    entry, flags = _entry.current, plan.flags
    if plan.role != "trained":
        return
    if (flags.get("lora") or {}).get("enable_lora"):
        if entry is _entry.PRE_TRAINING:
            require_adapter_in_pre_training(plan)
        if entry.is_tunix_trainer and not entry.manager:
            raise Error(
                "this trainer would ignore lora.enable_lora, and train all the weights",
                fix="leave it out. Pre-training and fine-tuning train an adapter",
            )
    if not entry.is_tunix_trainer:
        return
    if (path := flags.get("load_full_state_path")) and not flags.get("load_parameters_path"):
        raise Error(
            f"this trainer would ignore load_full_state_path={path}, and start from random weights",
            fix="pass it as load_parameters_path, which takes the weights of a full state",
        )
    for flag in _set_among(IGNORED_BY_TUNIX, flags):
        logger.warning("%s has no effect in Tunix's trainers, with or without the launcher", flag)


def require_adapter_in_pre_training(plan: Plan) -> None:
    if plan.for_orbax:
        raise Error(
            f"LoRA in pre-training needs tensorferry's manager, which this rules out: {plan.for_orbax}",
            "MaxText's own pre-training makes no adapter, and would train nothing.",
            "remove that cause, or use maxtext.trainers.post_train.sft.train_sft",
        )
