"""Patches how decoding and fine-tuning load weights alone."""

import json
from typing import Any

import jax
from flax import linen, nnx

import tensorferry
from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._initial import initialised
from tensorferry.maxtext import _sources
from tensorferry.maxtext._patch import find, replace

CREATION = "maxtext.utils.model_creation_utils"
NOT_STORED = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.BatchStat)

apply_tunix_adapter = find(f"{CREATION}.apply_tunix_adapter")
create_nnx_abstract_model = find(f"{CREATION}.create_nnx_abstract_model")
verify_and_sync_scan_layers = find(f"{CREATION}.verify_and_sync_scan_layers")


def install() -> None:
    replace(CREATION, from_pretrained)
    replace("maxtext.common.checkpointing", load_checkpoint_metadata, load_params_from_path)


def from_pretrained(
    stock: Any,
    config: Any,
    mesh: Any,
    devices: Any,
    model_mode: str,
    rng_key: Any,
    wrap_with_tunix_adapter: bool,
    tokenizer_pad_id: int | None,
    quant_mode_str: str,
) -> Any:
    """MaxText would first initialise the weights that it is about to read."""
    if model_mode != "train" and config.lora.lora_restore_path:
        raise Error(
            "decoding would ignore lora.lora_restore_path",
            fix="merge the adapter, and decode from that:\n"
            "  tensorferry convert BASE MERGED --to maxtext --adapter ADAPTER",
        )
    source = _sources.of(config)
    # Tunix restores the run's step only after the model is made. A full step needs no base for that.
    is_full_tuning = _sources.entry_point.fine_tunes and not config.lora.enable_lora
    if is_full_tuning and _core.is_run(str(config.checkpoint_dir)) and config.enable_checkpointing:
        source = dict(weights_path=str(config.checkpoint_dir))
    how = mesh, devices, model_mode, rng_key
    if "weights_path" not in source:
        return stock(config, *how, wrap_with_tunix_adapter, tokenizer_pad_id, quant_mode_str=quant_mode_str)
    # With no scan_layers flag MaxText takes the checkpoint's layout. With one, the restore adapts.
    if "scan_layers" not in getattr(config, "_pydantic_config", config).model_fields_set:
        config = verify_and_sync_scan_layers(config)
    create, abstract = create_nnx_abstract_model(config, *how, quant_mode_str=quant_mode_str)
    models_mesh = mesh or abstract.mesh
    graph, others, weights = nnx.split(abstract, NOT_STORED, ...)
    weights = tensorferry.load_state(weights, **source).state
    with jax.set_mesh(models_mesh), linen.logical_axis_rules(config.logical_axis_rules):
        model = nnx.merge(graph, weights, initialised(others, create))
    if wrap_with_tunix_adapter:
        with models_mesh:
            model = apply_tunix_adapter(model, config, tokenizer_pad_id)
    return model if mesh else (model, models_mesh)


def load_params_from_path(load_parameters_from_path: Any, abstract_unboxed_params: Any) -> Any:
    return tensorferry.load_state(abstract_unboxed_params, weights_path=str(load_parameters_from_path)).state


def load_checkpoint_metadata(checkpoint_dir_path: Any) -> Any:
    """Returns {} for a non-checkpoint, which the following restore reports. A failure to read raises."""
    checkpoint = _core.open_if_checkpoint(str(checkpoint_dir_path))
    return json.loads(checkpoint.metadata) if checkpoint else {}
