version: 1
name: glm5.3
summary: GLM-5.3-Flash, text and prediction layer
model_types: [glm5_next, glm5_next_text]
include: [blocks/m3, blocks/m3-prediction]

defaults:
  vocab_size: 154880
  hidden_size: 4096
  intermediate_size: 12288
  moe_intermediate_size: 2048
  num_hidden_layers: 45
  num_attention_heads: 64
  max_position_embeddings: 1048576
  rms_norm_eps: 1e-5
  n_shared_experts: 1
  n_routed_experts: 288
  num_experts_per_tok: 8
  routed_scaling_factor: 2.5
  norm_topk_prob: true
  n_group: 1
  topk_group: 1
  swiglu_limit: 10.0
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 256
  v_head_dim: 256
  index_topk: 2048
  index_head_dim: 128
  index_n_heads: 32
  index_kpool: 16
  index_kpool_always_select_tail: true
  linear_head_dim: 128
  linear_num_heads: 64
  linear_conv_kernel_dim: 4
  linear_lower_bound: -5.0
  hc_mult: 4
  hc_eps: 1e-6
  hc_sinkhorn_iters: 20

let:
  prefix: ('language_model_inside' if outer.text_config else 'plain')
  has_prediction: shape('model.language_model.layers.{layers}.enorm.weight') or
    shape('model.layers.{layers}.enorm.weight') or shape('params/mtp/enorm/weight')
  stated_predictions: config.num_nextn_predict_layers
  layer_path: ('mtp' if predicts else 'decoder/layers_{layer}')
  dense_layers: find(config.mlp_layer_types, 'sparse') ?? (layers if config.mlp_layer_types else min(3, layers))
  is_global: predicts or layer % 4 == 3
  layer_type: config.layer_types[layer]
  shares_indexer: (config.indexer_types[layer] == 'shared' if config.indexer_types
    else config.index_topk_pattern[layer] in ['S', 'shared'] if config.index_topk_pattern
    else max(layer + 1 - (config.index_skip_topk_offset ?? 2), 0) % max(config.index_topk_freq ?? 1, 1))
  experts: config.num_local_experts ?? config.n_routed_experts
  wide: config.hc_mult * embed
  mixes: (2 + config.hc_mult) * config.hc_mult
  linear: config.linear_attn_config
  delta_heads: linear.num_heads ?? config.linear_num_heads
  delta_head: linear.head_dim ?? config.linear_head_dim
  delta: delta_heads * delta_head
  taps: linear.short_conv_kernel_size ?? config.linear_conv_kernel_dim
  bound: linear.gate_lower_bound ?? (config.linear_lower_bound if linear.safe_gate != false)
  q_rank: config.q_lora_rank
  kv_rank: config.kv_lora_rank
  queries: heads * config.qk_nope_head_dim
  values: heads * config.v_head_dim
  keys_and_values: queries + values
  index: config.index_head_dim
  index_heads: config.index_n_heads
  pool: config.index_kpool
  joined: 2 * embed

