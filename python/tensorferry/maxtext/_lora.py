"""Patches how MaxText makes, loads and saves the adapter when lora.enable_lora is set."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from flax import linen, nnx

import tensorferry
from tensorferry import Loaded, _core
from tensorferry._adapter import record_in, uses_of
from tensorferry._errors import Error
from tensorferry._fingerprint import Fingerprint, base_record
from tensorferry._options import model_options
from tensorferry._patch import find, replace
from tensorferry._quantized import FIELDS
from tensorferry._tree import flatten
from tensorferry.maxtext import _allow, _plan, _route, _sources
from tensorferry.maxtext._adapted import Adapted

UTILS = "maxtext.utils.lora_utils"

default_pattern = find(f"{UTILS}._get_lora_module_path")

_record = _plan.lora_record


def install() -> None:
    replace(UTILS, apply_lora_to_model, restore_lora_from_path)
    replace("maxtext.utils.train_utils", setup_train_loop)
    replace("maxtext.utils.sharding", assert_params_sufficiently_sharded)
    replace("maxtext.utils.max_utils", l2norm_pytree)
    replace("maxtext.utils.gradient_accumulation", gradient_accumulation_loss_and_grad)


def load_state(target: Any, config: Any, **keywords: Any) -> Loaded:
    _require_enabled(config)
    if not config.lora.enable_lora:
        return tensorferry.load_state(target, **keywords)
    if not _record:
        raise Error("lora.enable_lora is set, but only pre-training and fine-tuning make an adapter")
    adapter = str(config.lora.lora_restore_path)
    loaded = tensorferry.load_state(
        target, adapter_path=adapter, lora=_record, allow_changed=_allow.lora_changes(), **keywords
    )
    _record.update(loaded.lora or {})
    return loaded


def require_same_adapter(model: Any, step: str) -> None:
    """Raises if the step that Orbax has restored was trained with another alpha, base or quantization."""
    target = nnx.state(model, nnx.LoRAParam)
    loaded = tensorferry.load_state(
        target, adapter_path=step, lora=_record, allow_changed=_allow.lora_changes()
    )
    _record.update(loaded.lora or {})


def _require_enabled(config: Any) -> None:
    if config.lora.lora_restore_path and not config.lora.enable_lora:
        raise Error("lora.lora_restore_path is set, but lora.enable_lora is not")


def _begin(config: Any) -> None:
    """Flags that are not given come from the adapter that the run starts from."""
    flags, stored = config.lora, {}
    if flags.lora_restore_path:
        base = _sources.of(config)
        adapter = _core.Checkpoint(str(flags.lora_restore_path), None, "").with_maxtext_factors(
            base.get("weights_path", ""), config.scan_layers, model_options(None, base.get("model"), None)
        )
        stored = record_in(adapter.metadata)
    _record.clear()
    _record.update(
        enable_lora=True,
        lora_rank=flags.lora_rank or stored.get("lora_rank"),
        lora_alpha=flags.lora_alpha or stored.get("lora_alpha"),
        lora_module_path=flags.lora_module_path or stored.get("lora_module_path") or default_pattern(config),
        lora_weight_qtype=flags.lora_weight_qtype or None,
        lora_tile_size=(flags.lora_weight_qtype and flags.lora_tile_size) or None,
    )
    if lacking := [f"lora.{name}" for name in ("lora_rank", "lora_alpha") if not _record[name]]:
        raise Error(f"lora.enable_lora needs {' and '.join(lacking)} above 0")


def setup_train_loop(config: Any, proceed: Callable[[], Any]) -> Any:
    """Pre-training gives its optimizer only the adapter, but never makes one."""
    if not config.lora.enable_lora:
        _require_enabled(config)
        return proceed()
    _route.require_adapter_in_pre_training(_plan.of(config))
    _begin(config)
    creation = find("maxtext.utils.model_creation_utils")
    create_base = creation.create_nnx_abstract_model

    def create_adapted(config: Any, mesh: Any, *more: Any, **keywords: Any) -> tuple[Callable[[], Any], Any]:
        create, base = create_base(config, mesh, *more, **keywords)
        with linen.logical_axis_rules(config.logical_axis_rules):
            adapted = Adapted(base, mesh, config, _record)
        return lambda: adapted.traced(create()), adapted.abstract

    with mock.patch.object(creation, "create_nnx_abstract_model", create_adapted):
        return proceed()


def assert_params_sufficiently_sharded(params: Any, proceed: Callable[..., Any]) -> None:
    """Factors are replicated on purpose, and so are scales whose tiles do not divide among the devices."""

    def counts(path: tuple[Any, ...], variable: Any) -> bool:
        is_scale = path[-2:-1] == ("array",) and path[-1] in FIELDS[1:]
        return not is_scale and not isinstance(variable, nnx.LoRAParam)

    proceed(params=nnx.filter_state(params, counts) if _record else params)


def l2norm_pytree(x: Any, proceed: Callable[..., Any]) -> Any:
    """The logged norm of the weights leaves the quantized ones out. With 4-bit ones it would raise."""
    if _record.get("lora_weight_qtype") and isinstance(x, nnx.State):
        x = nnx.filter_state(x, lambda path, _: path[-2:-1] != ("array",))
    return proceed(x=x)


def gradient_accumulation_loss_and_grad(
    _loss_fn: Any, config: Any, model: Any, params_shardings: Any, proceed: Callable[..., Any]
) -> Any:
    """MaxText would differentiate the base too, and clip by that norm. It is shown a model with no base."""
    if not config.lora.enable_lora:
        return proceed()
    graph, factors, base, rest = nnx.split(model, nnx.LoRAParam, nnx.Param, ...)
    paths = set(nnx.to_flat_state(factors).paths)
    placed = nnx.to_flat_state(params_shardings)
    shardings = nnx.from_flat_state([(("factors", *path), each) for path, each in placed if path in paths])

    @functools.wraps(_loss_fn)
    def loss_of(part: Any, *args: Any, **keywords: Any) -> Any:
        own_base = jax.tree.map(lambda weight: weight, base)  # A variable belongs to one trace.
        return _loss_fn(nnx.merge(graph, part.factors, own_base, part.rest), *args, **keywords)

    part = nnx.Dict(factors=nnx.data(factors), rest=nnx.data(rest))
    loss, aux, gradients = proceed(_loss_fn=loss_of, model=part, params_shardings=shardings)
    return loss, aux, gradients["factors"]


def apply_lora_to_model(
    model: Any, mesh: Any, mt_config: Any, unknown: list[str], proceed: Callable[[], Any]
) -> Any:
    """Fine-tuning has loaded the base by now."""
    if unknown or _plan.of(mt_config).for_stock_loader:
        return proceed()
    if not mt_config.lora.enable_lora:
        return model
    _begin(mt_config)
    source = _sources.of(mt_config)
    base = _sources.opened(source.get("weights_path", ""))
    _record["base"] = base_record(base, model_options(None, source["model"], None), _fingerprint_of(model))
    return Adapted(model, mesh, mt_config, _record).made_from(model)


def _fingerprint_of(model: Any) -> Fingerprint:
    leaves = flatten(nnx.state(model))[0]
    weights = [leaf for leaf, use in zip(leaves, uses_of(leaves), strict=True) if use == "weight"]
    fingerprint = Fingerprint(weights)
    for leaf in weights:
        fingerprint.add(leaf.path, leaf.value)
    return fingerprint


def restore_lora_from_path(model: Any, mt_config: Any, unknown: list[str], proceed: Callable[[], Any]) -> Any:
    _require_enabled(mt_config)
    # The model's own shardings say what the mesh would. With no record, MaxText has made the adapter.
    if set(unknown) - {"mesh"} or not _record:
        return proceed()
    # Pre-training, which passes a state, has read it with the rest, unless it has resumed from a later one.
    if mt_config.lora.lora_restore_path and not isinstance(model, nnx.State):
        # The base is named only for its config.json, which a PEFT folder needs.
        nnx.update(
            model, load_state(nnx.state(model, nnx.LoRAParam), mt_config, **_sources.of(mt_config)).state
        )
    return model
