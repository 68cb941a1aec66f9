"""Tiny configs beyond those of FAMILIES, most of which MaxText computes only under the launcher."""

import numpy as np

from support.families import FAMILIES, LLAMA3_SCALING, cycle, decoder, gemma3, llama3, llama4, nested

LONG = np.random.default_rng(0).integers(3, 100, (1, 2000)).tolist()


def changed(family, **fields):
    """The family's config with other fields in its text model."""
    config = FAMILIES[family]
    if "text_config" in config:
        return config | dict(text_config=config["text_config"] | fields)
    return config | fields


def yarn(factor, length, **fields):
    return dict(rope_type="yarn", factor=factor, original_max_position_embeddings=length, **fields)


def ministral(model_type="ministral", **fields):
    kinds = ["sliding_attention" if layer % 4 else "full_attention" for layer in range(6)]
    config = decoder(model_type, 48, 4, 2, 56, 6, head_dim=12, rope_theta=1e8, sliding_window=7)
    return config | dict(layer_types=kinds) | fields


def ministral3():
    """Its context before scaling is 16,384 tokens, which is cut here so that the queries grow."""
    rope = yarn(16.0, 16, type="yarn", beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
    rope |= dict(rope_theta=1e6, llama_4_scaling_beta=0.1)
    return decoder("ministral3", 48, 4, 2, 56, 3, head_dim=16, rope_parameters=rope, sliding_window=None)


def olmo3(**fields):
    rope = yarn(8.0, 8192, attention_factor=1.2079441541679836, beta_fast=32.0, beta_slow=1.0)
    config = decoder("olmo3", 64, 4, 2, 32, 4, rope_theta=5e5, rope_scaling=rope, sliding_window=7)
    return config | dict(layer_types=cycle(4, 4)) | fields


def by_kind(full, sliding):
    return dict(full_attention=full, sliding_attention=sliding)


PIXTRAL = dict(model_type="pixtral", hidden_size=16, intermediate_size=24, num_hidden_layers=1)
PIXTRAL |= dict(num_attention_heads=2, head_dim=8, image_size=28, patch_size=14)
MISTRAL_SMALL = dict(
    architectures=["Mistral3ForConditionalGeneration"],
    model_type="mistral3",
    text_config=decoder("mistral", 48, 4, 2, 56, 2, head_dim=16, rope_theta=1e9, sliding_window=None),
    vision_config=PIXTRAL,
)
LLAMA3_2 = llama3(head_dim=64, num_hidden_layers=2, tie_word_embeddings=True)
LLAMA3_2["rope_scaling"] = LLAMA3_SCALING | dict(factor=32.0)
SCOUT = LLAMA3_SCALING | dict(factor=16.0, high_freq_factor=1.0)
GROUPS = dict(topk_method="group_limited_greedy", n_group=3, topk_group=1, num_experts_per_tok=2)
QWEN3_5_ROPE = FAMILIES["qwen3.5-moe"]["text_config"]["rope_parameters"]
GEMMA4_ROPE = FAMILIES["gemma4"]["text_config"]["rope_parameters"]

# Those of the table in docs/models.md.
PUBLISHED = {
    "llama3.2": LLAMA3_2,
    "llama4-scout": llama4(num_hidden_layers=4, head_dim=32, use_qk_norm=True, rope_scaling=SCOUT),
    "mistral-v0.1": changed("mistral", sliding_window=7, rope_theta=1e4),
    "ministral": ministral(),
    "ministral3": ministral3(),
    "mixtral-window": changed("mixtral", sliding_window=7),
    "qwen2-window": changed("qwen2.5", use_sliding_window=True, max_window_layers=1),
    "olmo3": olmo3(),
    "deepseek2-236b": changed("deepseek2", routed_scaling_factor=16.0, num_hidden_layers=3, **GROUPS),
    "qwen3.5-yarn": changed(
        "qwen3.5-moe",
        num_hidden_layers=4,
        layer_types=cycle(4, 4, "linear_attention"),
        rope_parameters=QWEN3_5_ROPE | yarn(4.0, 512),
    ),
}

# These reach every other argument, and the same ones by other ways.
EDITED = {
    "llama-fractional-theta": changed("llama2", rope_theta=2.5),
    "llama-dynamic": changed("llama2", rope_scaling=dict(rope_type="dynamic", factor=2.0), rope_theta=2.5),
    "qwen3-attention-factor": changed("qwen3", rope_scaling=yarn(2.5, 64, attention_factor=1.3)),
    "qwen3-llama3-scaling": changed("qwen3", rope_scaling=LLAMA3_SCALING),
    "qwen3-alternating": changed("qwen3", use_sliding_window=True, sliding_window=7, layer_types=cycle(3, 2)),
    "qwen3-moe-window": changed("qwen3-moe", use_sliding_window=True, sliding_window=7),
    "qwen3-moe-unnormalized": changed("qwen3-moe", norm_topk_prob=False),
    "deepseek3-unnormalized": changed("deepseek3", norm_topk_prob=False, num_hidden_layers=3),
    "deepseek3-fractional-yarn": changed(
        "deepseek3", num_hidden_layers=3, rope_scaling=yarn(2.5, 128, mscale=0.5, mscale_all_dim=1.0)
    ),
    "deepseek3-epsilon": changed("deepseek3", rms_norm_eps=1e-2, num_hidden_layers=3),
    "gpt-oss-alpha": changed("gpt-oss", swiglu_alpha=1.0),
    "gpt-oss-pattern": changed("gpt-oss", layer_types=cycle(6, 3)),
    "llama4-temperature": changed("llama4", num_hidden_layers=4, floor_scale=4, attn_scale=0.3),
    "olmo3-pattern": olmo3(num_hidden_layers=8, layer_types=cycle(8, 3)),
    "olmo3-two-scalings": changed(
        "olmo3",
        rope_parameters=by_kind(yarn(8.0, 64, rope_theta=5e5), yarn(2.0, 32, rope_theta=1e2, mscale=1.0)),
    ),
    # MaxText rounds Gemma's tied head to bfloat16, which would hide a small error.
    "gemma2-untied-pattern": changed("gemma2", tie_word_embeddings=False, layer_types=cycle(6, 3)),
    "gemma3-scale-epsilon-pattern": gemma3(14)
    | dict(tie_word_embeddings=False, query_pre_attn_scalar=20, rms_norm_eps=1e-3, sliding_window_pattern=4),
    "gemma4-scaled": nested(
        "gemma4",
        FAMILIES["gemma4"]["text_config"]
        | dict(tie_word_embeddings=False, num_hidden_layers=6, layer_types=cycle(6, 6))
        | dict(
            rope_parameters=by_kind(
                GEMMA4_ROPE["full_attention"] | dict(factor=4.0),
                dict(rope_type="linear", factor=2.0, rope_theta=1e4),
            )
        ),
        vision_config=None,
        audio_config=None,
    ),
}
MODELS = PUBLISHED | EDITED
