version: 1
name: glm5
summary: GLM-5 and GLM-5.1
model_types: [glm_moe_dsa]
include: [deepseek3.2]

defaults:
  vocab_size: 154880
  hidden_size: 6144
  intermediate_size: 12288
  num_hidden_layers: 78
  num_attention_heads: 64
  max_position_embeddings: 202752
  rms_norm_eps: 1e-5
  q_lora_rank: 2048
  qk_nope_head_dim: 192
  v_head_dim: 256
  n_group: 1
  topk_group: 1
  index_n_heads: 32

let:
  index_pairs: true

refuse:
  - when: ('shared' in config.indexer_types if config.indexer_types
      else config.index_topk_pattern or (config.index_topk_freq ?? 1) > 1)
    say: its layers share indexers, as those of GLM-5.2 do, and no recipe exists for that yet

arguments:
  model_name: 'glm5.1-744b'

models:
  glm5.1-744b: {architectures: [GlmMoeDsaForCausalLM], num_key_value_heads: 64, rope_theta: 1000000.0,
                pad_token_id: 154820, eos_token_id: [154820, 154827, 154829]}
