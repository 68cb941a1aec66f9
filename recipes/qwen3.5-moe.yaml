version: 1
name: qwen3.5-moe
summary: Qwen3.5, 3.6 and 3.8, mixture of experts; their vision tower with --multimodal
model_types: [qwen3_5_moe, qwen3_5_moe_text]
include: [blocks/qwen3.5, blocks/qwen-hybrid-moe]

defaults:
  num_hidden_layers: 40
  num_experts: 256
  num_experts_per_tok: 8

let:
  expert_form: 'fused'
  separate_experts: 'joined'
  fp8_kernels: ends_with(model ?? '', '-fp8')
  fp8_model_name: 'qwen3.5-35b-a3b-fp8'
  text_class: 'Qwen3_5MoeForCausalLM'
  text_type: 'qwen3_5_moe_text'

arguments:
  model_name: fp8_model_name if fp8_kernels else 'qwen3.5-35b-a3b'

models:
  qwen3.5-35b-a3b:
    architectures: [Qwen3_5MoeForConditionalGeneration]
    vision_config: {model_type: qwen3_5_moe, out_hidden_size: 2048}
    text_config:
      model_type: qwen3_5_moe_text
      max_position_embeddings: 262144
      eos_token_id: 248044
      rope_theta: 10000000.0
      rope_parameters: {rope_type: default, rope_theta: 10000000.0, partial_rotary_factor: 0.25,
                        mrope_interleaved: true, mrope_section: [11, 11, 10]}
  qwen3.5-397b-a17b:
    like: qwen3.5-35b-a3b
    vision_config: {out_hidden_size: 4096}
    text_config: {hidden_size: 4096, num_hidden_layers: 60, num_attention_heads: 32, linear_num_value_heads: 64,
                  moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024, num_experts: 512,
                  num_experts_per_tok: 10}
  qwen3.5-35b-a3b-fp8: {like: qwen3.5-35b-a3b}
  qwen3.5-397b-a17b-fp8: {like: qwen3.5-397b-a17b}
  qwen3.8-2.4t-a95b: {architectures: [Qwen3_5MoeForCausalLM], model_type: qwen3_5_moe_text, hidden_size: 8192,
                      num_hidden_layers: 92, num_attention_heads: 64, num_key_value_heads: 4,
                      linear_num_value_heads: 128, moe_intermediate_size: 2048, shared_expert_intermediate_size: 2048,
                      num_experts: 512, num_experts_per_tok: 10, rope_theta: 10000000.0,
                      max_position_embeddings: 262144, bos_token_id: 248044, eos_token_id: 248044}
