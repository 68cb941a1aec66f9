version: 1
name: qwen2
summary: Qwen2 and Qwen2.5, dense
model_types: [qwen2]
include: [blocks/dense, blocks/qwen]

let:
  qkv_bias: true
  out_bias: false

arguments:
  model_name: 'qwen2.5-7b'

models:
  qwen2.5-7b: {architectures: [Qwen2ForCausalLM], vocab_size: 152064, hidden_size: 3584, intermediate_size: 18944,
               num_hidden_layers: 28, num_attention_heads: 28, num_key_value_heads: 4, rope_theta: 1000000.0,
               bos_token_id: 151643, eos_token_id: 151645}
  qwen2.5-1.5b: {like: qwen2.5-7b, vocab_size: 151936, hidden_size: 1536, intermediate_size: 8960,
                 num_attention_heads: 12, num_key_value_heads: 2, tie_word_embeddings: true}
  qwen2.5-14b: {like: qwen2.5-7b, hidden_size: 5120, intermediate_size: 13824, num_hidden_layers: 48,
                num_attention_heads: 40, num_key_value_heads: 8}
