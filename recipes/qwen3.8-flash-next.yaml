version: 1
name: qwen3.8-flash-next
summary: Qwen3.8-Flash-Next, text and prediction layer
model_types: [qwen4_exp, qwen4_exp_text]
include: [blocks/m3, blocks/m3-prediction, blocks/qwen-ngrams]

defaults:
  vocab_size: 248320
  hidden_size: 2048
  num_hidden_layers: 40
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  max_position_embeddings: 32768
  linear_conv_kernel_dim: 4
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  num_experts: 512
  num_experts_per_tok: 10
  norm_topk_prob: true
  hc_count: 4
  hc_lowrank: 320

let:
  embedding_path: 'decoder/token_embedder/embedding'
  norm_path: null
  has_prediction: shape('mtp.fc_hidden.weight') or shape('params/mtp/fc_hidden/kernel')
  stated_predictions: config.mtp_num_hidden_layers
  layer_path: ('mtp/layers_0' if predicts else 'decoder/layers_{layer}')
  cycle: (find(config.layer_types, 'full_attention') ?? find(config.layer_types, 'indexed_attention') ??
    find(config.layer_types, 'qwen_sparse_attention') ?? (config.full_attention_interval ?? 4) - 1) + 1
  is_global: predicts or layer % cycle == cycle - 1
  layer_type: config.layer_types[layer]
  streams: config.hc_count
  wide: streams * embed
  rank: config.hc_lowrank
  queries: 2 * heads * head_dim # each head is followed by its gate
  index: config.indexer_head_dim
  indexes: (config.indexer_n_heads + 1) * index
  value_heads: config.linear_num_value_heads
  value: config.linear_value_head_dim
  values: value_heads * value
  channels: 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
  taps: config.linear_conv_kernel_dim
  mlp: config.shared_expert_intermediate_size
  experts: config.num_experts
  expert_form: 'fused'
  separate_experts: 'joined'
  rotates_part: true
  turned: head_dim * rotated_share // 2
  sections: rope.mrope_section ?? [11, 11, 10]

layers:
  scheme: m3_cycles
  cycle: cycle

tensors:
  - {hf: model.hyper_connection_mixer, maxtext: decoder/hyper_connection_mixer, include: blocks/qwen-streams}
  - hf: "{'mtp' if predicts else 'model'}.layers.{layer % layers}"
    tensors:
      - hf: attn_hyper_connection
        maxtext: attn_hyper_connection
        include: blocks/qwen-streams
        tensors: &inject
          - {hf: block_inject_weight.weight, maxtext: block_inject_weight/kernel, axes: streams wide -> wide streams}
      - {hf: mlp_hyper_connection, maxtext: mlp_hyper_connection, include: blocks/qwen-streams, tensors: *inject}
      - when: is_global
        hf: self_attn
        maxtext: self_attn
        include: blocks/m3-attention
        tensors:
          - {hf: q_norm.weight, maxtext: q_norm/scale, axes: head_dim}
          - {hf: k_norm.weight, maxtext: k_norm/scale, axes: head_dim}
          - {hf: indexer.index_qk_proj.weight, maxtext: indexer/index_qk_proj/kernel, axes: indexes embed -> embed indexes}
          - {hf: indexer.q_layernorm.weight, maxtext: indexer/q_layernorm/scale, axes: index}
          - {hf: indexer.k_layernorm.weight, maxtext: indexer/k_layernorm/scale, axes: index}
      - when: not is_global
        hf: linear_attn
        maxtext: linear_attn
        tensors:
          - {hf: in_proj_qkv.weight, maxtext: in_proj_qkv/kernel, axes: channels embed -> embed channels}
          - {hf: in_proj_z.weight, maxtext: in_proj_z/kernel, axes: values embed -> embed values}
          - {hf: in_proj_b.weight, maxtext: in_proj_b/kernel, axes: value_heads embed -> embed value_heads}
          - {hf: in_proj_a.weight, maxtext: in_proj_a/kernel, axes: value_heads embed -> embed value_heads}
          - {hf: out_proj.weight, maxtext: out_proj/kernel, axes: embed values -> values embed}
          - {hf: conv1d.weight, maxtext: conv1d/kernel, axes: channels 1 taps -> taps 1 channels}
          - {hf: norm.weight, maxtext: norm/scale, axes: value}
          - {hf: A_log, maxtext: A_log, axes: value_heads}
          - {hf: dt_bias, maxtext: dt_bias, axes: value_heads}
      - hf: mlp
        maxtext: mlp
        tensors:
          - {hf: gate.weight, maxtext: gate/linear/kernel, axes: experts embed -> embed experts}
          - {hf: experts, maxtext: experts, include: blocks/m3-experts}
          - {hf: shared_expert, maxtext: shared_expert, include: blocks/m3-mlp}
          - {hf: shared_expert_gate.weight, maxtext: shared_expert_gate/kernel, axes: 1 embed -> embed 1}
  - when: predictions
    hf: mtp
    maxtext: mtp
    tensors:
      - {hf: pre_fc_norm_embedding.weight, maxtext: pre_fc_norm_embedding/scale, axes: embed}
      - {hf: pre_fc_norm_hidden.weight, maxtext: pre_fc_norm_hidden/scale, axes: wide}
      - {hf: fc_embedding.weight, maxtext: fc_embedding/kernel, axes: width embed -> embed width}
      - {hf: fc_hidden.weight, maxtext: fc_hidden/kernel, axes: width embed -> embed width}
      - {hf: hyper_connection_mixer, maxtext: hyper_connection_mixer, include: blocks/qwen-streams}
    sizes: {width: embed}

