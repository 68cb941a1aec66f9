version: 1
name: mistral
summary: Mistral
model_types: [mistral]
include: [blocks/dense, blocks/mistral]

defaults:
  sliding_window: 4096

let:
  query_scale: 1 / sqrt(head_dim)

arguments:
  model_name: 'mistral-7b'

models:
  mistral-7b: {architectures: [MistralForCausalLM], rms_norm_eps: 1e-5, rope_theta: 1000000.0,
               max_position_embeddings: 32768, sliding_window: null, bos_token_id: 1, eos_token_id: 2}
