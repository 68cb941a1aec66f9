"""Patches the constants and the routing that MaxText fixes and config.json does not."""

import contextvars
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from maxtext.common.common_types import AttentionType

from tensorferry._errors import Error
from tensorferry._patch import UnfitError, find, replace
from tensorferry.maxtext._plan import setting

EXPERTS = "maxtext.layers.moe.RoutedMoE"
# For each setting that a constructor already takes: the class, and the parameter.
PARAMETERS = dict(
    attn_scale=("maxtext.layers.attentions.Attention", "temperature_tuning_scale"),
    floor_scale=("maxtext.layers.attentions.Attention", "temperature_tuning_floor_scale"),
    latent_epsilon=("maxtext.layers.attention_mla.MLA", "lora_norm_epsilon"),
)


# A norm is not given the config of its model.
_config_being_built: contextvars.ContextVar[Any] = contextvars.ContextVar("config_being_built", default=None)


def install(key: str) -> None:
    if key in PARAMETERS:
        _construct_with(key, *PARAMETERS[key])
        return
    patches = dict(
        norm_epsilon=_set_norm_epsilon,
        query_scale=_scale_queries,
        logit_cap=_cap_logits,
        expert_groups=_limit_groups,
        norm_topk_prob=_keep_scores,
        swiglu_alpha=_set_swiglu_alpha,
    )
    patches[key]()


def _construct_with(key: str, owner: str, parameter: str) -> None:
    if parameter not in inspect.signature(find(owner).__init__).parameters:
        raise UnfitError(f"tensorferry needs {owner} to take {parameter}")

    def __init__(config: Any, proceed: Any) -> None:
        value = setting(config, key)
        proceed(**{} if value is None else {parameter: value})

    replace(owner, __init__)


def _set_norm_epsilon() -> None:
    def __init__(epsilon: float, proceed: Any) -> None:
        proceed(epsilon=setting(_config_being_built.get(), "norm_epsilon") or epsilon)

    replace("maxtext.layers.normalizations.RMSNorm", __init__)
    _note_config_being_built()


def _note_config_being_built() -> None:
    def __init__(config: Any, proceed: Any) -> None:
        token = _config_being_built.set(config)
        try:
            proceed()
        finally:
            _config_being_built.reset(token)

    replace("maxtext.models.models.Transformer", __init__)


def _scale_queries() -> None:
    def __call__(self: Any, query: Any, inputs_positions: Any, proceed: Any) -> Any:
        scale, growth = setting(self.config, "query_scale"), setting(self.config, "query_growth")
        if not (scale or growth) or self.attention_type == AttentionType.FULL:  # The latter is an encoder's.
            return proceed()
        scaled = query.astype(jnp.float32) * (scale or 1)
        if growth:
            lengths = (inputs_positions // growth["length"]).astype(jnp.float32)
            scaled *= 1 + growth["beta"] * jnp.log1p(lengths)[:, :, None, None]
        return proceed(query=scaled.astype(query.dtype))

    replace("maxtext.layers.attention_op.AttentionOp", __call__)


def _cap_logits() -> None:
    def apply_output_head(self: Any, proceed: Any) -> Any:
        cap = setting(self.config, "logit_cap")
        return jnp.tanh(proceed() / cap) * cap if cap else proceed()

    replace("maxtext.layers.nnx_decoders.NNXDecoder", apply_output_head)


def _limit_groups() -> None:
    """A token's experts come from the `kept` groups that have the best single scores."""

    def get_topk(self: Any, gate_logits: Any, forced_routed_experts: Any, proceed: Any) -> Any:
        if not (limit := setting(self.config, "expert_groups")):
            return proceed()
        count, kept = limit["count"], limit["kept"]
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
        if setting(self.config, "norm_topk_prob") is None:
            return proceed()
        function = self.config.routed_score_func
        if function not in ("", "sigmoid") or (function == "sigmoid" and pre_bias_logits is None):
            raise Error(f"tensorferry.norm_topk_prob is not for this model's routed_score_func={function}")
        weights, experts = proceed()
        scores = pre_bias_logits if function else jax.nn.softmax(gate_logits.astype(jnp.float32))
        chosen = jax.nn.one_hot(experts, self.num_experts, dtype=jnp.float32).sum(axis=-2)
        return (weights * (scores * chosen).sum(axis=-1, keepdims=True)).astype(weights.dtype), experts

    replace(EXPERTS, get_topk)


def _set_swiglu_alpha() -> None:
    def apply_ffn_activation(self: Any, layer_w0: Any, layer_w1: Any, proceed: Any) -> Any:
        if not (alpha := setting(self.config, "swiglu_alpha")):
            return proceed()
        limit = self.config.mlp_activations_limit
        gate, up = jnp.minimum(layer_w0, limit), jnp.clip(layer_w1, -limit, limit)
        return (gate * jax.nn.sigmoid(alpha * gate) * (up + 1)).astype(self.dtype)

    replace(EXPERTS, apply_ffn_activation, takes_all=True)