rest:
  - when: outer.vision_config
    let:
      tower: outer.vision_config
      wide: tower.hidden_size ?? 1152
      inner: tower.intermediate_size ?? 4304
      side: tower.patch_size ?? 16
      merged: wide * (tower.spatial_merge_size ?? 2) * (tower.spatial_merge_size ?? 2)
    hf: visual
    tensors:
      - hf: patch_embed.proj
        weight: [wide, "tower.in_channels ?? 3", "tower.temporal_patch_size ?? 2", side, side]
        bias: true
      - {hf: pos_embed, weight: ["tower.num_position_embeddings ?? 2304", wide]}
      - {hf: merger.norm, weight: [wide], bias: true}
      - {hf: merger.linear_fc1, weight: [merged, merged], bias: true}
      - {hf: merger.linear_fc2, weight: ["tower.out_hidden_size ?? 3584", merged], bias: true}
      - for: {number: "tower.depth ?? 27"}
        hf: blocks.{number}
        tensors:
          - {hf: [norm1, norm2], weight: [wide], bias: true}
          - {hf: attn.qkv, weight: [3 * wide, wide], bias: true}
          - {hf: attn.proj, weight: [wide, wide], bias: true}
          - {hf: mlp.linear_fc1, weight: [inner, wide], bias: true}
          - {hf: mlp.linear_fc2, weight: [wide, inner], bias: true}

leave_out:
  - {hf: [model.visual.*, model.language_model.visual.*], say: "the vision tower, which MaxText has no place for"}

refuse:
  - when: config.layer_types and any_layer((layer_type == 'linear_attention') == is_global)
    say: its layer_types do not repeat in blocks that end in full attention, as MaxText's layers do
  - {when: tied, say: "its head is tied to the embedding, and MaxText's Qwen3.8-Flash-Next has a head of its own"}

ambiguous:
  - when: config.layer_types and (config.full_attention_interval ?? cycle) != cycle
    say: full_attention_interval is {config.full_attention_interval}, and layer_types has an interval of {cycle}

export:
  - when: outer.vision_config and not complete
    text_only: true
    set: {architectures: ['Qwen4ExpForCausalLM'], model_type: 'qwen4_exp_text'}
    say: config.json and the names are those of the text model alone, since the checkpoint has no vision tower
  - when: (stated_predictions ?? 0) != predictions and not complete
    set: {mtp_num_hidden_layers: predictions}
    say: config.json now counts the multi-token-prediction layers that the checkpoint has, which is {predictions}

arguments:
  model_name: 'qwen3.8-flash-next'
  scan_layers: false if cycle != 4 or layers % 4 or (ple_layer ?? 1) != 1
  inhomogeneous_layer_cycle_interval: cycle
  hc_count: streams
  hc_lowrank: rank
  gdn_conv_kernel_dim: taps
  gdn_key_head_dim: config.linear_key_head_dim
  gdn_value_head_dim: value
  gdn_num_key_heads: config.linear_num_key_heads
  gdn_num_value_heads: value_heads
  gdn_output_gate_activation: config.output_gate_type ?? 'silu'
  partial_rotary_factor: rotated_share
  # The sections have no effect on text, but MaxText needs them to add up.
  mrope_section: sections if sections[0] + sections[1] + sections[2] == turned else [turned, 0, 0]
  index_n_heads: config.indexer_n_heads
  index_head_dim: index
  index_select_block_size: config.indexer_compress_ratio
  index_select_budget: config.indexer_budget

forward:
  unsupported: 'residual streams or n-gram tables, which Qwen3.8-Flash-Next needs'

models:
  qwen3.8-flash-next: {model_type: qwen4_exp_text, architectures: [Qwen4ExpForCausalLM], hidden_size: 2560,
                       num_hidden_layers: 48, num_attention_heads: 24, linear_num_value_heads: 48,
                       moe_intermediate_size: 640, shared_expert_intermediate_size: 640, output_gate_type: sigmoid,
                       indexer_n_heads: 4, indexer_kv_heads: 1, indexer_head_dim: 128, indexer_budget: 2048,
                       indexer_compress_ratio: 4, ple_layer_ids: [2], split_ngram_parts: 128, mtp_num_hidden_layers: 1,
                       rope_theta: 10000000.0, partial_rotary_factor: 0.25, max_position_embeddings: 262144,
                       bos_token_id: 248044, eos_token_id: 248044}
  qwen3.8-flash-next-mini: {like: qwen3.8-flash-next, vocab_size: 1024, hidden_size: 256, num_hidden_layers: 4,
                            num_attention_heads: 4, head_dim: 64, linear_num_key_heads: 2, linear_num_value_heads: 4,
                            linear_key_head_dim: 64, linear_value_head_dim: 64, moe_intermediate_size: 64,
                            shared_expert_intermediate_size: 64, num_experts: 8, num_experts_per_tok: 2, hc_lowrank: 32,
                            indexer_n_heads: 2, indexer_head_dim: 32, indexer_budget: 16, heads_per_ngram: 2,
                            ngram_vocab_size_base: 1000, make_ngram_vocab_size_divisible_by: 4, split_ngram_parts: 4,
                            rope_parameters: {rope_type: default, rope_theta: 10000000.0, mrope_section: [3, 3, 2]},
                            bos_token_id: 3, eos_token_id: 3}
