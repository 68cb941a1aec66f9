version: 1
name: deepseek3.2
summary: DeepSeek V3.2, whose indexer chooses the tokens to attend to
model_types: [deepseek_v32]
include: [deepseek3]

defaults:
  max_position_embeddings: 163840
  index_n_heads: 64
  index_head_dim: 128
  index_topk: 2048

let:
  # Earlier releases of transformers save the first of these names.
  layer_type: ('deepseek_sparse_attention' if config.layer_types[layer] == 'deepseek_sparse_attention'
    else 'indexed_attention')
  has_indexer: true
  index_heads: config.index_n_heads
  index_head: config.index_head_dim
  index_pairs: false # whether the indexer turns neighbouring entries of a head, or its two halves

tensors:
  - when: has_indexer
    hf: model.layers.{layer}.self_attn.indexer
    maxtext: self_attention/indexer
    tensors:
      - {hf: wq_b.weight, maxtext: wq_b/kernel, axes: (index_heads index_head) q_rank -> q_rank index_heads index_head}
      - {hf: wk.weight, maxtext: wk/kernel, axes: index_head embed -> embed index_head}
      - {hf: k_norm.weight, maxtext: k_norm/scale, axes: index_head, dtype: float32}
      - {hf: k_norm.bias, maxtext: k_norm/bias, axes: index_head, dtype: float32}
      - hf: weights_proj.weight
        maxtext: weights_proj/kernel
        axes: index_heads embed -> embed index_heads
        dtype: float32

ambiguous:
  - when: config.mlp_layer_types and any_layer(config.mlp_layer_types[layer] != ('sparse' if sparse else 'dense'))
    say: first_k_dense_replace is {dense_layers}, and mlp_layer_types has other dense layers

inexact:
  # Other engines heed these fields, and transformers does not.
  - when: not config.rope_interleave or (config.indexer_rope_interleave ?? index_pairs) != index_pairs
    say: it has another rope_interleave or indexer_rope_interleave than this family
  - when: launcher_rope
    say: its indexer cannot follow this rotary scaling

arguments:
  model_name: 'deepseek3.2-671b'
  indexer_n_heads: index_heads
  indexer_head_dim: index_head
  indexer_topk: config.index_topk
  indexer_rope_interleave: index_pairs

forward:
  indexed_tokens: config.index_topk
  indexer_rotary: ('pairs' if index_pairs else 'halves')

models:
  deepseek3.2-671b:
    architectures: [DeepseekV32ForCausalLM]
    num_key_value_heads: 128
    rope_scaling: {type: yarn, factor: 40.0, beta_fast: 32.0, beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0,
                   original_max_position_embeddings: 4096}
    bos_token_id: 0
    eos_token_id: 1
