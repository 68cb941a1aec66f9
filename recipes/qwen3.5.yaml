version: 1
name: qwen3.5
summary: Qwen3.5, 3.6 and 3.8, dense; their vision tower with --multimodal
model_types: [qwen3_5, qwen3_5_text]
include: [blocks/qwen3.5]

defaults:
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 32
  num_key_value_heads: 4

let:
  text_class: 'Qwen3_5ForCausalLM'
  text_type: 'qwen3_5_text'

tensors:
  - {hf: "model.layers.{layer}.mlp", maxtext: mlp, include: blocks/mlp}

arguments:
  model_name: 'qwen3.5-9b'

models:
  qwen3.5-9b:
    architectures: [Qwen3_5ForConditionalGeneration]
    vision_config: {model_type: qwen3_5_vision, out_hidden_size: 4096}
    text_config:
      model_type: qwen3_5_text
      max_position_embeddings: 262144
      eos_token_id: 248044
      rope_theta: 10000000.0
      rope_parameters: {rope_type: default, rope_theta: 10000000.0, partial_rotary_factor: 0.25,
                        mrope_interleaved: true, mrope_section: [11, 11, 10]}