layers:
  scheme: m3_slots
  leading: dense_layers

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: input_layernorm.weight, maxtext: input_layernorm/weight, axes: embed}
      - {hf: post_attention_layernorm.weight, maxtext: post_attention_layernorm/weight, axes: embed}
      - when: not predicts
        tensors:
          - {hf: hc_attn_fn, maxtext: attn_hc/fn, axes: mixes wide -> wide mixes}
          - {hf: hc_attn_base, maxtext: attn_hc/base, axes: mixes}
          - {hf: hc_attn_scale, maxtext: attn_hc/scale, axes: 3}
          - {hf: hc_ffn_fn, maxtext: ffn_hc/fn, axes: mixes wide -> wide mixes}
          - {hf: hc_ffn_base, maxtext: ffn_hc/base, axes: mixes}
          - {hf: hc_ffn_scale, maxtext: ffn_hc/scale, axes: 3}
      - when: predicts
        tensors:
          - {hf: enorm.weight, maxtext: enorm/weight, axes: embed}
          - {hf: hnorm.weight, maxtext: hnorm/weight, axes: embed}
          - {hf: eh_proj.weight, maxtext: eh_proj/kernel, axes: embed joined -> joined embed}
          - {hf: shared_head.norm.weight, maxtext: shared_head_norm/weight, axes: embed}
      - {when: layer < dense_layers, hf: mlp, maxtext: mlp, include: blocks/m3-mlp}
  - when: layer >= dense_layers
    hf: model.layers.{layer}.mlp
    maxtext: mlp
    sizes: {mlp: config.n_shared_experts * expert_mlp}
    tensors:
      - {hf: gate.weight, maxtext: gate/weight, axes: experts embed -> embed experts}
      # It is among the parameters, since MaxText cannot load a list's members from any other collection.
      - {hf: gate.e_score_correction_bias, maxtext: gate/e_score_correction_bias, axes: experts, dtype: float32}
      - {hf: experts, maxtext: experts, include: blocks/m3-experts}
      - {hf: shared_experts, maxtext: shared_experts, include: blocks/m3-mlp}
  - when: not is_global
    hf: model.layers.{layer}.self_attn
    maxtext: self_attn
    include: blocks/delta-attention
    tensors:
      - {hf: q_conv1d.weight, maxtext: q_conv1d/weight, axes: delta 1 taps}
      - {hf: k_conv1d.weight, maxtext: k_conv1d/weight, axes: delta 1 taps}
      - {hf: v_conv1d.weight, maxtext: v_conv1d/weight, axes: delta 1 taps}
      - {hf: A_log, maxtext: A_log, axes: delta_heads}
      - {hf: g_a_proj.weight, maxtext: g_a_proj/kernel, axes: delta_head embed -> embed delta_head}
      - {hf: g_b_proj.weight, maxtext: g_b_proj/kernel, axes: delta delta_head -> delta_head delta}
      - {hf: o_norm.weight, maxtext: o_norm/weight, axes: delta_head}
      - {hf: o_proj.weight, maxtext: o_proj/kernel, axes: embed delta -> delta embed}
  - when: is_global
    hf: model.layers.{layer}.self_attn
    maxtext: self_attn
    tensors:
      - {hf: q_a_proj.weight, maxtext: q_a_proj/kernel, axes: q_rank embed -> embed q_rank}
      - {hf: q_a_layernorm.weight, maxtext: q_a_layernorm/weight, axes: q_rank}
      - {hf: q_b_proj.weight, maxtext: q_b_proj/kernel, axes: queries q_rank -> q_rank queries}
      - {hf: kv_a_proj_with_mqa.weight, maxtext: kv_a_proj_with_mqa/kernel, axes: kv_rank embed -> embed kv_rank}
      - {hf: kv_a_layernorm.weight, maxtext: kv_a_layernorm/weight, axes: kv_rank}
      - {hf: kv_b_proj.weight, maxtext: kv_b_proj/kernel, axes: keys_and_values kv_rank -> kv_rank keys_and_values}
      - {hf: o_proj.weight, maxtext: o_proj/kernel, axes: embed values -> values embed}
      - hf: indexer
        maxtext: indexer
        tensors:
          - {hf: wq_b.weight, maxtext: wq_b/kernel, axes: (index_heads index) q_rank -> q_rank (index_heads index)}
          - {hf: wk.weight, maxtext: wk/kernel, axes: index embed -> embed index}
          - {hf: k_norm.weight, maxtext: k_norm/weight, axes: index}
          - {hf: k_norm.bias, maxtext: k_norm/bias, axes: index}
          - {hf: weights_proj.weight, maxtext: weights_proj/kernel, axes: index_heads embed -> embed index_heads}
          - {hf: index_kpool_compress_ape, maxtext: index_kpool_compress_ape, axes: pool index}
          - {hf: index_kpool_compress_gate, maxtext: index_kpool_compress_gate, axes: index embed}

