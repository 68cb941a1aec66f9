version: 1
name: glm5
summary: GLM-5, 5.1 and 5.2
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
  has_copies: false
  # In GLM-5.2 most layers attend to the tokens that the last indexer before them chose.
  indexer_type: config.indexer_types[layer] if config.indexer_types else config.index_topk_pattern[layer]
    if config.index_topk_pattern else ('shared' if max(layer - (config.index_skip_topk_offset ?? 2) + 1, 0) %
    max(config.index_topk_freq ?? 1, 1) else 'full')
  has_indexer: predicts or indexer_type in ['full', 'F']
  shares: any_layer(not has_indexer)

layers:
  borrows: ('self_attention/indexer' if not has_indexer)

leave_out:
  - when: not has_indexer
    hf: model.layers.{layer}.self_attn.indexer.*
    say: an indexer that is not used, since its layer shares an earlier one

refuse:
  - when: any_layer(not has_indexer and (layer == 0 or not indexer_type in ['shared', 'S']))
    say: its config does not give the first layer an indexer, and each other layer its own or a shared one

arguments:
  model_name: ('glm5.2-744b' if shares else 'glm5.1-744b')
  index_share_pattern: join(each_layer('F' if has_indexer else 'S')) if shares

forward:
  unsupported: ('shared indexers, which GLM-5.2 has' if shares else 'bidirectional attention' if bidirectional)

models:
  glm5.1-744b: {architectures: [GlmMoeDsaForCausalLM], num_key_value_heads: 64, rope_theta: 1000000.0,
                pad_token_id: 154820, eos_token_id: [154820, 154827, 154829]}
  glm5.2-744b: {like: glm5.1-744b, rope_theta: 8000000.0, max_position_embeddings: 1048576, index_topk_freq: 4,
                index_skip_topk_offset: 3}
