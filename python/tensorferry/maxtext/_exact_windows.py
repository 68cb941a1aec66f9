"""Gives a sliding window to just the layers that `tensorferry.sliding_layers` names.

Every attention is built as a sliding one, so that MaxText checks its kernel and sharding for that. Those that
should not slide are then made global. Under a scan one module serves several layers: if they differ, a flag
is scanned with the weights and chooses between two calls, each with a static mask, as the kernels need.
"""

import copy
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from maxtext.common.common_types import MODEL_MODE_AUTOREGRESSIVE, AttentionType
from maxtext.layers.attentions import Attention

from tensorferry._errors import Error
from tensorferry._patch import replace
from tensorferry.maxtext._plan import setting

NAME = "tensorferry.sliding_layers"
ATTENTION = "maxtext.layers.attentions.Attention"
DECODER = "maxtext.layers.nnx_decoders.NNXDecoder"
# Under these flags MaxText runs scanned layers by code that does not hand the flag on.
OWN_SCANS = ("prefetch_fsdp_weights", "local_context_parallel_strategy", "use_fused_qkv_kernel")


class Slides(nnx.Variable):  # type: ignore[misc]
    """Whether the layer at this step of a scan slides. It exists only during the scan, so no state has it."""


def install() -> None:
    replace(ATTENTION, __init__, apply_rotary_embedding)
    replace("maxtext.layers.attention_op.AttentionOp", __call__)
    replace(DECODER, _init_decoder_layers, _run_layers_sequentially)


def _pattern(config: Any) -> Any:
    return setting(config, "sliding_layers")


def _init_decoder_layers(self: Any, proceed: Any) -> None:
    proceed()
    if isinstance(pattern := _pattern(self.config), list):
        _assign(self, [bool(slides) for slides in pattern])


def __init__(config: Any, attention_type: Any, proceed: Any) -> None:
    if _pattern(config) is None or attention_type == AttentionType.FULL:  # The latter is an encoder's.
        proceed()
        return
    if config.sliding_window_size <= 0:
        raise Error(f"{NAME} needs the window's size", fix="give it as sliding_window_size")
    proceed(attention_type=AttentionType.LOCAL_SLIDING, sliding_window_size=config.sliding_window_size)


def _attentions(module: Any) -> list[Any]:
    """Returns them in the order of their layers. Gemma 2 holds a pair, whose `_local` half runs first."""
    found = [(path, node) for path, node in nnx.iter_graph(module) if isinstance(node, Attention)]
    found.sort(key=lambda each: (str(each[0][-1]).endswith("_global"), len(str(each[0])), str(each[0])))
    return [node for _, node in found]


def _assign(decoder: Any, pattern: list[bool]) -> None:
    config = decoder.config
    if config.using_pipeline_parallelism:
        raise Error(f"pipeline stages cannot follow a list in {NAME}", fix="run without pipeline parallelism")
    if config.scan_layers:
        cycle, rest = (_attentions(getattr(decoder, name, None)) for name in ("layers", "layers_remainder"))
        steps = jax.tree.leaves(nnx.state(cycle, nnx.Param))[0].shape[config.param_scan_axis] if cycle else 0
    else:
        cycle, steps = [], 0
        layers = [getattr(decoder, f"layers_{layer}") for layer in range(config.num_decoder_layers)]
        rest = [attention for layer in layers for attention in _attentions(layer)]
    scanned = steps * len(cycle)
    if len(pattern) != scanned + len(rest):
        raise Error(f"{NAME} has {len(pattern)} entries, and the model has {scanned + len(rest)} layers")
    for position, attention in enumerate(cycle):
        _set_steps(attention, pattern[position : scanned : len(cycle)])
    for attention, slides in zip(rest, pattern[scanned:], strict=True):
        _set_steps(attention, [slides])


def _set_steps(attention: Any, slides: list[bool]) -> None:
    """`slides` has an entry for each layer that this module serves."""
    if all(slides):
        return
    attention.attention_type = AttentionType.GLOBAL
    if not any(slides):
        attention.attention_op.attention_type = AttentionType.GLOBAL
        attention.rotary_embedding = attention.init_rotary_embedding()
        return
    for flag in OWN_SCANS:
        if value := getattr(attention.config, flag):
            raise Error(
                f"with {flag}={value}, scanned layers cannot differ as {NAME} says",
                fix=f"run without {flag}, or with scan_layers=false",
            )
    attention.global_rotary_embedding = attention.init_rotary_embedding()
    attention.attention_type = AttentionType.LOCAL_SLIDING
    attention.slides_by_step = attention.attention_op.slides_by_step = tuple(slides)


def _varying(layers: Any) -> list[Any]:
    return [node for _, node in nnx.iter_graph(layers) if isinstance(node, nnx.Module) and _varies(node)]


def _varies(module: Any) -> bool:
    return "slides_by_step" in vars(module)


def _run_layers_sequentially(layers: Any, proceed: Any) -> Any:
    if not _varying(layers):
        return proceed()
    flagged = nnx.clone(layers)
    for module in _varying(flagged):
        module.slides = Slides(jnp.asarray(module.slides_by_step))
    carry, updated, *rest = proceed(layers=flagged)
    if updated is flagged:
        nnx.update(layers, nnx.state(updated, nnx.Not(nnx.Any(Slides, nnx.Param, nnx.RngState))))
        return carry, layers, *rest
    # MaxText returns new modules from the pass in which qwix adds LoRA's factors.
    for module in _varying(updated):
        del module.slides
    return carry, updated, *rest


def _slides(module: Any) -> Any:
    if "slides" not in vars(module):
        raise Error(
            f"MaxText runs its scanned layers in a way that {NAME} cannot follow", fix="use scan_layers=false"
        )
    return module.slides[...]


def apply_rotary_embedding(self: Any, inputs: Any, inputs_positions: Any, proceed: Any) -> Any:
    if not _varies(self):
        return proceed()
    return jax.lax.cond(
        _slides(self), proceed, lambda: self.global_rotary_embedding(inputs, inputs_positions)
    )


def __call__(self: Any, model_mode: str, proceed: Any) -> Any:
    is_decoding = (
        model_mode == MODEL_MODE_AUTOREGRESSIVE and self.attention_type == AttentionType.LOCAL_SLIDING
    )
    if is_decoding and self.attention_kernel == "flash" and _pattern(self.config) is not None:
        raise Error(
            f"attention=flash does not know the positions in its cache, so it cannot decode with {NAME}",
            fix="run with attention=dot_product or attention=autoselected",
        )
    if not _varies(self):
        return proceed()
    unwindowed = copy.copy(self)
    unwindowed.attention_type = AttentionType.GLOBAL
    return jax.lax.cond(_slides(self), proceed, lambda: proceed(self=unwindowed))
