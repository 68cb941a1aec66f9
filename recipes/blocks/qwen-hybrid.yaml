# What Qwen3-Next and Qwen3.5 share: blocks of gated delta nets that end in one layer of gated attention.
version: 1
include: [blocks/decoder]

defaults:
  vocab_size: 248320
  num_attention_heads: 16
  head_dim: 256
  max_position_embeddings: 32768
  partial_rotary_factor: 0.25
  linear_conv_kernel_dim: 4
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_num_key_heads: 16
  linear_num_value_heads: 32

let:
  cycle: (find(config.layer_types, 'full_attention') ?? (config.full_attention_interval ?? 4) - 1) + 1
  is_global: layer % cycle == cycle - 1
  layer_type: ('full_attention' if is_global else 'linear_attention')
  gated_head: 2 * head_dim
  groups: config.linear_num_key_heads
  value_heads: config.linear_num_value_heads
  members: value_heads / groups
  key: config.linear_key_head_dim
  value: config.linear_value_head_dim
  channels: 2 * groups * key + value_heads * value
  taps: config.linear_conv_kernel_dim
  rope_types: ['default']
  rotates_part: true
  maxtext_rotates_part: true
  left_out_layer: ('mtp.layers.0')
  has_unlisted_parts: config.mtp_num_hidden_layers == null

layers:
  scheme: hybrid
  cycle: cycle

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: input_layernorm.weight, maxtext: input_layernorm/scale, axes: embed}
      - {hf: post_attention_layernorm.weight, maxtext: post_attention_layernorm/scale, axes: embed}
  - when: is_global
    hf: model.layers.{layer}.self_attn
    maxtext: attention/attention
    tensors:
      - {hf: q_proj.weight, maxtext: query/kernel, axes: (heads gated_head) embed -> embed heads gated_head}
      - {hf: k_proj.weight, maxtext: key/kernel, axes: (kv_heads head_dim) embed -> embed kv_heads head_dim}
      - {hf: v_proj.weight, maxtext: value/kernel, axes: (kv_heads head_dim) embed -> embed kv_heads head_dim}
      - {hf: o_proj.weight, maxtext: out/kernel, axes: embed (heads head_dim) -> (heads head_dim) embed}
      - {hf: q_norm.weight, maxtext: query_norm/scale, axes: head_dim}
      - {hf: k_norm.weight, maxtext: key_norm/scale, axes: head_dim}
  - when: not is_global
    hf: model.layers.{layer}.linear_attn
    maxtext: attention
    tensors:
      - {hf: conv1d.weight, maxtext: conv1d/kernel, axes: channels 1 taps -> taps 1 channels}
      - {hf: norm.weight, maxtext: norm/rms_norm/scale, axes: value}
      - {hf: out_proj.weight, maxtext: out_proj/kernel, axes: embed (value_heads value) -> (value_heads value) embed}
      - {hf: A_log, maxtext: A_log, axes: value_heads}
      - {hf: dt_bias, maxtext: dt_bias, axes: value_heads}

rest:
  - when: shape('mtp.layers.0.self_attn.o_proj.weight')
    hf: mtp
    tensors:
      - {hf: fc, weight: [embed, 2 * embed]}
      - {hf: [pre_fc_norm_embedding, pre_fc_norm_hidden, norm], weight: [embed]}

leave_out:
  - hf: mtp.*
    say: the multi-token-prediction layer, which the text model has no place for

refuse:
  - when: config.layer_types and any_layer(config.layer_types[layer] != layer_type)
    say: its layer_types do not repeat in blocks that end in full attention, as MaxText's layers do

ambiguous:
  - when: config.layer_types and (config.full_attention_interval ?? cycle) != cycle
    say: full_attention_interval is {config.full_attention_interval}, and layer_types has an interval of {cycle}

inexact:
  - when: not activation in ['silu', 'swish']
    say: its delta net has SiLU, not {activation}
  - when: not (config.output_gate_type ?? 'silu') in ['silu', 'swish']
    say: its delta net's output gate has SiLU, not {config.output_gate_type}

export:
  - when: config.mtp_num_hidden_layers and not complete
    set: {mtp_num_hidden_layers: 0}
    say: config.json now has no multi-token-prediction layer, since the checkpoint has none

arguments:
  inhomogeneous_layer_cycle_interval: cycle
  gdn_conv_kernel_dim: taps
  gdn_key_head_dim: key
  gdn_value_head_dim: value
  gdn_num_key_heads: groups
  gdn_num_value_heads: value_heads
  partial_rotary_factor: rotated_share

forward:
  norm_offset: 1
  attention_norm: 'input_layernorm'
  attention: ('attention/attention' if is_global else 'attention')
  attention_kind: ('grouped' if is_global else 'delta')
  output_gate: true
  key_heads: groups
  mlp_norm: 'post_attention_layernorm'
