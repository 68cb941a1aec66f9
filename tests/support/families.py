"""A tiny config.json for each family, spelled as its published models spell it.

Sizes within a model differ from each other, so that a swapped axis cannot pass, and windows, caps and limits
are small enough to show in the logits of 24 tokens.
"""

import pytest

TOKENS = [[(7 + 29 * i) % 96 + 3 for i in range(24)]]

LLAMA3_SCALING = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)


def decoder(model_type, hidden, heads, kv_heads, mlp, layers, **fields):
    config = dict(model_type=model_type, torch_dtype="bfloat16", vocab_size=112, rms_norm_eps=1e-5)
    config |= dict(hidden_size=hidden, intermediate_size=mlp, num_hidden_layers=layers)
    config |= dict(num_attention_heads=heads, num_key_value_heads=kv_heads, max_position_embeddings=65536)
    config |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, tie_word_embeddings=False)
    if model_type.startswith("gemma"):
        config |= dict(tie_word_embeddings=True, rms_norm_eps=1e-6)
    return config | fields


def nested(model_type, text, **fields):
    """A multimodal model's config, which holds the decoder's."""
    outer = {key: text[key] for key in ("torch_dtype", "tie_word_embeddings")}
    return dict(model_type=model_type, text_config=text, **outer, **fields)


def cycle(layers, period, usual="sliding_attention"):
    return ["full_attention" if i % period == period - 1 else usual for i in range(layers)]


def yarn(context, factor, **fields):
    scaling = dict(beta_fast=32.0, beta_slow=1.0, factor=factor, original_max_position_embeddings=context)
    return dict(max_position_embeddings=int(context * factor), rope_scaling=scaling | fields)


def llama3(**fields):
    config = decoder("llama", 48, 6, 2, 88, 5, head_dim=12, rope_theta=5e5, rope_scaling=LLAMA3_SCALING)
    return config | fields


def olmo3():
    # MaxText applies YaRN to every layer, which transformers does only if each kind of layer asks for it.
    rope = yarn(8192, 8.0, rope_type="yarn", rope_theta=5e5)["rope_scaling"]
    by_kind = dict(full_attention=rope, sliding_attention=dict(rope))
    return decoder("olmo3", 60, 6, 3, 32, 8, sliding_window=7, rope_parameters=by_kind)


def gemma2():
    config = decoder("gemma2", 48, 4, 2, 56, 6, head_dim=10, query_pre_attn_scalar=10, rope_theta=1e4)
    return config | dict(sliding_window=7, attn_logit_softcapping=2.5, final_logit_softcapping=5.0)


def gemma3(layers):
    config = decoder("gemma3_text", 42, 6, 3, 32, layers, head_dim=8, query_pre_attn_scalar=8)
    config |= dict(
        rope_theta=1e6, rope_local_base_freq=1e4, rope_scaling=dict(rope_type="linear", factor=8.0)
    )
    return config | dict(sliding_window=7, sliding_window_pattern=6, hidden_activation="gelu_pytorch_tanh")


def gemma3_vision():
    tower = dict(model_type="siglip_vision_model", hidden_size=30, num_attention_heads=5, num_hidden_layers=2)
    tower |= dict(intermediate_size=44, image_size=32, patch_size=2, vision_use_head=False)
    return nested("gemma3", gemma3(7), vision_config=tower, mm_tokens_per_image=256)


def gemma4(**fields):
    text = decoder("gemma4_text", 48, 8, 4, 28, 12, head_dim=10, layer_types=cycle(12, 6), sliding_window=7)
    text |= dict(global_head_dim=24, num_global_key_value_heads=1, attention_k_eq_v=True)
    text |= dict(final_logit_softcapping=4.0, hidden_size_per_layer_input=0, num_kv_shared_layers=0)
    text["rope_parameters"] = dict(
        full_attention=dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e3),
        sliding_attention=dict(rope_type="default", rope_theta=1e4),
    )
    return nested("gemma4", text | fields, vision_config=None, audio_config=None)


def gemma4_small(period, layers, **fields):
    """E2B has blocks of 5 layers, and E4B of 6."""
    sizes = dict(num_hidden_layers=layers, layer_types=cycle(layers, period), num_key_value_heads=2)
    sizes |= dict(attention_k_eq_v=False, num_global_key_value_heads=None)
    return gemma4(hidden_size_per_layer_input=6, vocab_size_per_layer_input=120, **sizes | fields)


