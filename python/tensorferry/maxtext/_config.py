"""Edits a config.json until it says what MaxText's flags say.

The recipes map a config to flags, and are the judge: an edit is kept only if it brings those flags closer.
"""

import copy
import json
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry.maxtext._arithmetic import OWN, YARN, Flags, differences, flags_for, turns_pairs

Fields: TypeAlias = dict[str, Any]

# The fields that a flag may stand for. Families differ in which one they read.
FIELDS = dict(
    base_emb_dim="hidden_size",
    base_num_query_heads="num_attention_heads",
    base_num_kv_heads="num_key_value_heads",
    head_dim="head_dim",
    base_mlp_dim="intermediate_size intermediate_size_mlp",
    base_num_decoder_layers="num_hidden_layers",
    vocab_size="vocab_size",
    logits_via_embedding="tie_word_embeddings",
    attention_bias="attention_bias",
    normalization_layer_epsilon="rms_norm_eps",
    num_experts="num_local_experts num_experts n_routed_experts",
    num_experts_per_tok="num_experts_per_tok top_k_experts",
    base_moe_mlp_dim="moe_intermediate_size intermediate_size",
    shared_experts="n_shared_experts",
    first_num_dense_layers="first_k_dense_replace",
    interleave_moe_layer_step="interleave_moe_layer_step",
    norm_topk_prob="norm_topk_prob",
    routed_scaling_factor="routed_scaling_factor",
    n_routing_groups="n_group",
    topk_routing_group="topk_group",
    q_lora_rank="q_lora_rank",
    kv_lora_rank="kv_lora_rank",
    qk_nope_head_dim="qk_nope_head_dim",
    qk_rope_head_dim="qk_rope_head_dim",
    v_head_dim="v_head_dim",
    global_head_dim="global_head_dim",
    global_num_kv_heads="num_global_key_value_heads",
    gdn_conv_kernel_dim="linear_conv_kernel_dim",
    gdn_key_head_dim="linear_key_head_dim",
    gdn_value_head_dim="linear_value_head_dim",
    gdn_num_key_heads="linear_num_key_heads",
    gdn_num_value_heads="linear_num_value_heads",
    indexer_n_heads="index_n_heads",
    indexer_head_dim="index_head_dim",
    indexer_topk="index_topk",
    o_groups="o_groups",
    o_lora_rank="o_lora_rank",
    mhc_expansion_rate="hc_mult",
    sinkhorn_iterations="hc_sinkhorn_iters",
    first_num_hash_layers="num_hash_layers",
    compress_ratios="compress_ratios",
    compressed_rope_max_timescale="compress_rope_theta",
    routed_score_func="scoring_func",
    ds41_kv_source_layers="kv_source_layer_ids",
    ds41_index_source_layers="index_source_layer_ids",
    ds41_candidate_source_layer="candidate_source_layer_id",
    ds41_candidate_topk_blocks="candidate_topk_blocks",
    ds41_candidate_block_size="candidate_block_size",
    ds41_hc_sinkhorn_iters="hc_sinkhorn_iters",
    ds41_hc_eps="hc_eps",
    hidden_size_per_layer_input="hidden_size_per_layer_input",
    vocab_size_per_layer_input="vocab_size_per_layer_input",
    num_kv_shared_layers="num_kv_shared_layers",
    use_double_wide_mlp="use_double_wide_mlp",
    sliding_window_size="sliding_window",
    chunk_attn_window_size="attention_chunk_size",
    attn_logits_soft_cap="attn_logit_softcapping",
    final_logits_soft_cap="final_logit_softcapping",
    mlp_activations_limit="swiglu_limit",
    use_qk_norm="use_qk_norm",
    temperature_tuning="attn_temperature_tuning",
    local_rope_max_timescale="rope_local_base_freq",
) | {
    f"{OWN}.expert_groups.count": "n_group",
    f"{OWN}.expert_groups.kept": "topk_group",
    f"{OWN}.norm_epsilon": "rms_norm_eps",
    f"{OWN}.logit_cap": "final_logit_softcapping",
    **{f"{OWN}.{name}": name for name in ("norm_topk_prob", "swiglu_alpha", "attn_scale", "floor_scale")},
}
NULL_FOR_ZERO = ("attn_logit_softcapping", "final_logit_softcapping", "q_lora_rank")
LISTS_BY_LAYER = ("layer_types", "no_rope_layers")
BESIDE_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
SCALING = YARN | {"rope_type", "rope_use_scale", "rope_linear_scaling_factor"}
LLAMA3_SCALING = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)