rest:
  - when: outer.vision_config
    let:
      tower: outer.vision_config
      wide: tower.hidden_size ?? 1024
      inner: tower.intermediate_size ?? 4096
      out: tower.out_hidden_size ?? 1536
      projected: tower.projection_intermediate_size ?? 10240
      side: tower.patch_size ?? 14
      merge: tower.spatial_merge_size ?? 2
      biased: tower.attention_bias ?? true
    hf: visual
    tensors:
      - hf: patch_embed.proj
        weight: [wide, "tower.in_channels ?? 3", "tower.temporal_patch_size ?? 2", side, side]
        bias: true
      - {hf: post_layernorm, weight: [wide]}
      - {hf: downsample, weight: [out, wide, merge, merge], bias: true}
      - {hf: merger.proj, weight: [out, out]}
      - {hf: merger.post_projection_norm, weight: [out], bias: true}
      - {hf: [merger.gate_proj, merger.up_proj], weight: [projected, out]}
      - {hf: merger.down_proj, weight: [out, projected]}
      - for: {number: "tower.depth ?? 24"}
        hf: blocks.{number}
        tensors:
          - {hf: [norm1, norm2], weight: [wide]}
          - {hf: [attn.q_norm, attn.k_norm], weight: ["wide // (tower.num_heads ?? 16)"]}
          - {hf: attn.qkv, weight: [3 * wide, wide], bias: biased}
          - {hf: attn.proj, weight: [wide, wide], bias: biased}
          - {hf: [mlp.gate_proj, mlp.up_proj], weight: [inner, wide], bias: biased}
          - {hf: mlp.down_proj, weight: [wide, inner], bias: biased}

leave_out:
  - {hf: [model.visual.*, visual.*], say: "the vision tower, which MaxText has no place for"}

refuse:
  - when: config.layer_types and any_layer((layer_type == 'linear_attention') == is_global)
    say: its layer_types do not give every fourth layer full attention, as MaxText's layers do
  - when: config.mlp_layer_types and any_layer((config.mlp_layer_types[layer] == 'sparse') != (layer >= dense_layers))
    say: its mlp_layer_types have a dense layer after a sparse one, and in MaxText the dense ones come first
  - when: any_layer(is_global and shares_indexer)
    say: some of its layers share an indexer, and in MaxText's GLM-5.3 each has its own
  - {when: tied, say: "its head is tied to the embedding, and MaxText's GLM-5.3 has a head of its own"}

ambiguous:
  - when: min(written.first_k_dense_replace ?? dense_layers, layers) != dense_layers
    say: >-
      first_k_dense_replace is {written.first_k_dense_replace}, and transformers takes {dense_layers} dense layers
      from mlp_layer_types or its default

# MaxText has no arguments for these.
inexact:
  - when: ([delta_heads, delta_head, taps, bound] != [64, 128, 4, -5])
    say: >-
      its linear attention has 64 heads of 128, 4 taps and a lower bound of -5, and the config has {delta_heads},
      {delta_head}, {taps} and {bound}
  - when: pool != 4 or not config.index_kpool_always_select_tail
    say: its indexer has an index_kpool of 4, and always selects the tail
  - {when: config.hc_eps != 1e-6, say: "its hc_eps is 1e-6, and the config's is {config.hc_eps}"}
  - {when: not dense_layers, say: its first layer must be dense}

export:
  - when: (stated_predictions ?? 0) != predictions and not complete
    set: {num_nextn_predict_layers: predictions}
    say: config.json now counts the multi-token-prediction layers that the checkpoint has, which is {predictions}

arguments:
  model_name: 'glm5.3-flash'
  base_num_kv_heads: heads
  head_dim: null
  rope_max_timescale: null
  first_num_dense_layers: dense_layers
  shared_experts: config.n_shared_experts
  routed_scaling_factor: config.routed_scaling_factor
  n_routing_groups: config.n_group
  topk_routing_group: config.topk_group
  mlp_activations_limit: config.swiglu_limit
  q_lora_rank: q_rank
  kv_lora_rank: kv_rank
  qk_nope_head_dim: config.qk_nope_head_dim
  v_head_dim: config.v_head_dim
  indexer_n_heads: index_heads
  indexer_head_dim: index
  indexer_topk: config.index_topk
  mhc_expansion_rate: config.hc_mult
  sinkhorn_iterations: config.hc_sinkhorn_iters

forward:
  unsupported: 'residual streams or delta attention by channel, which GLM-5.3 needs'

models:
  glm5.3-flash:
    architectures: [Glm5NextForConditionalGeneration]
    vision_config: {depth: 24}
    text_config: {model_type: glm5_next_text, index_kpool: 4, num_nextn_predict_layers: 1, pad_token_id: 154820}
