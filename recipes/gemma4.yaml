version: 1
name: gemma4
summary: Gemma 4, dense, mixture of experts, E2B and E4B; the vision tower of 26B and 31B with --multimodal
model_types: [gemma4, gemma4_text]
include: [blocks/gemma, blocks/gemma4-vision, blocks/gemma4-rest]

defaults:
  vocab_size: 262144
  num_hidden_layers: 30
  sliding_window: 512
  global_head_dim: 512
  hidden_size_per_layer_input: 256
  vocab_size_per_layer_input: 262144
  num_kv_shared_layers: 0
  attention_k_eq_v: false
  enable_moe_block: false
  rope_parameters:
    full_attention: {rope_type: proportional, partial_rotary_factor: 0.25, rope_theta: 1000000.0}
    sliding_attention: {rope_type: default, rope_theta: 10000.0}

let:
  prefix: ('language_model_inside' if outer.text_config else 'plain')
  expert_form: 'fused'
  sparse: config.enable_moe_block
  head_norms: true
  # E2B and E4B give each layer an input of its own, and their last layers use the keys and values of earlier ones.
  layer_input: config.hidden_size_per_layer_input ?? 0
  sharing_layers: config.num_kv_shared_layers ?? 0
  small: layer_input or sharing_layers
  has_unlisted_parts: sharing_layers
  cycle: 5 if small and config.layer_types[4] == 'full_attention' else 6
  keyed_layers: layers - sharing_layers
  has_key: layer < keyed_layers
  has_value: has_key and not (is_global and config.attention_k_eq_v)
  # This is the last layer of this one's kind that has keys.
  key_layer: keyed_layers // cycle * cycle - 1 if is_global else keyed_layers - (1 if keyed_layers % cycle else 2)
  # transformers 5 saves the sizes of global layers in per_layer_config.
  by_layer: config.per_layer_config
  global_head_dim: by_layer[cycle - 1].head_dim ?? head_dim if by_layer != null else config.global_head_dim
  global_kv_heads: (by_layer[cycle - 1].num_key_value_heads if by_layer != null
    else config.num_global_key_value_heads if config.attention_k_eq_v) ?? kv_heads
  layer_fields: (by_layer[layer].head_dim != null) + (by_layer[layer].num_key_value_heads != null)
  rope_types: ['proportional', 'default']
  rotates_part: rope_type == 'proportional'
  maxtext_rotates_part: true
  written_theta: null # no release of transformers reads Gemma 4's rope_theta
  has_local_rope: true
  maxtext_has_local_rope: local_type == 'default'

layers:
  scheme: blocks

tensors:
  - hf: model.layers.{layer}
    tensors:
      - hf: self_attn
        maxtext: self_attention
        sizes:
          head_dim: global_head_dim if is_global else head_dim
          kv_heads: global_kv_heads if is_global else kv_heads
        include: blocks/attention
      - {hf: layer_scalar, maxtext: layer_scalar, axes: 1}
      - hf: mlp
        maxtext: "mlp{'/moe_block/shared_experts' if sparse else ''}"
        sizes: {mlp: 2 * mlp if config.use_double_wide_mlp and not has_key else mlp}
        include: blocks/mlp
  - when: layer_input
    hf: model
    maxtext: decoder/per_layer_embedder
    sizes: {vocab: config.vocab_size_per_layer_input, inputs: layers * layer_input}
    tensors:
      - {hf: embed_tokens_per_layer.weight, maxtext: embed_tokens_per_layer, axes: vocab inputs}
      - hf: per_layer_model_projection.weight
        maxtext: per_layer_model_projection/kernel
        axes: inputs embed -> embed inputs
      - {hf: per_layer_projection_norm.weight, maxtext: per_layer_projection_norm/scale, axes: layer_input}
  - when: layer_input
    hf: model.layers.{layer}
    sizes: {input: layer_input}
    tensors:
      - {hf: per_layer_input_gate.weight, maxtext: per_layer_input_gate/kernel, axes: input embed -> embed input}
      - {hf: per_layer_projection.weight, maxtext: per_layer_projection/kernel, axes: embed input -> input embed}
      - {hf: post_per_layer_input_norm.weight, maxtext: post_per_layer_input_norm/scale, axes: embed}
  - when: sparse
    hf: model.layers.{layer}
    maxtext: mlp
    tensors:
      - {hf: experts, maxtext: moe_block/MoeBlock_0, include: blocks/experts}
      - {hf: router.proj.weight, maxtext: moe_block/MoeBlock_0/gate/kernel, axes: experts embed -> embed experts}
      - {hf: router.per_expert_scale, maxtext: moe_block/MoeBlock_0/per_expert_scale, axes: experts}
      - {hf: router.scale, maxtext: pre_forward_scale_2, axes: embed}
      - {hf: pre_feedforward_layernorm_2.weight, maxtext: pre_feedforward_layernorm_2/scale, axes: embed}
      - {hf: post_feedforward_layernorm_1.weight, maxtext: post_feedforward_layernorm_1/scale, axes: embed}
      - {hf: post_feedforward_layernorm_2.weight, maxtext: post_feedforward_layernorm_2/scale, axes: embed}

