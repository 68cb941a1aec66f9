version: 1
name: deepseek4.1
summary: DeepSeek 4.1, whose layers share compressed keys and look up n-grams
model_types: [deepseek_v41, deepseek_v41_text]
include: [blocks/deepseek4]

defaults:
  hidden_size: 5120
  moe_intermediate_size: 2304
  num_hidden_layers: 40
  rms_norm_eps: 1e-20
  q_lora_rank: 1280
  index_n_heads: 32
  n_routed_experts: 384

let:
  peft_prefix: 'deepseek' # transformers has no class, and so no other names
  ratio: config.compress_ratios[layer] ?? 0
  has_keys: ratio and layer in config.kv_source_layer_ids
  has_indexer: ratio and layer in config.index_source_layer_ids
  candidates: config.candidate_source_layer_id ?? -1
  mixes: streams * (2 + streams)
  draft_layers: config.num_nextn_predict_layers or len(config.dspark_target_layer_ids)
  table: find(config.engram_layer_ids, layer)
  ngrams: config.engram_num_embeddings[table]
  ngram_head: config.engram_head_dim
  looked_up: (config.engram_max_ngram_size - 1) * config.engram_n_heads * ngram_head

# A block starts where a layer attends by itself, and MaxText scans neighbouring blocks that are alike.
layers:
  scheme: segments
  starts_block: not ratio or ratio != config.compress_ratios[layer - 1] or has_keys or has_indexer
  kind: ([ratio, has_keys, has_indexer, layer == candidates, 0 <= candidates and candidates < layer, table])

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: attn_hc.fn, maxtext: hc_attn_fn, axes: mixes all_streams -> all_streams mixes, dtype: float32}
      - {hf: attn_hc.base, maxtext: hc_attn_base, axes: mixes, dtype: float32}
      - {hf: attn_hc.scale, maxtext: hc_attn_scale, axes: "3", dtype: float32}
      - {hf: ffn_hc.fn, maxtext: hc_ffn_fn, axes: mixes all_streams -> all_streams mixes, dtype: float32}
      - {hf: ffn_hc.base, maxtext: hc_ffn_base, axes: mixes, dtype: float32}
      - {hf: ffn_hc.scale, maxtext: hc_ffn_scale, axes: "3", dtype: float32}
  - hf: model.layers.{layer}.self_attn
    maxtext: self_attention
    tensors:
      - {hf: kv_proj.weight, maxtext: wkv/kernel, axes: &key head_dim embed -> embed head_dim}
      - when: has_keys
        hf: compressor
        maxtext: compressor
        tensors:
          - {hf: wkv.weight, maxtext: wkv/kernel, axes: *key}
          - {when: ratio > 1, hf: wgate.weight, maxtext: wgate/kernel, axes: *key}
          - {hf: norm.weight, maxtext: norm/scale, axes: head_dim}
      - when: has_indexer
        hf: indexer
        maxtext: indexer
        tensors:
          - hf: wq_b.weight
            maxtext: wq_b/kernel
            axes: (index_heads index_head) q_rank -> q_rank index_heads index_head
          - {hf: weights_proj.weight, maxtext: weights_proj/kernel, axes: index_heads embed -> embed index_heads}
          - {when: has_keys, hf: wk.weight, maxtext: wk/kernel, axes: index_head head_dim -> head_dim index_head}
          - {when: has_keys, hf: k_norm.weight, maxtext: k_norm/scale, axes: index_head}
  - when: table != null
    hf: model.layers.{layer}.engram
    maxtext: engram
    sizes: {outputs: all_streams + embed}
    tensors:
      - {hf: embed.weight, maxtext: embed, axes: ngrams ngram_head, pad: (ngrams + 1023) // 1024 * 1024}
      - {hf: wkv.weight, maxtext: wkv/kernel, axes: outputs looked_up -> looked_up outputs}
      - {hf: q_weight, maxtext: q_weight, axes: streams embed}
      - {hf: k_weight, maxtext: k_weight, axes: streams embed}

rest:
  - {when: is_dspark, hf: ["{last_draft}.markov_head.embed", "{last_draft}.markov_head.head"],
     weight: [vocab, markov_rank]}
  - when: outer.vision_config
    let:
      tower: outer.vision_config
      wide: tower.hidden_size ?? 1024
      inner: tower.intermediate_size ?? 2816
      side: tower.patch_size ?? 14
      merge: tower.downsample_ratio ?? 3
    tensors:
      - {hf: vision.patch_embed.proj, weight: [wide, 3 * side * side], bias: true}
      - {hf: vision.norm, weight: [wide]}
      - {hf: aligner.w1, weight: [embed, wide * merge * merge], bias: true}
      - {hf: aligner.w2, weight: [embed, embed], bias: true}
      - {hf: [image_start, image_newline, image_end], shape: [embed]}
      - {for: {number: layers}, hf: "layers.{number}.ffn.gate.bias_vl", shape: [experts]}
      - for: {number: "tower.num_hidden_layers ?? 32"}
        hf: vision.blocks.{number}
        tensors:
          - {hf: [norm1, norm2], weight: [wide]}
          - {hf: attn.wqkv, weight: [3 * wide, wide], bias: true}
          - {hf: attn.wo, weight: [wide, wide], bias: true}
          - {hf: mlp.w1, weight: [2 * inner, wide]}
          - {hf: mlp.w2, weight: [wide, inner]}

export:
  - when: config.num_nextn_predict_layers and not complete
    set: {num_nextn_predict_layers: 0}
    say: config.json now has no draft layers, since the checkpoint has none
  - when: outer.vision_config and not complete
    set: {outer.vision_config: null}
    say: config.json now has no vision tower, since the checkpoint has none

arguments:
  model_name: 'deepseek4.1-flash'
  rope_type: null
  ds41_compressed_rope_yarn: yarn
  ds41_hc_sinkhorn_iters: config.hc_sinkhorn_iters
  ds41_hc_eps: config.hc_eps
  ds41_kv_source_layers: config.kv_source_layer_ids ?? []
  ds41_index_source_layers: config.index_source_layer_ids ?? []
  ds41_candidate_source_layer: candidates
  ds41_candidate_topk_blocks: config.candidate_topk_blocks
  ds41_candidate_block_size: config.candidate_block_size
  ds41_engram_layers: config.engram_layer_ids ?? []
  ds41_engram_vocab_size: config.engram_vocab_size
  ds41_engram_max_ngram_size: config.engram_max_ngram_size
  ds41_engram_n_heads: config.engram_n_heads
  ds41_engram_head_dim: ngram_head
  ds41_engram_pad_id: config.engram_pad_token_id
  ds41_engram_compressed_vocab_size: config.engram_compressed_vocab_size

models:
  deepseek4.1-flash:
    architectures: [DeepseekV41ForCausalLM]
    bos_token_id: 0
    eos_token_id: 1
    pad_token_id: 2
    text_config:
      model_type: deepseek_v41_text
      compress_ratios: [0, 0, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2,
                        1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]
      kv_source_layer_ids: [2, 8, 14, 20]
      index_source_layer_ids: [2, 8, 14, 20, 24, 28, 32, 36]
      candidate_source_layer_id: 20
      candidate_topk_blocks: 2048
      candidate_block_size: 8
      engram_layer_ids: [1, 14]
      engram_num_embeddings: [384006168, 384016682]
      engram_vocab_size: 16000000
      engram_max_ngram_size: 4
      engram_n_heads: 8
      engram_head_dim: 256
      engram_pad_token_id: 2
      engram_compressed_vocab_size: 99092
      qk_rope_head_dim: 64
      rope_scaling: {rope_type: yarn, factor: 16, beta_fast: 32, beta_slow: 1, original_max_position_embeddings: 65536}
  deepseek4.1-flash-mini:
    like: deepseek4.1-flash
    text_config: {num_hidden_layers: 14, n_routed_experts: 8, index_topk: 4, engram_vocab_size: 10000,
                  compress_ratios: [0, 0, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1], kv_source_layer_ids: [2, 4, 6, 8],
                  index_source_layer_ids: [2, 4, 6, 8, 10, 12], candidate_source_layer_id: 8, candidate_topk_blocks: 8,
                  engram_layer_ids: [1, 6], engram_num_embeddings: [242682, 247712]}