def _text_fields(config: Fields) -> Fields:
    holder = config.get("thinker_config") or config
    return holder.get("text_config") or holder


def following(model: _core.Model, flags: Flags, fixed: Collection[str] | None) -> _core.Model:
    """Returns `model` with a config that agrees with the `fixed` flags, or with all, as far as one can."""

    def apart(candidate: _core.Model) -> list[str]:
        keys = differences(flags_for(candidate.arguments()), flags)
        return [key for key in keys if fixed is None or key in fixed]

    # Some fields follow others unless they are stated, so an edit can bring up a new difference.
    tried: set[str] = set()
    while key := next((key for key in apart(model) if key not in tried), None):
        tried.add(key)
        for edit in _edits(key, flags):
            config = json.loads(model.config)
            edit(_text_fields(config))
            if "tie_word_embeddings" in config and key == "logits_via_embedding":
                config["tie_word_embeddings"] = flags[key]
            try:
                edited = model.with_config(json.dumps(config, indent=2) + "\n")
                is_closer = key not in apart(edited)
            except Error:
                continue
            if is_closer:
                model = edited
                break
    return model


def long_enough(model: _core.Model, flags: Flags) -> _core.Model:
    """Raises max_position_embeddings to the run's length, unless the arithmetic depends on it."""
    config = json.loads(model.config)
    fields = _text_fields(config)
    if fields.get("max_position_embeddings", math.inf) >= flags["max_target_length"]:
        return model
    fields["max_position_embeddings"] = flags["max_target_length"]
    longer = model.with_config(json.dumps(config, indent=2) + "\n")
    return model if differences(flags_for(model.arguments()), flags_for(longer.arguments())) else longer


def _edits(key: str, flags: Flags) -> Iterator[Callable[[Fields], None]]:
    value = flags.get(key)
    for name in FIELDS.get(key, "").split():
        yield lambda fields, name=name: _set(fields, name, value)  # type: ignore[misc]
    if key == "base_num_decoder_layers":  # Gemma 2 counts its layers in pairs.
        yield lambda fields: _set(fields, "num_hidden_layers", 2 * flags[key])
    if key in ("use_index_share", "index_share_pattern"):
        yield lambda fields: _set_indexer_types(fields, flags)
    if key == "mlp_activations" and flags[key][1:] == ["linear"]:
        yield lambda fields: _set(
            fields, "hidden_act", {"gelu": "gelu_pytorch_tanh"}.get(flags[key][0], flags[key][0])
        )
    if key in ("rope_max_timescale", "global_rope_max_timescale"):
        kinds = ["full_attention", *["sliding_attention"] * (flags["local_rope_max_timescale"] <= 0)]
        yield lambda fields: _set_theta(fields, flags[key], kinds)
        yield lambda fields: _set_theta(_split_by_kind(fields), flags[key], kinds)
    if key == "local_rope_max_timescale":
        yield lambda fields: _set_theta(fields, flags[key], ["sliding_attention"])
    if key in SCALING:
        yield lambda fields: _set_scaling(fields, flags)
    if key.startswith(f"{OWN}.rope."):
        yield lambda fields: _set_launcher_scaling(fields, flags)
        yield lambda fields: _set_scaling(fields, flags)
    if key == f"{OWN}.sliding_layers" and value is None:
        yield lambda fields: _set(fields, "sliding_window", None)
        yield lambda fields: _set(fields, "use_sliding_window", False)