def deepseek(version, mscale, **fields):
    config = decoder(f"deepseek_v{version}", 48, 4, 4, 72, 5, rope_theta=1e4, rms_norm_eps=1e-6)
    config |= dict(kv_lora_rank=20, qk_nope_head_dim=10, qk_rope_head_dim=6, v_head_dim=14)
    config |= dict(moe_intermediate_size=18, n_routed_experts=9, num_experts_per_tok=3, moe_layer_freq=1)
    return config | yarn(128, 40.0, type="yarn", mscale=mscale, mscale_all_dim=mscale) | fields


def deepseek2():
    config = deepseek(2, 0.707, q_lora_rank=None, first_k_dense_replace=1, n_shared_experts=2)
    config |= dict(n_group=1, topk_group=1, topk_method="greedy", scoring_func="softmax")
    return config | dict(norm_topk_prob=False, routed_scaling_factor=1.0)


def deepseek3():
    config = deepseek(3, 1.0, q_lora_rank=28, first_k_dense_replace=2, n_shared_experts=1)
    config |= dict(n_group=3, topk_group=2, topk_method="noaux_tc", scoring_func="sigmoid")
    return config | dict(norm_topk_prob=True, routed_scaling_factor=2.5, num_nextn_predict_layers=0)


def indexed(model_type, **fields):
    """With few heads in the indexer, tokens would often tie at a score of 0."""
    config = deepseek3() | dict(model_type=model_type, num_hidden_layers=4)
    return config | dict(index_n_heads=22, index_head_dim=12, index_topk=7) | fields


def gpt_oss():
    config = decoder("gpt_oss", 64, 8, 2, 96, 6, head_dim=10, attention_bias=True, rope_theta=150000)
    config |= dict(num_local_experts=5, num_experts_per_tok=2, experts_per_token=2, swiglu_limit=1.5)
    config |= dict(sliding_window=7, layer_types=cycle(6, 2))
    return config | yarn(256, 32.0, rope_type="yarn", truncate=False)


def llama4(**fields):
    text = decoder("llama4_text", 60, 6, 3, 16, 8, head_dim=10, intermediate_size_mlp=44, rope_theta=5e5)
    text |= dict(num_local_experts=5, num_experts_per_tok=1, attention_chunk_size=8)
    return nested("llama4", text | fields)


def qwen3_moe():
    config = decoder("qwen3_moe", 48, 6, 2, 72, 3, head_dim=10, rope_theta=1e4, moe_intermediate_size=28)
    config |= dict(num_experts=4, num_experts_per_tok=2, norm_topk_prob=True)
    return config | dict(decoder_sparse_step=1, mlp_only_layers=[])


def qwen3_5_moe():
    text = decoder("qwen3_5_moe_text", 48, 5, 1, 20, 10, head_dim=32, attn_output_gate=True)
    text |= dict(num_experts=7, num_experts_per_tok=2, moe_intermediate_size=text.pop("intermediate_size"))
    text |= dict(shared_expert_intermediate_size=20, linear_conv_kernel_dim=4)
    text |= dict(linear_num_key_heads=3, linear_key_head_dim=10)
    text |= dict(linear_num_value_heads=6, linear_value_head_dim=12)
    text |= dict(full_attention_interval=4, layer_types=cycle(10, 4, "linear_attention"))
    text["rope_parameters"] = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25)
    text["rope_parameters"] |= dict(mrope_interleaved=True, mrope_section=[2, 1, 1])
    return nested("qwen3_5_moe", text)


def qwen_tower(**fields):
    tower = dict(depth=3, hidden_size=40, intermediate_size=26, num_heads=5, out_hidden_size=48)
    return tower | dict(patch_size=4, temporal_patch_size=2, num_position_embeddings=36) | fields


def qwen3_5():
    text = qwen3_5_moe()["text_config"] | dict(model_type="qwen3_5_text", intermediate_size=44)
    text = {key: value for key, value in text.items() if "expert" not in key and "moe" not in key}
    text |= dict(num_hidden_layers=5, layer_types=cycle(5, 4, "linear_attention"))
    return nested("qwen3_5", text, vision_config=qwen_tower())


def qwen3_next():
    config = qwen3_5_moe()["text_config"] | dict(model_type="qwen3_next", num_hidden_layers=5)
    del config["rope_parameters"], config["layer_types"], config["attn_output_gate"]
    return config | dict(rope_theta=1e4, partial_rotary_factor=0.25, norm_topk_prob=True)