leave_out:
  - when: not has_key
    hf: ["*layers.{layer}.self_attn.k_*", "*layers.{layer}.self_attn.v_*"]
    say: unused, since its layer has the keys and values of an earlier one

refuse:
  - when: small and (sparse or config.attention_k_eq_v)
    say: MaxText's layer for Gemma 4 E2B and E4B has no experts (enable_moe_block), and no attention_k_eq_v
  - when: sharing_layers and keyed_layers < cycle
    say: its last {sharing_layers} layers share keys and values, and no global layer comes before them
  - when: config.layer_types and any_layer(config.layer_types[layer] != layer_type)
    say: MaxText makes every {'fifth or ' if small else ''}sixth layer global and no other, and its layer_types say otherwise
  - when: exporting and layers % cycle
    say: transformers makes the last layer global, and the last of its {layers} layers slides

inexact:
  - when: layers % cycle
    say: the last of its {layers} layers slides, and transformers makes the last layer global
  - when: layer_input and maxtext_activation != 'gelu'
    say: its per-layer inputs are gated by GELU, not {activation}

export:
  - when: (outer.vision_config or outer.audio_config) and not multimodal
    text_only: true
    set: {architectures: ['Gemma4ForCausalLM'], model_type: 'gemma4_text'}
    say: config.json and the names are those of the text model alone, since the export has no tower

arguments:
  model_name: ('gemma4-e2b' if cycle == 5 else 'gemma4-e4b' if small else 'gemma4-26b' if sparse else 'gemma4-31b')
  scan_layers: false if small
  hidden_size_per_layer_input: layer_input if small
  vocab_size_per_layer_input: config.vocab_size_per_layer_input if layer_input else 0 if small
  num_kv_shared_layers: sharing_layers if small
  use_double_wide_mlp: config.use_double_wide_mlp ?? false if small
  global_head_dim: global_head_dim
  global_num_kv_heads: global_kv_heads if not small or global_kv_heads != kv_heads
  share_kv_projections: config.attention_k_eq_v ?? false
  global_rope_max_timescale: round(theta)
  global_rope_proportion: rotated_share if rotates_part else 1
  local_rope_max_timescale: round(local_theta)
  num_experts: experts if sparse
  num_experts_per_tok: config.top_k_experts if sparse
  base_moe_mlp_dim: expert_mlp if sparse

forward:
  score_scale: 1
  value_norm: true
  mlp: ('mlp/moe_block/shared_experts' if sparse else 'mlp')
  shared_post_norm: ('mlp/post_feedforward_layernorm_1' if sparse)
  experts: ('mlp/moe_block/MoeBlock_0' if sparse)
  experts_norm: 'mlp/pre_feedforward_layernorm_2'
  experts_post_norm: 'mlp/post_feedforward_layernorm_2'
  router_norm: 'mlp/pre_forward_scale_2'
  experts_per_token: config.top_k_experts
  layer_scale: 'layer_scalar'
  layer_inputs: ('decoder/per_layer_embedder' if layer_input)
  shared_cache: ('layer {key_layer}' if sharing_layers and layer >= key_layer)

models:
  gemma4-31b:
    architectures: [Gemma4ForConditionalGeneration]
    eos_token_id: [1, 106]
    vision_config: {model_type: gemma4_vision, hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27,
                    num_attention_heads: 16, num_key_value_heads: 16, head_dim: 72, standardize: true}
    text_config: {model_type: gemma4_text, hidden_size: 5376, intermediate_size: 21504, num_hidden_layers: 60,
                  num_attention_heads: 32, num_key_value_heads: 16, num_global_key_value_heads: 4,
                  attention_k_eq_v: true, sliding_window: 1024, final_logit_softcapping: 30.0,
                  hidden_size_per_layer_input: 0, max_position_embeddings: 262144, use_bidirectional_attention: vision}
  gemma4-26b:
    like: gemma4-31b
    text_config: {hidden_size: 2816, intermediate_size: 2112, num_hidden_layers: 30, num_attention_heads: 16,
                  num_key_value_heads: 8, num_global_key_value_heads: 2, enable_moe_block: true, num_experts: 128,
                  top_k_experts: 8, moe_intermediate_size: 704}
  gemma4-e4b:
    architectures: [Gemma4ForConditionalGeneration]
    eos_token_id: [1, 106]
    text_config: {model_type: gemma4_text, hidden_size: 2560, intermediate_size: 10240, num_hidden_layers: 42,
                  num_key_value_heads: 2, num_kv_shared_layers: 18, final_logit_softcapping: 30.0}
  gemma4-e2b:
    like: gemma4-e4b
    text_config:
      hidden_size: 1536
      intermediate_size: 6144
      num_hidden_layers: 35
      num_key_value_heads: 1
      num_kv_shared_layers: 20
      use_double_wide_mlp: true
      layer_types: [&s sliding_attention, *s, *s, *s, &f full_attention, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f,
                    *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f, *s, *s, *s, *s, *f]