def _set(fields: Fields, name: str, value: Any) -> None:
    fields[name] = None if name in NULL_FOR_ZERO and not value else value
    for each in LISTS_BY_LAYER if name == "num_hidden_layers" else ():
        if pattern := fields.get(each):
            fields[each] = (pattern * value)[:value]


def _set_indexer_types(fields: Fields, flags: Flags) -> None:
    """MaxText repeats its pattern of full and shared indexers over the layers."""
    letters = flags["index_share_pattern"].upper() if flags["use_index_share"] else "F"
    types = ["shared" if letter == "S" else "full" for letter in letters if letter in "FS"]
    fields["indexer_types"] = (types * fields["num_hidden_layers"])[: fields["num_hidden_layers"]]


def _rope_of(fields: Fields, kind: str = "full_attention") -> Fields | None:
    """Returns the settings of that kind of layer, as transformers 5 spells them."""
    saved: Fields = fields.get("rope_parameters") or {}
    return saved.get(kind) or (saved if kind == "full_attention" and saved else None)


def _split_by_kind(fields: Fields) -> Fields:
    """Respells flat settings, whose base transformers 5 may not give to the sliding layers."""
    if not fields.get("rope_parameters"):
        plain = dict(rope_type="default", rope_theta=fields.pop("rope_theta", None))
        scaled = plain | (fields.pop("rope_scaling", None) or {})
        fields["rope_parameters"] = dict(full_attention=scaled, sliding_attention=plain)
    return fields


def _set_theta(fields: Fields, theta: float, kinds: list[str]) -> None:
    for kind in kinds:
        if rope := _rope_of(fields, kind):
            rope["rope_theta"] = float(theta)
    if "full_attention" in kinds:
        if "rope_theta" in fields or not _rope_of(fields):
            fields["rope_theta"] = float(theta)
        if "rope_theta" in (fields.get("rope_scaling") or {}):
            fields["rope_scaling"]["rope_theta"] = float(theta)


def _set_launcher_scaling(fields: Fields, flags: Flags) -> None:
    """The launcher's arguments for the rotary embedding have the names of transformers' fields."""
    prefix = f"{OWN}.rope."
    given = {key.removeprefix(prefix): value for key, value in flags.items() if key.startswith(prefix)}
    rope = _rope_of(fields) or fields.get("rope_scaling") or {}
    rope |= {name: value for name, value in given.items() if value is not None}
    if not _rope_of(fields):
        fields["rope_scaling"] = rope
    if given.get("rope_theta"):
        _set_theta(fields, given["rope_theta"], ["full_attention"])


def _set_scaling(fields: Fields, flags: Flags) -> None:
    scaling: Fields = dict(rope_type="default")
    if turns_pairs(flags):
        scaling = copy.copy(LLAMA3_SCALING) if flags["rope_use_scale"] else scaling
    elif flags["rope_type"] == "yarn":
        original = flags["original_max_position_embeddings"]
        scaling = dict(
            rope_type="yarn",
            factor=float(flags["rope_factor"]),
            original_max_position_embeddings=original,
            beta_fast=float(flags["beta_fast"]),
            beta_slow=float(flags["beta_slow"]),
            truncate=flags["rope_truncate"],
        )
        if flags["attention_type"] == "mla":
            scaling |= dict(mscale=flags["mscale"], mscale_all_dim=flags["mscale"])
        elif not flags["rope_attention_scaling"]:
            scaling["attention_factor"] = 1.0
        fields["max_position_embeddings"] = round(original * flags["rope_factor"])
    elif flags["rope_linear_scaling_factor"] != 1:
        scaling = dict(rope_type="linear", factor=float(flags["rope_linear_scaling_factor"]))
    if rope := _rope_of(fields):
        kept = {name: rope[name] for name in BESIDE_SCALING if name in rope}
        rope.clear()
        rope |= scaling | kept
        fields.pop("rope_scaling", None)
    else:
        fields["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
