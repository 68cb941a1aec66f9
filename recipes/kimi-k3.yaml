version: 1
name: kimi-k3
summary: Kimi K3, text
model_types: [kimi_k3, kimi_linear]
include: [blocks/decoder, blocks/norms, blocks/moonvit]

defaults:
  routed_scaling_factor: 1.0
  moe_renormalize: true
  moe_router_activation_func: sigmoid

let:
  linear: config.linear_attn_config
  full_layers: linear.full_attn_layers # the config counts from 1
  is_global: layer + 1 in full_layers
  cycle: full_layers[0] ?? 1
  dense_layers: min(config.first_k_dense_replace ?? 0, layers)
  leading: min((dense_layers + cycle - 1) // cycle * cycle, layers)
  is_scannable: not any_layer(layer >= leading + cycle and layer < layers - (layers - leading) % cycle and
    is_global != (layer + 1 - cycle in full_layers))
  delta_heads: linear.num_heads
  delta_head: linear.head_dim
  delta: delta_heads * delta_head
  taps: linear.short_conv_kernel_size
  # The published A_log is filled up with zeros to the size of a head.
  a_log: 'layers.{find(each_layer(is_global), false)}.self_attn.A_log'
  decay_form: ('exact' if (shape('language_model.model.{a_log}') ?? shape('model.{a_log}')) == [delta_heads]
    else 'padded')
  decays: max(delta_heads, delta_head) if decay_form == 'padded' else delta_heads
  q_rank: config.q_lora_rank
  kv_rank: config.kv_lora_rank
  latent: kv_rank + config.qk_rope_head_dim
  query: config.qk_nope_head_dim + config.qk_rope_head_dim
  value: config.v_head_dim
  key_value: config.qk_nope_head_dim + value
  narrow: config.routed_expert_hidden_size # the width in which the routed experts work
  shared_mlp: (config.num_shared_experts ?? 0) * expert_mlp
  gate_name: 'w1'
  up_name: 'w3'
  down_name: 'w2'
  maxtext_activation: activation == 'situ'
  peft_prefix: ('language_model_first' if is_wrapped else 'plain')

layers:
  scheme: unrolled
  leading: leading
  cycle: cycle

choices:
  decay_form: {padded: {}, exact: {}}

tensors:
  - {hf: model.output_attn_res_norm.weight, maxtext: decoder/output_attn_res_norm/scale, axes: embed}
  - {hf: model.output_attn_res_proj.weight, maxtext: decoder/output_attn_res_proj/kernel, axes: 1 embed -> embed 1}
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attention_res_norm.weight, maxtext: self_attention_res_norm/scale, axes: embed}
      - {hf: self_attention_res_proj.weight, maxtext: self_attention_res_proj/kernel, axes: 1 embed -> embed 1}
      - {hf: mlp_res_norm.weight, maxtext: mlp_res_norm/scale, axes: embed}
      - {hf: mlp_res_proj.weight, maxtext: mlp_res_proj/kernel, axes: 1 embed -> embed 1}
      - {when: layer < dense_layers, hf: mlp, maxtext: mlp, include: blocks/mlp}
  - when: not is_global
    hf: model.layers.{layer}.self_attn
    maxtext: self_attention
    include: blocks/delta-attention
    tensors:
      - {hf: q_conv1d.weight, maxtext: q_conv1d/kernel, axes: delta 1 taps -> taps 1 delta}
      - {hf: k_conv1d.weight, maxtext: k_conv1d/kernel, axes: delta 1 taps -> taps 1 delta}
      - {hf: v_conv1d.weight, maxtext: v_conv1d/kernel, axes: delta 1 taps -> taps 1 delta}
      - {hf: A_log, maxtext: A_log, axes: decays, rows: delta_heads}
      - {hf: g_proj.weight, maxtext: g_proj/kernel, axes: delta embed -> embed delta}
      - {hf: o_norm.weight, maxtext: o_norm/scale, axes: delta_head}
      - {hf: o_proj.weight, maxtext: out/kernel, axes: embed delta -> delta embed}
  - when: is_global
    hf: model.layers.{layer}.self_attn
    maxtext: self_attention
    tensors:
      - {hf: q_a_proj.weight, maxtext: wq_a/kernel, axes: q_rank embed -> embed q_rank}
      - {hf: q_a_layernorm.weight, maxtext: q_norm/scale, axes: q_rank}
      - {hf: q_b_proj.weight, maxtext: wq_b/kernel, axes: (heads query) q_rank -> q_rank heads query}
      - {hf: kv_a_proj_with_mqa.weight, maxtext: wkv_a/kernel, axes: latent embed -> embed latent}
      - {hf: kv_a_layernorm.weight, maxtext: kv_norm/scale, axes: kv_rank}
      - {hf: kv_b_proj.weight, maxtext: wkv_b/kernel, axes: (heads key_value) kv_rank -> kv_rank heads key_value}
      - {hf: g_proj.weight, maxtext: g_proj/kernel, axes: (heads value) embed -> embed heads value}
      - {hf: o_proj.weight, maxtext: out/kernel, axes: embed (heads value) -> heads value embed}
  - when: layer >= dense_layers
    hf: model.layers.{layer}.block_sparse_moe
    maxtext: mlp
    tensors:
      - {hf: gate.weight, maxtext: routed_experts/gate/kernel, axes: experts embed -> embed experts}
      - hf: gate.e_score_correction_bias
        maxtext: routed_experts/gate/bias
        axes: experts
        collection: MoEBiasVar
        dtype: float32
      - {hf: routed_expert_down_proj.weight, maxtext: routed_expert_down_proj/kernel, axes: narrow embed -> embed narrow}
      - {hf: routed_expert_norm.weight, maxtext: routed_expert_norm/scale, axes: narrow}
      - {hf: routed_expert_up_proj.weight, maxtext: routed_expert_up_proj/kernel, axes: embed narrow -> narrow embed}
      - {hf: experts, maxtext: routed_experts, sizes: {embed: narrow}, include: blocks/experts}
      - {when: shared_mlp, hf: shared_experts, maxtext: shared_expert, sizes: {mlp: shared_mlp}, include: blocks/mlp}

