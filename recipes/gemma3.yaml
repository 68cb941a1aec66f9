version: 1
name: gemma3
summary: Gemma 3; its vision tower with --multimodal
model_types: [gemma3, gemma3_text]
include: [blocks/gemma, blocks/gemma3-libraries]

defaults:
  vocab_size: 262208
  query_pre_attn_scalar: 256
  rope_theta: 1000000.0
  rope_local_base_freq: 10000.0

let:
  prefix: ('language_model_first' if outer.text_config else 'plain')
  norm_offset: 1
  head_norms: true
  has_tower: outer.model_type == 'gemma3'
  rope_types: ['default', 'linear']
  stored_rows: shape('params/token_embedder/embedding')[0] ?? shape('embedder/input_embedding')[0] ?? vocab
  # MaxText takes the scale of the scores from the model's name.
  scales_by_width: config.query_pre_attn_scalar != head_dim and config.query_pre_attn_scalar == embed // heads
  has_local_rope: true
  maxtext_has_local_rope: local_type == 'default'
  local_theta: local_rope.rope_theta ?? config.rope_local_base_freq
  slides_by_pattern: (layer + 1) % (config.sliding_window_pattern ?? cycle) != 0
  sliding: config.layer_types[layer] == 'sliding_attention' if config.layer_types else slides_by_pattern

layers:
  scheme: cycle
  cycle: cycle

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attn, maxtext: self_attention, include: blocks/attention}
      - {hf: mlp, maxtext: mlp, include: blocks/mlp}
  - {when: multimodal, include: blocks/gemma3-vision}

leave_out:
  - when: not multimodal
    hf: ["*vision_tower.*", "*multi_modal_projector.*"]
    say: the vision tower, which the text model has no place for; --multimodal carries it

ambiguous:
  - when: config.layer_types and config.sliding_window_pattern and any_layer(sliding != slides_by_pattern)
    say: sliding_window_pattern is {config.sliding_window_pattern}, and layer_types has another pattern
  - when: (written.rope_local_base_freq ?? local_theta) != local_theta
    say: rope_local_base_freq is {written.rope_local_base_freq}, and rope_parameters has {local_theta}

inexact:
  - when: is_wrapped and config.final_logit_softcapping
    say: it applies final_logit_softcapping, which the multimodal class of transformers ignores

export:
  - when: has_tower and not multimodal
    text_only: true
    set: {architectures: ['Gemma3ForCausalLM'], model_type: 'gemma3_text'}
    say: config.json and the names are those of the text model alone, since the export has no vision tower
  - when: vocab == 262208 and stored_rows == 262144
    set: {vocab_size: stored_rows}
    say: config.json now has a vocab_size of {stored_rows}, since the checkpoint's embedding has only that many rows

arguments:
  model_name: ('gemma3-27b' if scales_by_width else 'gemma3-4b')
  local_rope_max_timescale: round(local_theta)
  rope_linear_scaling_factor: rope.factor if rope_type == 'linear' and maxtext_has_rope else 1
  tensorferry.query_scale: sqrt(head_dim / config.query_pre_attn_scalar)
    if config.query_pre_attn_scalar != head_dim and not scales_by_width

forward:
  score_scale: 1 / sqrt(config.query_pre_attn_scalar)

models:
  gemma3-4b:
    architectures: [Gemma3ForConditionalGeneration]
    eos_token_id: [1, 106]
    mm_tokens_per_image: 256
    text_config: {model_type: gemma3_text, vocab_size: 262144, hidden_size: 2560, intermediate_size: 10240,
                  num_hidden_layers: 34, sliding_window: 1024, rope_scaling: {rope_type: linear, factor: 8.0}}
    vision_config: {model_type: siglip_vision_model, hidden_size: 1152, intermediate_size: 4304, image_size: 896,
                    patch_size: 14, num_hidden_layers: 27, num_attention_heads: 16, vision_use_head: false}
  gemma3-12b:
    like: gemma3-4b
    text_config: {hidden_size: 3840, intermediate_size: 15360, num_hidden_layers: 48, num_attention_heads: 16,
                  num_key_value_heads: 8}
  gemma3-27b:
    like: gemma3-4b
    text_config: {hidden_size: 5376, intermediate_size: 21504, num_hidden_layers: 62, num_attention_heads: 32,
                  num_key_value_heads: 16, head_dim: 128, query_pre_attn_scalar: 168}
