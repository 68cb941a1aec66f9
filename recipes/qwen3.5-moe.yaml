version: 1
name: qwen3.5-moe
summary: Qwen3.5, mixture of experts with gated delta nets; text only
model_types: [qwen3_5_moe, qwen3_5_moe_text]
include: [blocks/decoder]

defaults:
  vocab_size: 248320
  hidden_size: 2048
  num_hidden_layers: 40
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  max_position_embeddings: 32768
  partial_rotary_factor: 0.25
  linear_conv_kernel_dim: 4
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  num_experts: 256
  num_experts_per_tok: 8

let:
  prefix: ('language_model_inside' if outer.text_config else 'plain')
  peft_prefix: ('language_model_inside' if is_wrapped and outer.architectures else 'plain')
  expert_form: 'fused'
  mlp: expert_mlp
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
  # Text has one position on all three axes, so any sections that cover the frequencies are right.
  sections: rope.mrope_section ?? [11, 11, 10]
  frequencies: head_dim * rotated_share // 2

layers:
  scheme: hybrid
  cycle: cycle

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: input_layernorm.weight, maxtext: input_layernorm/scale, axes: embed}
      - {hf: post_attention_layernorm.weight, maxtext: post_attention_layernorm/scale, axes: embed}
      - {hf: mlp.gate.weight, maxtext: mlp/routed_experts/gate/kernel, axes: experts embed -> embed experts}
      - {hf: mlp.experts, maxtext: mlp/routed_experts, include: blocks/experts}
      - {hf: mlp.shared_expert, maxtext: mlp/shared_expert, include: blocks/mlp}
      - {hf: mlp.shared_expert_gate.weight, maxtext: mlp/shared_expert_gate/kernel, axes: 1 embed -> embed 1}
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
      # Hugging Face has all queries, then all keys, and so on. MaxText has the four of one key head together.
      - hf: [in_proj_qkv.weight, in_proj_z.weight]
        maxtext: in_proj_qkvz/kernel
        axes: (groups key + groups key + groups members value) embed, (groups members value) embed
          -> embed (groups (key + key + members value + members value))
      - hf: [in_proj_b.weight, in_proj_a.weight]
        maxtext: in_proj_ba/kernel
        axes: (groups members) embed, (groups members) embed -> embed (groups (members + members))
      - {hf: conv1d.weight, maxtext: conv1d/kernel, axes: channels 1 taps -> taps 1 channels}
      - {hf: norm.weight, maxtext: norm/rms_norm/scale, axes: value}
      - {hf: out_proj.weight, maxtext: out_proj/kernel, axes: embed (value_heads value) -> (value_heads value) embed}
      - {hf: A_log, maxtext: A_log, axes: value_heads}
      - {hf: dt_bias, maxtext: dt_bias, axes: value_heads}

leave_out:
  - hf: [model.visual.*, model.language_model.visual.*, visual.*]
    say: the vision tower, which the text model has no place for
  - hf: mtp.*
    say: the multi-token-prediction layer, which the text model has no place for

refuse:
  - when: config.shared_expert_intermediate_size != expert_mlp
    say: MaxText's shared expert is as wide as the routed ones, and shared_expert_intermediate_size differs
  - when: config.layer_types and any_layer(config.layer_types[layer] != layer_type)
    say: its layer_types do not repeat in blocks that end in full attention, as MaxText's layers do

ambiguous:
  - when: config.layer_types and (config.full_attention_interval ?? cycle) != cycle
    say: full_attention_interval is {config.full_attention_interval}, and layer_types has an interval of {cycle}

inexact:
  - when: not activation in ['silu', 'swish']
    say: its delta net has SiLU, not {activation}

export:
  - when: config.mtp_num_hidden_layers and not complete
    set: {mtp_num_hidden_layers: 0}
    say: config.json now has no multi-token-prediction layer, since the checkpoint has none
  - when: outer.vision_config and not complete
    text_only: true
    set: {architectures: ['Qwen3_5MoeForCausalLM'], model_type: 'qwen3_5_moe_text'}
    say: config.json and the names are those of the text model alone, since the checkpoint has no vision tower

arguments:
  model_name: 'qwen3.5-35b-a3b'
  inhomogeneous_layer_cycle_interval: cycle
  gdn_conv_kernel_dim: taps
  gdn_key_head_dim: key
  gdn_value_head_dim: value
  gdn_num_key_heads: groups
  gdn_num_value_heads: value_heads
  partial_rotary_factor: rotated_share
  mrope_section: sections if sections[0] + sections[1] + sections[2] == frequencies else [frequencies, 0, 0]

forward:
  norm_offset: 1
  attention_norm: 'input_layernorm'
  attention: ('attention/attention' if is_global else 'attention')
  attention_kind: ('grouped' if is_global else 'delta')
  output_gate: true
  key_heads: groups
  mlp_norm: 'post_attention_layernorm'
  mlp: 'mlp/shared_expert'
  mlp_gate: 'mlp/shared_expert_gate'
  experts: 'mlp/routed_experts'

models:
  qwen3.5-35b-a3b:
    architectures: [Qwen3_5MoeForConditionalGeneration]
    vision_config: {model_type: qwen3_5_moe}
    text_config:
      model_type: qwen3_5_moe_text
      max_position_embeddings: 262144
      eos_token_id: 248044
      rope_theta: 10000000.0
      rope_parameters: {rope_type: default, rope_theta: 10000000.0, partial_rotary_factor: 0.25,
                        mrope_interleaved: true, mrope_section: [11, 11, 10]}
  qwen3.5-397b-a17b:
    like: qwen3.5-35b-a3b
    text_config: {hidden_size: 4096, num_hidden_layers: 60, num_attention_heads: 32, linear_num_value_heads: 64,
                  moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024, num_experts: 512,
                  num_experts_per_tok: 10}
  qwen3.5-9b: "it is dense, and the recipe is for the mixtures of experts"
