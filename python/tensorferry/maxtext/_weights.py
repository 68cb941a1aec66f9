"""Patches how MaxText loads weights alone, so that they may come from any checkpoint of the model."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
from flax import linen, nnx

import tensorferry
from tensorferry import _core
from tensorferry._errors import Error, logger
from tensorferry._initial import initialised
from tensorferry._patch import find, replace
from tensorferry.maxtext import _entry, _frozen, _plan, _sources

CREATION = "maxtext.utils.model_creation_utils"
NOT_STORED = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.BatchStat)
# These say how Orbax is to read. The engine finds the format by itself, and replicas share the reading.
READING_HINTS = {
    "checkpoint_storage_concurrent_gb",
    "use_ocdbt",
    "use_zarr3",
    "enable_single_replica_ckpt_restoring",
}

create_nnx_abstract_model = find(f"{CREATION}.create_nnx_abstract_model")
verify_and_sync_scan_layers = find(f"{CREATION}.verify_and_sync_scan_layers")


def install() -> None:
    replace(CREATION, from_pretrained)
    replace("maxtext.common.checkpointing", load_checkpoint_metadata, load_params_from_path)


def from_pretrained(
    config: Any,
    mesh: Any,
    devices: Any,
    model_mode: str,
    rng_key: Any,
    wrap_with_tunix_adapter: bool,
    tokenizer_pad_id: int | None,
    quant_mode_str: str,
    unknown: list[str],
    proceed: Callable[[], Any],
) -> Any:
    """MaxText would first initialise the weights that it is about to read."""
    plan = _plan.of(config)
    is_for_vllm = config.attention.startswith("vllm")
    if model_mode != "train" and not is_for_vllm:
        _refuse_adapter_in_decoding(config)
    if wrap_with_tunix_adapter:
        _list_for_tunix(plan)
    if plan.for_stock_loader:
        made = proceed()
    elif unknown:
        made = _by_stock(str(config.load_parameters_path), unknown, proceed)
    elif "weights_path" not in (source := _own_steps(plan) or _sources.of(config)):
        made = proceed()
    else:
        config = _with_layout(config, plan)
        model, models_mesh = _loaded(config, source, (mesh, devices, model_mode, rng_key), quant_mode_str)
        if wrap_with_tunix_adapter:
            with jax.set_mesh(models_mesh):
                model = _with_tunix_adapter(model, config, tokenizer_pad_id)
        made = model if mesh else (model, models_mesh)
    if model_mode == "train" and not is_for_vllm:
        _frozen.require_unchanged(plan, made if mesh else made[0])
    return made


def _refuse_adapter_in_decoding(config: Any) -> None:
    if config.lora.lora_restore_path:
        raise Error(
            "decoding would ignore lora.lora_restore_path",
            fix="merge the adapter, and decode from that:\n"
            "  tensorferry convert BASE MERGED --to maxtext --adapter ADAPTER",
        )


def _with_layout(config: Any, plan: _plan.Plan) -> Any:
    """With no scan_layers flag MaxText takes the checkpoint's layout. With one, the restore adapts."""
    flags = {*plan.given, *getattr(config, "_pydantic_config", config).model_fields_set}
    return config if "scan_layers" in flags else verify_and_sync_scan_layers(config)


def _loaded(config: Any, source: dict[str, Any], how: tuple[Any, ...], quant_mode: str) -> tuple[Any, Any]:
    """Returns the model and its mesh. `how` is MaxText's mesh, devices, model mode and key."""
    create, abstract = create_nnx_abstract_model(config, *how, quant_mode_str=quant_mode)
    mesh = how[0] or abstract.mesh
    graph, others, weights = nnx.split(abstract, NOT_STORED, ...)
    weights = tensorferry.load_state(weights, **source).state
    with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
        return nnx.merge(graph, weights, initialised(others, create)), mesh


def _own_steps(plan: _plan.Plan) -> dict[str, Any] | None:
    """Tunix restores the run's step only after the model is made. A step of all weights needs no base."""
    entry, config = _entry.current, plan.config
    if not entry.is_tunix_trainer or entry.has_reference or plan.role != "trained":
        return None
    if config.lora.enable_lora or config.learn_to_init_mode or not config.enable_checkpointing:
        return None
    run = str(config.checkpoint_dir)
    if not _core.is_run(run):
        return None
    logger.info("resuming in two loads: first the weights alone, then the full state with the optimizer")
    return dict(weights_path=run)


def _list_for_tunix(plan: _plan.Plan) -> None:
    """MaxText's adapter for Tunix looks up a config by model_name, and has none for Llama 2 or Mistral."""
    if text := plan.model_config:
        configs = find("maxtext.integration.tunix.tunix_adapter.HF_MODEL_CONFIGS")
        configs.setdefault(plan.config.model_name, SimpleNamespace(to_dict=lambda: json.loads(text)))


def _with_tunix_adapter(model: Any, config: Any, pad_id: int | None) -> Any:
    creation = find(CREATION)
    if hasattr(creation, "apply_tunix_adapter"):
        return creation.apply_tunix_adapter(model, config, pad_id)
    # MaxText 0.2.5 does this inside from_pretrained.
    is_mapped = "maxtext_config" not in config.vllm_additional_config
    adapter = find(f"{CREATION}.TunixMaxTextAdapter")(model, use_no_op_mappings=not is_mapped, pad_id=pad_id)
    adapter.config = None
    return adapter


def load_params_from_path(
    load_parameters_from_path: Any,
    abstract_unboxed_params: Any,
    unknown: list[str],
    proceed: Callable[[], Any],
) -> Any:
    plan, path = _plan.latest(), str(load_parameters_from_path)
    if plan.for_stock_loader:
        return proceed()
    if further := sorted(set(unknown) - READING_HINTS):
        return _by_stock(path, further, proceed)
    path = _sources.at_planned_commit(path, plan)
    checkpoint = _sources.opened(path)
    model = _sources.name_for(checkpoint, plan.flags) if checkpoint and plan.flags else None
    return tensorferry.load_state(abstract_unboxed_params, weights_path=path, model=model).state


def _by_stock(path: str, arguments: list[str], proceed: Callable[[], Any]) -> Any:
    """Only MaxText knows what these arguments mean, so it loads, through the hook."""
    checkpoint = _sources.opened(path)
    if checkpoint and checkpoint.is_safetensors:
        raise Error(
            f"with the argument {arguments[0]}, MaxText loads the weights itself, and cannot read {path!r}",
            fix=f"load a conversion of it:\n  tensorferry convert {path} DESTINATION",
        )
    return proceed()


def load_checkpoint_metadata(checkpoint_dir_path: Any, unknown: list[str], proceed: Callable[[], Any]) -> Any:
    """Returns {} for a non-checkpoint, which the following restore reports. A failure to read raises."""
    if unknown:
        return proceed()
    checkpoint = _core.open_if_checkpoint(str(checkpoint_dir_path))
    return json.loads(checkpoint.metadata) if checkpoint else {}