leave_out:
  - {hf: [vision_tower.*, mm_projector.*], say: "the vision tower, which MaxText has no place for"}

refuse:
  - when: not (config.attn_res_block_size and narrow and config.latent_moe_use_norm and q_rank and
      config.mla_use_output_gate and linear.use_full_rank_gate)
    say: >-
      MaxText runs only Kimi K3's form of kimi_linear, with attn_res_block_size, routed_expert_hidden_size,
      latent_moe_use_norm, q_lora_rank, mla_use_output_gate and use_full_rank_gate
  - when: delta_heads != heads
    say: its linear attention has {delta_heads} heads and its full attention {heads}, and MaxText has one number for both
  - when: (config.moe_layer_freq ?? 1) != 1
    say: its moe_layer_freq is not 1, and in MaxText every layer after the dense ones has experts

inexact:
  - when: ([config.activation_situ_beta, config.activation_situ_linear_beta] != [4, 25])
    say: its SiTU has an activation_situ_beta of 4 and an activation_situ_linear_beta of 25
  - {when: not config.mla_use_nope, say: its latent attention has no rotary embedding}
  - when: not config.moe_renormalize or config.moe_router_activation_func != 'sigmoid'
    say: its router has a sigmoid, and makes the weights of the chosen experts sum to 1

export:
  - when: outer.vision_config and not complete
    text_only: true
    set: {architectures: ['KimiLinearForCausalLM'], model_type: 'kimi_linear'}
    say: config.json and the names are those of the text model alone, since the checkpoint has no vision tower

arguments:
  model_name: 'kimi-k3'
  scan_layers: false if not is_scannable
  base_num_kv_heads: heads
  head_dim: delta_head
  mlp_activations: null
  rope_max_timescale: null
  inhomogeneous_layer_cycle_interval: cycle
  full_attn_layers: layers_where(is_global)
  attn_res_block_size: config.attn_res_block_size
  short_conv_kernel_size: taps
  kda_gate_lower_bound: linear.gate_lower_bound ?? 'null' if linear.gate_lower_bound != -5
  q_lora_rank: q_rank
  kv_lora_rank: kv_rank
  qk_nope_head_dim: config.qk_nope_head_dim
  qk_rope_head_dim: config.qk_rope_head_dim
  v_head_dim: value
  first_num_dense_layers: dense_layers
  num_experts_per_tok: config.num_experts_per_token
  routed_scaling_factor: config.routed_scaling_factor
  n_routing_groups: config.num_expert_group if (config.num_expert_group ?? 1) > 1
  topk_routing_group: config.topk_group if (config.num_expert_group ?? 1) > 1
  shared_experts: config.num_shared_experts ?? 0
  routed_expert_hidden_size: narrow
  # MaxText has these sizes twice.
  num_shared_experts: config.num_shared_experts ?? 0
  moe_intermediate_size: expert_mlp
  shared_intermediate_size: shared_mlp
  moe_expert_input_dim: narrow
  moe_router_input_dim: embed

forward:
  unsupported: 'attention residuals or delta attention by channel, which Kimi K3 needs'

models:
  kimi-k3: {model_type: kimi_linear, architectures: [KimiLinearForCausalLM], vocab_size: 163840, hidden_size: 7168,
            intermediate_size: 33792, num_hidden_layers: 93, num_attention_heads: 96, num_key_value_heads: 96,
            max_position_embeddings: 1048576, rms_norm_eps: 1e-5, hidden_act: situ, activation_situ_beta: 4.0,
            activation_situ_linear_beta: 25.0, attn_res_block_size: 12, q_lora_rank: 1536, kv_lora_rank: 512,
            qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, mla_use_nope: true, mla_use_output_gate: true,
            first_k_dense_replace: 1, num_experts: 896, num_experts_per_token: 16, num_shared_experts: 2,
            moe_intermediate_size: 3072, routed_expert_hidden_size: 3584, latent_moe_use_norm: true,
            bos_token_id: 163584, eos_token_id: 163586, pad_token_id: 163839,
            linear_attn_config: {num_heads: 96, head_dim: 128, short_conv_kernel_size: 4, gate_lower_bound: -5.0,
              use_full_rank_gate: true, full_attn_layers: [4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60, 64,
              68, 72, 76, 80, 84, 88, 92, 93], kda_layers: [1, 2, 3, 5, 6, 7, 9, 10, 11, 13, 14, 15, 17, 18, 19, 21, 22,
              23, 25, 26, 27, 29, 30, 31, 33, 34, 35, 37, 38, 39, 41, 42, 43, 45, 46, 47, 49, 50, 51, 53, 54, 55, 57,
              58, 59, 61, 62, 63, 65, 66, 67, 69, 70, 71, 73, 74, 75, 77, 78, 79, 81, 82, 83, 85, 86, 87, 89, 90, 91]}}
