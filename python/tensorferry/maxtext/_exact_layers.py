"""Patches the constants and the routing that MaxText fixes and config.json does not."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from maxtext.common.common_types import AttentionType

from tensorferry._errors import Error
from tensorferry.maxtext._patch import replace

EXPERTS = "maxtext.layers.moe.RoutedMoE"
# For each setting that a constructor already takes: the class, and the parameter.
PARAMETERS = dict(
    attn_scale=("maxtext.layers.attentions.Attention", "temperature_tuning_scale"),
    floor_scale=("maxtext.layers.attentions.Attention", "temperature_tuning_floor_scale"),
    norm_epsilon=("maxtext.layers.normalizations.RMSNorm", "epsilon"),
    latent_epsilon=("maxtext.layers.attention_mla.MLA", "lora_norm_epsilon"),
)


def install(settings: Mapping[str, Any]) -> None:
    for key, (owner, parameter) in PARAMETERS.items():
        if key in settings:
            _construct_with(owner, {parameter: settings[key]})
    if "query_scale" in settings or "query_growth" in settings:
        _scale_queries(settings.get("query_scale", 1), settings.get("query_growth"))
    if "logit_cap" in settings:
        _cap_logits(settings["logit_cap"])
    if "expert_groups" in settings:
        _limit_groups(**settings["expert_groups"])
    if "norm_topk_prob" in settings:
        _keep_scores()
    if "swiglu_alpha" in settings:
        _set_swiglu_alpha(settings["swiglu_alpha"])


def _construct_with(owner: str, arguments: Mapping[str, Any]) -> None:
    def __init__(proceed: Any) -> None:
        proceed(**arguments)

    replace(owner, __init__)


def _scale_queries(scale: float, growth: Mapping[str, float] | None) -> None:
    def __call__(self: Any, query: Any, inputs_positions: Any, proceed: Any) -> Any:
        if self.attention_type == AttentionType.FULL:  # That is an encoder's.
            return proceed()
        scaled = query.astype(jnp.float32) * scale
        if growth:
            lengths = (inputs_positions // growth["length"]).astype(jnp.float32)
            scaled *= 1 + growth["beta"] * jnp.log1p(lengths)[:, :, None, None]
        return proceed(query=scaled.astype(query.dtype))

    replace("maxtext.layers.attention_op.AttentionOp", __call__)


def _cap_logits(cap: float) -> None:
    def apply_output_head(proceed: Any) -> Any:
        return jnp.tanh(proceed() / cap) * cap

    replace("maxtext.layers.nnx_decoders.NNXDecoder", apply_output_head)


def _limit_groups(count: int, kept: int) -> None:
    """A token's experts come from the `kept` groups that have the best single scores."""

    def get_topk(self: Any, gate_logits: Any, forced_routed_experts: Any, proceed: Any) -> Any:
        if self.config.routed_score_func != "softmax" or forced_routed_experts is not None:
            raise Error("tensorferry.expert_groups needs routed_score_func=softmax, and no forced routing")
        if self.num_experts % count or kept > count:
            raise Error(
                f"tensorferry.expert_groups: {self.num_experts} experts have no {kept} of {count} groups"
            )
        # With that score function, what MaxText calls logits are probabilities.
        groups = gate_logits.reshape(*gate_logits.shape[:-1], count, -1)
        _, best = jax.lax.top_k(groups.max(axis=-1), kept)
        is_kept = (best[..., None] == jnp.arange(count)).any(axis=-2)
        return proceed(gate_logits=jnp.where(is_kept[..., None], groups, 0).reshape(gate_logits.shape))

    replace(EXPERTS, get_topk)


def _keep_scores() -> None:
    """MaxText makes the chosen experts' weights sum to 1. The sum of their scores undoes that."""

    def get_topk(self: Any, gate_logits: Any, pre_bias_logits: Any, proceed: Any) -> Any:
        function = self.config.routed_score_func
        if function not in ("", "sigmoid") or (function == "sigmoid" and pre_bias_logits is None):
            raise Error(f"tensorferry.norm_topk_prob is not for this model's routed_score_func={function}")
        weights, experts = proceed()
        scores = pre_bias_logits if function else jax.nn.softmax(gate_logits.astype(jnp.float32))
        chosen = jax.nn.one_hot(experts, self.num_experts, dtype=jnp.float32).sum(axis=-2)
        return (weights * (scores * chosen).sum(axis=-1, keepdims=True)).astype(weights.dtype), experts

    replace(EXPERTS, get_topk)


def _set_swiglu_alpha(alpha: float) -> None:
    def apply_ffn_activation(self: Any, layer_w0: Any, layer_w1: Any) -> Any:
        limit = self.config.mlp_activations_limit
        gate, up = jnp.minimum(layer_w0, limit), jnp.clip(layer_w1, -limit, limit)
        return (gate * jax.nn.sigmoid(alpha * gate) * (up + 1)).astype(self.dtype)

    replace(EXPERTS, apply_ffn_activation)
