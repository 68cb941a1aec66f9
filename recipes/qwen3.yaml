version: 1
name: qwen3
summary: Qwen3, dense
model_types: [qwen3]
include: [blocks/dense, blocks/qwen, blocks/tunix-qwen3, blocks/tunix-mlp]

defaults:
  head_dim: 128

let:
  head_norms: true

arguments:
  model_name: 'qwen3-0.6b'

models:
  qwen3-0.6b: {architectures: [Qwen3ForCausalLM], hidden_size: 1024, intermediate_size: 3072,
               num_hidden_layers: 28, num_attention_heads: 16, num_key_value_heads: 8, rope_theta: 1000000.0,
               max_position_embeddings: 40960, tie_word_embeddings: true, bos_token_id: 151643,
               eos_token_id: 151645}
  qwen3-1.7b: {like: qwen3-0.6b, hidden_size: 2048, intermediate_size: 6144}
  qwen3-4b: {like: qwen3-0.6b, hidden_size: 2560, intermediate_size: 9728, num_hidden_layers: 36,
             num_attention_heads: 32}
  qwen3-8b: {like: qwen3-4b, hidden_size: 4096, intermediate_size: 12288, tie_word_embeddings: false}
  qwen3-14b: {like: qwen3-8b, hidden_size: 5120, intermediate_size: 17408, num_hidden_layers: 40,
              num_attention_heads: 40}
  qwen3-32b: {like: qwen3-14b, intermediate_size: 25600, num_hidden_layers: 64, num_attention_heads: 64}
  qwen3-1.7b-base: {like: qwen3-1.7b, max_position_embeddings: 32768, eos_token_id: 151643}
  qwen3-4b-base: {like: qwen3-4b, max_position_embeddings: 32768, eos_token_id: 151643}
  qwen3-8b-base: {like: qwen3-8b, max_position_embeddings: 32768, eos_token_id: 151643}
  qwen3-14b-base: {like: qwen3-14b, max_position_embeddings: 32768, eos_token_id: 151643}
  qwen3-4b-thinking-2507: {like: qwen3-4b, rope_theta: 5000000.0, max_position_embeddings: 262144}
