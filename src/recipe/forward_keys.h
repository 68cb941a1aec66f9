// The keys of a recipe's `forward` section, which docs/recipes.md explains.
#pragma once
#include <array>

namespace tensorferry {

inline constexpr std::array kForwardKeys{
    // The whole model.
    "unsupported", "epsilon", "norm_offset", "activation", "logit_scale", "logit_cap", "paths",
    "embedding_gain",
    // The norms and the scale around a layer's blocks.
    "attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm", "layer_scale", "layer_inputs",
    "residual_gain",
    // Attention.
    "attention", "attention_kind", "score_scale", "score_cap", "window", "chunk", "output_gate", "value_norm",
    "rotated_norm", "query_growth", "query_growth_length", "query_growth_from_zero", "latent_epsilon",
    "key_heads", "head_size", "shared_cache", "indexed_tokens", "indexer_rotary",
    // The rotary embedding.
    "rotary", "rope", "rope_theta", "rope_length", "rope_original_length", "rope_truncate", "rotated_share",
    // The MLP and the experts.
    "mlp", "mlp_gate", "swiglu_limit", "swiglu_alpha", "experts", "experts_norm", "experts_post_norm",
    "shared_post_norm",
    // The router.
    "routing", "router_norm", "experts_per_token", "renormalize", "routed_scale", "weights_on_input",
    "bias_only_chooses", "groups", "groups_kept", "group_best"};

}  // namespace tensorferry
