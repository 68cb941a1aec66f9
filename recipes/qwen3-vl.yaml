version: 1
name: qwen3-vl
summary: Qwen3-VL, dense; its vision tower with --multimodal
model_types: [qwen3_vl]
include: [blocks/decoder, blocks/norms, blocks/qwen3-vl]

defaults:
  hidden_size: 4096
  intermediate_size: 22016
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  head_dim: 128

let:
  head_norms: true
  diffusers_names: false # Weaver has them

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {when: not diffusers_names, hf: self_attn, maxtext: self_attention, include: blocks/attention}
      - {hf: mlp, maxtext: mlp, include: blocks/mlp}

export:
  - when: not multimodal
    text_only: true
    set: {architectures: ['Qwen3ForCausalLM'], model_type: 'qwen3', rope_theta: theta,
          max_position_embeddings: config.max_position_embeddings}
    say: config.json and the names are those of a Qwen3, since the export has no vision tower

arguments:
  model_name: 'qwen3-vl-2b'

models:
  qwen3-vl-2b:
    architectures: [Qwen3VLForConditionalGeneration]
    tie_word_embeddings: true
    vision_config: {depth: 24, hidden_size: 1024, intermediate_size: 4096, out_hidden_size: 2048,
                    deepstack_visual_indexes: [5, 11, 17]}
    text_config: {model_type: qwen3_vl_text, hidden_size: 2048, intermediate_size: 6144, num_hidden_layers: 28,
                  num_attention_heads: 16, num_key_value_heads: 8, tie_word_embeddings: true,
                  max_position_embeddings: 262144, rope_theta: 5000000.0, bos_token_id: 151643, eos_token_id: 151645}
  qwen3-vl-4b:
    like: qwen3-vl-2b
    vision_config: {out_hidden_size: 2560}
    text_config: {hidden_size: 2560, intermediate_size: 9728, num_hidden_layers: 36, num_attention_heads: 32}
