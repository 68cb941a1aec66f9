"""Says which of MaxText's flags decide what a model computes, and compares two sets of them."""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from tensorferry._patch import find

# MaxText's flags, and the launcher's under their dotted names.
Flags: TypeAlias = dict[str, Any]

OWN = "tensorferry"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These give the tensors their names and shapes, so a wrong one fails the restore.
STRUCTURE = _names("""
    model_name decoder_block global_parameter_scale base_emb_dim base_num_query_heads base_num_kv_heads
    head_dim base_mlp_dim base_num_decoder_layers vocab_size logits_via_embedding attention_bias mlp_bias
    num_experts base_moe_mlp_dim shared_experts first_num_dense_layers interleave_moe_layer_step q_lora_rank
    kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim global_head_dim global_num_kv_heads
    share_kv_projections gdn_conv_kernel_dim gdn_key_head_dim gdn_value_head_dim gdn_num_key_heads
    gdn_num_value_heads inhomogeneous_layer_cycle_interval indexer_n_heads indexer_head_dim
    hidden_size_per_layer_input vocab_size_per_layer_input use_double_wide_mlp o_groups o_lora_rank
    ds41_engram_vocab_size ds41_engram_max_ngram_size ds41_engram_n_heads ds41_engram_head_dim
    hc_count hc_lowrank index_n_heads index_kv_heads index_head_dim use_ple_layer ple_layer_id ple_embed_dim
    ple_conv_kernel_size ngram_size heads_per_ngram ngram_vocab_size_base make_ngram_vocab_size_divisible_by
    full_attn_layers routed_expert_hidden_size short_conv_kernel_size
""")
YARN = _names("""
    rope_factor original_max_position_embeddings max_position_embeddings beta_fast beta_slow mscale
    rope_interleave rope_truncate rope_attention_scaling
""")
ROUTING = _names("""
    num_experts_per_tok norm_topk_prob routed_scaling_factor routed_score_func routed_bias n_routing_groups
    topk_routing_group use_random_routing
""")
OTHERS = _names("""
    normalization_layer_epsilon mlp_activations mlp_activations_limit normalize_embedding_logits
    attention_type attention_sink sliding_window_size chunk_attn_window_size attn_logits_soft_cap
    final_logits_soft_cap use_qk_norm use_qk_norm_in_gdn use_post_attn_norm use_post_ffw_norm
    nope_layer_interval temperature_tuning use_untrainable_positional_embedding moba moba_chunk_size
    moba_topk use_indexer indexer_topk indexer_rope_interleave qk_norm_with_scale v_norm_with_scale
    num_kv_shared_layers first_num_hash_layers compress_ratios compressed_rope_max_timescale rope_pairwise
    mhc_expansion_rate engram_layers trainable_position_size rope_type rope_use_scale
    rope_linear_scaling_factor rope_min_timescale rope_max_timescale local_rope_max_timescale
    global_rope_max_timescale global_rope_proportion local_rope_proportion partial_rotary_factor
    sinkhorn_iterations enable_mhc_lite use_index_share index_share_pattern ds41_kv_source_layers
    ds41_index_source_layers ds41_candidate_source_layer ds41_candidate_topk_blocks ds41_candidate_block_size
    ds41_compressed_rope_yarn ds41_hc_sinkhorn_iters ds41_hc_eps ds41_engram_layers ds41_engram_pad_id
    index_select_block_size index_select_budget ple_seed ple_eos_token_id gdn_output_gate_activation
    attn_res_block_size kda_gate_lower_bound
""")


DECIDING = STRUCTURE | YARN | ROUTING | OTHERS


def dotted(keys: Mapping[str, Any], prefix: str = "") -> Flags:
    """Spells out the launcher's arguments, which MaxText's parser has nested."""
    flags: Flags = {}
    for key, value in keys.items():
        if isinstance(value, Mapping) and (prefix or key == OWN):
            flags |= dotted(value, f"{prefix}{key}.")
        else:
            flags[prefix + key] = value
    return flags


def configs_folder() -> Path:
    return Path(find("maxtext.utils.globals.MAXTEXT_CONFIGS_DIR"))


@functools.cache
def _file_flags(model_name: str) -> Flags:
    """Returns what base.yml and the model's own file set."""
    pyconfig, omegaconf = find("maxtext.configs.pyconfig"), find("omegaconf.OmegaConf")
    if model_name == "default":
        return dict(omegaconf.to_container(pyconfig._load_config(str(configs_folder() / "base.yml"))))
    files = list(configs_folder().glob(f"models/**/{model_name.replace('-Instruct', '')}.yml"))
    own = (
        omegaconf.to_container(omegaconf.load(min(files, key=lambda file: len(file.parts)))) if files else {}
    )
    return _file_flags("default") | dict(own)


def parsed(arguments: Iterable[str]) -> Flags:
    omegaconf = find("omegaconf.OmegaConf")
    return dotted(omegaconf.to_container(omegaconf.from_cli(list(arguments))))


def flags_for(arguments: Iterable[str]) -> Flags:
    """Returns all flags of a run that is given only these arguments."""
    given = parsed(arguments)
    return _file_flags(given.get("model_name", "default")) | given


def turns_pairs(flags: Mapping[str, Any]) -> bool:
    return any(text_of(flags.get(key)).startswith("llama3.1") for key in ("model_name", "rope_type"))


def is_listed(key: str) -> bool:
    return key in DECIDING or key.startswith(f"{OWN}.")


def deciding(flags: Mapping[str, Any]) -> Flags:
    """Returns the flags that have an effect on the model, with one spelling for each effect."""
    kept = {key: value for key, value in flags.items() if is_listed(key)}
    is_hybrid = kept.get("decoder_block") in ("qwen3_5", "qwen3_next", "hy4", "kimi_linear")
    idle = set() if is_hybrid else {"inhomogeneous_layer_cycle_interval"}
    if turns_pairs(flags):
        kept["rope_type"] = "llama3.1"
    else:
        idle.add("rope_use_scale")
    if kept.get("rope_type") == "yarn":
        # MaxText's YaRN scales nothing unless this is the longer one.
        kept["max_position_embeddings"] = (
            flags["max_position_embeddings"] > flags["original_max_position_embeddings"]
        )
    elif not kept.get("ds41_compressed_rope_yarn"):
        idle |= YARN
    if not kept.get("use_index_share"):
        idle.add("index_share_pattern")
    if kept.get("num_experts", 1) <= 1:
        idle |= ROUTING | {"base_moe_mlp_dim"}
    if kept.get("decoder_block") in ("qwen3_moe", "mixtral"):
        idle.add("norm_topk_prob")  # Their softmax comes after the choice of experts.
    if not kept.get("moba"):
        idle |= {"moba_chunk_size", "moba_topk"}
    if not kept.get("logits_via_embedding"):
        idle.add("normalize_embedding_logits")
    if kept.get("decoder_block") == "mistral":
        kept["decoder_block"] = "llama2"
    # These names alone have an effect: another scale for the queries, and another pattern of layers.
    kept["model_name"] = kept.get("model_name") in ("gemma3-27b", "gemma4-e2b")
    return {key: value for key, value in kept.items() if key not in idle}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=1e-9)
    return text_of(a) == text_of(b)


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Returns the flags by which the two compute different models."""
    first, second = deciding(a), deciding(b)
    # A flag that is idle on one side differs only because another one does.
    keys = {key for key in first | second if (key in first and key in second) or key.startswith(f"{OWN}.")}
    return sorted(key for key in keys if not _same(first.get(key), second.get(key)))


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
