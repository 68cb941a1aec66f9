version: 1
name: mixtral
summary: Mixtral
model_types: [mixtral]
include: [blocks/decoder, blocks/norms, blocks/mistral]

defaults:
  rms_norm_eps: 1e-5
  rope_theta: 1000000.0
  num_local_experts: 8
  num_experts_per_tok: 2

let:
  experts: config.num_experts ?? config.num_local_experts
  expert_mlp: mlp
  query_scale: 1 / sqrt(head_dim)
  moe: ('mlp' if expert_form == 'fused' else 'block_sparse_moe')
  gate_name: 'w1'
  up_name: 'w3'
  down_name: 'w2'

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attn, maxtext: self_attention, include: blocks/attention}
      - {hf: "{moe}.gate.weight", maxtext: MoeBlock_0/gate/kernel, axes: experts embed -> embed experts}
      - {hf: "{moe}.experts", maxtext: MoeBlock_0, include: blocks/experts}

arguments:
  model_name: 'mixtral-8x7b'

forward:
  mlp: null
  experts: 'MoeBlock_0'

models:
  mixtral-8x7b: {architectures: [MixtralForCausalLM], max_position_embeddings: 32768, bos_token_id: 1,
                 eos_token_id: 2}
  mixtral-8x22b: {like: mixtral-8x7b, vocab_size: 32768, hidden_size: 6144, intermediate_size: 16384,
                  num_hidden_layers: 56, num_attention_heads: 48, max_position_embeddings: 65536}
