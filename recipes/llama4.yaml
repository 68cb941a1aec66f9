version: 1
name: llama4
summary: Llama 4; its vision tower with --multimodal
model_types: [llama4, llama4_text]
include: [blocks/decoder, blocks/norms, blocks/llama4-vision]

defaults:
  vocab_size: 202048
  hidden_size: 5120
  intermediate_size: 8192
  intermediate_size_mlp: 16384
  num_hidden_layers: 48
  num_attention_heads: 40
  num_key_value_heads: 8
  head_dim: 128
  num_local_experts: 16
  num_experts_per_tok: 1
  interleave_moe_layer_step: 1
  no_rope_layer_interval: 4
  attention_chunk_size: 8192
  attn_temperature_tuning: true
  use_qk_norm: true
  rms_norm_eps: 1e-5
  max_position_embeddings: 131072
  rope_theta: 500000.0

let:
  prefix: ('language_model_first' if outer.text_config else 'plain')
  peft_prefix: ('language_model_first' if is_wrapped and outer.architectures else 'plain')
  separate_experts: 'modules'
  experts: config.num_local_experts
  expert_mlp: config.intermediate_size
  mlp: config.intermediate_size_mlp
  step: config.interleave_moe_layer_step
  sparse: (layer + 1) % step == 0
  interval: (find(config.no_rope_layers, 0) ?? config.no_rope_layer_interval - 1) + 1
  has_rope: (layer + 1) % interval != 0
  layer_type: ('chunked_attention' if has_rope and config.attention_chunk_size else 'full_attention')
  cycle: interval if interval % step == 0 else interval * step
  rope_types: ['default', 'llama3']
  rotates: config.no_rope_layers[layer] ?? has_rope

choices:
  expert_form: {fused: {}, separate: {}}

indices:
  expert: experts

layers:
  scheme: cycle
  cycle: cycle

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attn, maxtext: self_attention, include: blocks/attention}
      - {when: not sparse, hf: feed_forward, maxtext: mlp, include: blocks/mlp}
  - when: sparse
    hf: model.layers.{layer}.feed_forward
    maxtext: Llama4MoEBlock_0
    sizes: {mlp: expert_mlp}
    tensors:
      - {hf: shared_expert, maxtext: shared_experts, include: blocks/mlp}
      - {hf: router.weight, maxtext: MoeBlock_0/gate/kernel, axes: experts embed -> embed experts}
      # transformers loads only the fused form. The other is that of the FP8 releases.
      - when: exporting or expert_form == 'fused'
        hf: experts
        maxtext: MoeBlock_0
        tensors:
          - hf: gate_up_proj
            maxtext: [wi_0, wi_1]
            axes: experts embed (mlp + mlp) -> experts embed mlp, experts embed mlp
          - {hf: down_proj, maxtext: wo, axes: experts mlp embed}
      - when: not exporting and expert_form == 'separate'
        hf: experts.{expert}
        maxtext: MoeBlock_0
        tensors:
          - {hf: gate_proj.weight, maxtext: wi_0, axes: experts mlp embed -> experts embed mlp}
          - {hf: up_proj.weight, maxtext: wi_1, axes: experts mlp embed -> experts embed mlp}
          - {hf: down_proj.weight, maxtext: wo, axes: experts embed mlp -> experts mlp embed}

refuse:
  - when: config.moe_layers != null and any_layer((layer in config.moe_layers) != sparse)
    say: its moe_layers do not follow interleave_moe_layer_step, as MaxText's do

inexact:
  - when: config.num_experts_per_tok != 1
    say: it runs Llama 4 only with one expert a token, not {config.num_experts_per_tok}
  - when: config.no_rope_layers and any_layer(config.no_rope_layers[layer] != has_rope)
    say: its layers without rotary embedding come at one interval, and the config's no_rope_layers do not

export:
  - when: outer.vision_config and not multimodal and not complete
    text_only: true
    set: {architectures: ['Llama4ForCausalLM'], model_type: 'llama4_text'}
    say: config.json and the names are those of the text model alone, since the export has no vision tower

arguments:
  model_name: 'llama4-17b-16e'
  rope_use_scale: rope_type == 'llama3' and maxtext_has_rope
  base_moe_mlp_dim: expert_mlp
  base_mlp_dim: mlp if step > 1 else expert_mlp
  num_experts: experts
  num_experts_per_tok: config.num_experts_per_tok
  interleave_moe_layer_step: step
  nope_layer_interval: interval
  inhomogeneous_layer_cycle_interval: cycle
  chunk_attn_window_size: config.attention_chunk_size ?? config.max_position_embeddings
  use_qk_norm: config.use_qk_norm ?? false
  temperature_tuning: true if config.attn_temperature_tuning else false
  tensorferry.attn_scale: config.attn_scale if config.attn_temperature_tuning and config.attn_scale != 0.1
  tensorferry.floor_scale: config.floor_scale if config.attn_temperature_tuning and config.floor_scale != 8192

forward:
  rotary: ('pairs' if rotates)
  rotated_norm: config.use_qk_norm and rotates
  chunk: config.attention_chunk_size if
    (config.layer_types[layer] == 'chunked_attention' if config.layer_types else rotates)
  query_growth: config.attn_scale ?? 0.1 if config.attn_temperature_tuning and not rotates
  query_growth_length: config.floor_scale ?? 8192
  mlp: ('Llama4MoEBlock_0/shared_experts' if sparse else 'mlp')
  experts: ('Llama4MoEBlock_0/MoeBlock_0' if sparse)
  routing: 'sigmoid'
  experts_per_token: config.num_experts_per_tok
  weights_on_input: true

# The rotary scaling is that with which MaxText runs them.
models:
  llama4-17b-16e:
    architectures: [Llama4ForConditionalGeneration]
    vision_config: {model_type: llama4_vision_model, hidden_size: 1408, image_size: 336, vision_output_dim: 4096}
    text_config:
      model_type: llama4_text
      max_position_embeddings: 262144
      bos_token_id: 200000
      eos_token_id: [200001, 200007, 200008]
      pad_token_id: 200018
      rope_scaling: {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
                     original_max_position_embeddings: 8192}
  llama4-17b-128e:
    like: llama4-17b-16e
    text_config: {num_local_experts: 128, interleave_moe_layer_step: 2, use_qk_norm: false, rope_scaling: null}
