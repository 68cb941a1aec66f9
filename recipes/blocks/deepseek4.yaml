# What DeepSeek V4 and 4.1 share: several residual streams, a window over one shared key, and experts in every layer.
# The rules have the names of transformers' modules, which adapters use. DeepSeek publishes others.
version: 1
include: [blocks/decoder, blocks/dspark]

defaults:
  vocab_size: 129280
  num_attention_heads: 64
  num_key_value_heads: 1
  head_dim: 512
  o_groups: 8
  o_lora_rank: 1024
  sliding_window: 128
  index_head_dim: 128
  index_topk: 512
  num_experts_per_tok: 6
  n_shared_experts: 1
  scoring_func: sqrtsoftplus
  norm_topk_prob: true
  routed_scaling_factor: 1.5
  swiglu_limit: 10.0
  hc_mult: 4
  hc_sinkhorn_iters: 20
  hc_eps: 1e-6
  max_position_embeddings: 1048576
  compress_rope_theta: 160000.0

let:
  prefix: 'deepseek'
  mlp: expert_mlp
  experts: config.num_local_experts ?? config.n_routed_experts
  gate_name: 'w1'
  up_name: 'w3'
  down_name: 'w2'
  layer_list: 'model.layers'
  first_layer: 0 # of that list
  hashed: false # whether a table chooses this layer's experts
  key_norm: 'kv_norm'
  q_rank: config.q_lora_rank
  groups: config.o_groups
  group_in: heads * head_dim / groups
  group_out: config.o_lora_rank
  index_heads: config.index_n_heads
  index_head: config.index_head_dim
  streams: config.hc_mult
  all_streams: streams * embed
  launcher_windows: false
  # Only the layers with a compressor scale their rotary embedding, and they have a base of their own.
  saved_rope: config.rope_parameters.compress ?? config.rope_parameters
  theta: config.rope_parameters.main.rope_theta ?? config.rope_theta
  compress_theta: config.rope_parameters.compress.rope_theta ?? config.compress_rope_theta
  rope_types: ['default', 'yarn']
  attention_factor: rope.attention_factor ?? (yarn_gain if config.rope_parameters.compress else 1)
  truncates: true
  rotated_share: config.rope_parameters.main.partial_rotary_factor ?? config.partial_rotary_factor ??
    (config.qk_rope_head_dim / head_dim if config.qk_rope_head_dim else 0.125)
  rotates_part: true
  maxtext_rotates_part: true

choices:
  prefix:
    deepseek: {model.: "", lm_head.: head.}

renames:
  - when: prefix != 'plain'
    keys: {self_attn: attn, mlp: ffn, input_layernorm: attn_norm, post_attention_layernorm: ffn_norm,
           attn_hc.fn: hc_attn_fn, attn_hc.base: hc_attn_base, attn_hc.scale: hc_attn_scale,
           ffn_hc.fn: hc_ffn_fn, ffn_hc.base: hc_ffn_base, ffn_hc.scale: hc_ffn_scale,
           q_a_proj: wq_a, q_a_norm: q_norm, q_b_proj: wq_b, kv_proj: wkv, o_a_proj: wo_a, o_b_proj: wo_b,
           sinks: attn_sink, e_score_correction_bias: bias, shared_experts.gate_proj: shared_experts.w1,
           shared_experts.up_proj: shared_experts.w3, shared_experts.down_proj: shared_experts.w2}
  - {when: prefix == 'deepseek', keys: {embed_tokens: embed}}

tensors:
  - hf: "{layer_list}.{layer - first_layer}"
    tensors:
      - {hf: input_layernorm.weight, maxtext: pre_self_attention_layer_norm/scale, axes: embed}
      - {hf: post_attention_layernorm.weight, maxtext: post_self_attention_layer_norm/scale, axes: embed}
  - hf: "{layer_list}.{layer - first_layer}.self_attn"
    maxtext: self_attention
    tensors:
      - {hf: q_a_proj.weight, maxtext: wq_a/kernel, axes: q_rank embed -> embed q_rank}
      - {hf: q_a_norm.weight, maxtext: q_norm/scale, axes: q_rank}
      - {hf: q_b_proj.weight, maxtext: wq_b/kernel, axes: (heads head_dim) q_rank -> q_rank heads head_dim}
      - {hf: "{key_norm}.weight", maxtext: kv_norm/scale, axes: head_dim}
      - {hf: sinks, maxtext: sinks, axes: heads, dtype: float32}
      - {hf: o_a_proj.weight, maxtext: o_a_proj/kernel, axes: (groups group_out) group_in -> groups group_in group_out}
      - {hf: o_b_proj.weight, maxtext: o_b_proj/kernel, axes: embed (groups group_out) -> (groups group_out) embed}
  - hf: "{layer_list}.{layer - first_layer}.mlp"
    maxtext: mlp
    tensors:
      - {hf: gate.weight, maxtext: MoeBlock_0/gate/kernel, axes: experts embed -> embed experts}
      - when: not hashed
        hf: gate.e_score_correction_bias
        maxtext: MoeBlock_0/gate/bias
        collection: MoEBiasVar
        axes: experts
        dtype: float32
      - {hf: experts, maxtext: MoeBlock_0, include: blocks/experts}
      - {hf: shared_experts, maxtext: shared_experts, include: blocks/mlp}

leave_out:
  - hf: [vision.*, aligner.*, image_*, "*.gate.bias_vl"]
    say: a tower, which the text model has no place for

refuse:
  - when: kv_heads != 1 or config.n_shared_experts != 1 or streams < 2
    say: this family has one key, one shared expert and at least two streams, and its config has other numbers

ambiguous:
  - when: (written.n_routed_experts ?? experts) != experts
    say: n_routed_experts is {written.n_routed_experts}, and num_local_experts is {experts}

inexact:
  - when: not config.scoring_func in ['sqrtsoftplus', 'sigmoid'] or not config.norm_topk_prob
    say: it has no routing by {config.scoring_func} with norm_topk_prob={config.norm_topk_prob} for this family
  - when: launcher_rope or (yarn and attention_factor != 1) or compress_theta % 1 or
      (config.rope_parameters.main.rope_type ?? 'default') != 'default' or
      (rope.partial_rotary_factor ?? rotated_share) != rotated_share
    say: its compressed attention cannot follow these rotary settings

arguments:
  q_lora_rank: q_rank
  qk_rope_head_dim: head_dim * rotated_share // 1
  o_groups: groups
  o_lora_rank: group_out
  sliding_window_size: config.sliding_window
  compress_ratios: each_layer(ratio)
  indexer_n_heads: index_heads
  indexer_head_dim: index_head
  indexer_topk: config.index_topk
  mhc_expansion_rate: streams
  routed_score_func: config.scoring_func
  routed_scaling_factor: config.routed_scaling_factor
  mlp_activations_limit: config.swiglu_limit
  compressed_rope_max_timescale: round(compress_theta)
  rope_interleave: null
  rope_attention_scaling: null

forward:
  unsupported: 'blocks for DeepSeek V4 and 4.1'