def qwen3_vl(model_type, text):
    rope = dict(rope_type="default", mrope_interleaved=True, mrope_section=[3, 2, 2])
    text = text | dict(model_type=f"{model_type}_text", head_dim=14, rope_scaling=rope)
    return nested(model_type, text, vision_config=qwen_tower(deepstack_visual_indexes=[0, 1]))


def mixtral():
    config = decoder("mixtral", 48, 6, 2, 28, 3, head_dim=10, rope_theta=1e4, sliding_window=None)
    return config | dict(num_local_experts=5, num_experts_per_tok=2)


def granite():
    config = decoder(
        "granitemoe", 48, 4, 2, 28, 3, num_local_experts=5, num_experts_per_tok=2, rope_theta=1e3
    )
    config |= dict(embedding_multiplier=12.0, attention_multiplier=1 / 64, residual_multiplier=0.22)
    return config | dict(logits_scaling=6.0, tie_word_embeddings=True)


QWEN3 = decoder("qwen3", 48, 4, 2, 80, 3, head_dim=14, rope_theta=1e6, tie_word_embeddings=True)
FAMILIES = {
    "llama2": decoder("llama", 48, 6, 2, 72, 3, rope_scaling=None),
    "llama3.1": llama3(),
    "llama3.1-tied": llama3(tie_word_embeddings=True),
    "mistral": decoder("mistral", 80, 8, 4, 56, 3, rope_theta=1e6, sliding_window=None),
    "qwen2.5": decoder("qwen2", 60, 6, 2, 80, 3, rope_theta=1e6, sliding_window=5, use_sliding_window=False),
    "qwen3": QWEN3,
    "olmo3": olmo3(),
    "gemma2": gemma2(),
    "gemma3": gemma3(14),
    "gemma3-vision": gemma3_vision(),
    "gemma4": gemma4(),
    "gemma4-moe": gemma4(enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=9),
    "deepseek2": deepseek2(),
    "deepseek3": deepseek3(),
    "gpt-oss": gpt_oss(),
    "llama4": llama4(interleave_moe_layer_step=1, use_qk_norm=True, rope_scaling=LLAMA3_SCALING),
    "llama4-interleaved": llama4(interleave_moe_layer_step=2, use_qk_norm=False, rope_scaling=None),
    "mixtral": mixtral(),
    "granite-moe": granite(),
    "qwen3-moe": qwen3_moe(),
    "qwen3.5-moe": qwen3_5_moe(),
    "qwen3.5": qwen3_5(),
    "qwen3-next": qwen3_next(),
    "qwen3-vl": qwen3_vl("qwen3_vl", QWEN3),
    "qwen3-vl-moe": qwen3_vl("qwen3_vl_moe", qwen3_moe()),
    "gemma4-e2b": gemma4_small(5, 10, num_kv_shared_layers=5, use_double_wide_mlp=True),
    "gemma4-e4b": gemma4_small(6, 12, num_kv_shared_layers=4),
    "deepseek3.2": indexed("deepseek_v32"),
    "glm5.1": indexed("glm_moe_dsa", n_group=1, topk_group=1, rope_scaling=None, rms_norm_eps=1e-5),
}
WITH_TOWER = ("gemma3-vision", "qwen3.5", "qwen3-vl", "qwen3-vl-moe")


def carry_all(family):
    return ["--multimodal"] if family in WITH_TOWER else []


def layouts_of(family, with_tower=False):
    """The layouts that MaxText has for a family, the default first."""
    if family == "granite-moe":  # It has one tree, whatever scan_layers says.
        return ("scanned",)
    scans = not family.startswith("gemma4-e") and not (with_tower and family.startswith("qwen3-vl"))
    return ("scanned", "unscanned") if scans else ("unscanned",)


def families(*quick, but=()):
    """Parameters for every family `but` some. `make test` runs those that are named."""
    chosen = [family for family in FAMILIES if family not in but]
    return [pytest.param(family, marks=() if family in quick else pytest.mark.full) for family in chosen]


def families_and_layouts(quick):
    """Parameters for every whole model in each layout. `make test` runs those where quick(family, layout)."""
    return [
        pytest.param(family, layout, marks=() if quick(family, layout) else pytest.mark.full)
        for family in FAMILIES
        for layout in layouts_of(family, with_tower=True)
    ]
