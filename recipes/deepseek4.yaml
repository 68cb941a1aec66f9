version: 1
name: deepseek4
summary: DeepSeek V4, with four residual streams and compressed attention
model_types: [deepseek_v4]
include: [blocks/deepseek4, blocks/prediction]

defaults:
  hidden_size: 4096
  moe_intermediate_size: 2048
  num_hidden_layers: 43
  q_lora_rank: 1024
  index_n_heads: 64
  n_routed_experts: 256
  num_nextn_predict_layers: 1

let:
  kinds: [sliding_type, sparse_type, heavy_type]
  sliding_type: 'sliding_attention'
  sparse_type: 'compressed_sparse_attention'
  heavy_type: 'heavily_compressed_attention'
  listed_type: kinds[find([0, 4, 128], config.compress_ratios[layer])]
  layer_type: sliding_type if predicts else config.layer_types[layer] ?? listed_type ??
    (sparse_type if layer > 1 and layer % 2 else heavy_type)
  window: config.sliding_window if layer_type == sliding_type
  sparse_ratio: config.compress_rate_csa ?? config.compress_rates[sparse_type] ?? 4
  heavy_ratio: config.compress_rate_hca ?? config.compress_rates[heavy_type] ?? 128
  ratio: 0 if window else sparse_ratio if indexed else heavy_ratio
  indexed: layer_type == sparse_type
  pools: 2 if indexed else 1 # a sparse layer's pools overlap
  width: head_dim
  sources: streams
  hash_layers: (find(config.mlp_layer_types, 'moe') ?? layers) if config.mlp_layer_types
    else min(config.num_hash_layers ?? 3, layers)
  hashed: layer < hash_layers
  chosen: config.num_experts_per_tok
  prediction_mark: 'mtp.{layer}.enorm.weight'
  # The published config counts one prediction layer, however many draft layers there are.
  draft_layers: config.n_mtp_layers ?? (config.num_nextn_predict_layers if (config.num_nextn_predict_layers ?? 0) > 1
    else len(config.dspark_target_layer_ids))
  layer_list: ('mtp' if predicts else 'model.layers')
  first_layer: layers if predicts else 0
  key_norm: ('norm' if prefix == 'saved' and not predicts else 'kv_norm')
  # MaxText scans whole pairs of a heavily compressed layer and a sparse one.
  scans: layers > hash_layers and (layers - hash_layers) % 2 == 0 and
    not any_layer(not hashed and ratio != (4 if (layer - hash_layers) % 2 else 128))

layers:
  scheme: unrolled
  leading: hash_layers
  cycle: 2

choices:
  prefix:
    saved: {lm_head.: head.} # save_pretrained restores only most of DeepSeek's names

renames:
  - when: prefix != 'plain'
    keys: {compressor.indexer.scorer: indexer, compressor.indexer.wq_b: indexer.wq_b,
           compressor.indexer: indexer.compressor, compressor.gate_proj: compressor.wgate,
           compressor.kv_norm: compressor.norm, position_bias: ape,
           hc_head.hc_fn: hc_head_fn, hc_head.hc_base: hc_head_base, hc_head.hc_scale: hc_head_scale}
  - when: prefix == 'saved'
    keys: {model.hc_head_fn: model.hc_head.hc_fn, model.hc_head_base: model.hc_head.hc_base,
           model.hc_head_scale: model.hc_head.hc_scale}

tensors:
  - {hf: model.hc_head, maxtext: decoder/hc_head, include: blocks/stream-head}
  - hf: "{layer_list}.{layer - first_layer}"
    tensors:
      - {hf: attn_hc, maxtext: mhc_attention, include: blocks/deepseek4-mixer}
      - {hf: ffn_hc, maxtext: mhc_mlp, include: blocks/deepseek4-mixer}
      - {hf: self_attn.kv_proj.weight, maxtext: self_attention/wkv/kernel, axes: head_dim embed -> embed 1 head_dim}
      - when: hashed
        hf: mlp.gate.tid2eid
        maxtext: mlp/MoeBlock_0/tid2eid
        collection: Tid2EidVar
        axes: vocab chosen
        dtype: int64 -> float32
  - when: ratio
    hf: model.layers.{layer}.self_attn.compressor
    maxtext: self_attention/{'csa' if indexed else 'hca'}_compressor
    include: blocks/deepseek4-compressor
    tensors:
      - when: indexed
        hf: indexer
        maxtext: indexer
        sizes: {width: index_head, queries: index_heads * index_head}
        include: blocks/deepseek4-compressor
        tensors:
          - {hf: q_b_proj.weight, maxtext: q_proj/kernel, axes: queries q_rank -> q_rank queries}
          - {hf: scorer.weights_proj.weight, maxtext: weights_proj/kernel, axes: index_heads embed -> embed index_heads}
  - hf: mtp.{prediction}
    maxtext: mtp_block/mtp_layer_{prediction + 1}
    sizes: {inputs: embed}
    tensors:
      - {hf: enorm.weight, maxtext: "{mtp}_embedding_norm/scale", axes: embed}
      - {hf: hnorm.weight, maxtext: "{mtp}_hidden_state_norm/scale", axes: embed}
      - hf: [e_proj.weight, h_proj.weight]
        maxtext: "{mtp}_projection/kernel"
        axes: embed inputs, embed inputs -> (inputs + inputs) embed
      - {hf: norm.weight, maxtext: "{mtp}_final_norm/scale", axes: embed}
      - {hf: hc_head, maxtext: hc_head, include: blocks/stream-head}

rest:
  - when: is_dspark
    hf: "{last_draft}"
    tensors:
      - {hf: [markov_head.markov_w1, markov_head.markov_w2], weight: [vocab, markov_rank]}
      - {hf: hc_head_fn, shape: [streams, all_streams]}
      - {hf: hc_head_base, shape: [streams]}
      - {hf: hc_head_scale, shape: [1]}

refuse:
  - when: config.compress_ratios and any_layer(not listed_type)
    say: its compress_ratios do not give each layer 0, 4 or 128
  - when: sparse_ratio != 4 or heavy_ratio <= 4 or any_layer(not layer_type in kinds)
    say: MaxText's layers slide, compress by 4 with an indexer, or by more without one, and its config has others
  - when: config.mlp_layer_types and any_layer(config.mlp_layer_types[layer] != ('hash_moe' if hashed else 'moe'))
    say: in MaxText only the first layers route by a table, and its mlp_layer_types has others

ambiguous:
  - when: any_layer((listed_type ?? layer_type) != layer_type)
    say: compress_ratios and layer_types give different layers
  - when: min(config.num_hash_layers ?? hash_layers, layers) != hash_layers
    say: num_hash_layers is {config.num_hash_layers}, and mlp_layer_types has {hash_layers}

inexact:
  - when: config.hc_eps != 1e-6 or epsilon > 1e-5
    say: it mixes the streams with an epsilon of 1e-6, and the config has another hc_eps or a larger rms_norm_eps

arguments:
  model_name: 'deepseek4-284b'
  first_num_hash_layers: hash_layers
  sinkhorn_iterations: config.hc_sinkhorn_iters
  rope_type: ('yarn' if yarn else 'default')
  scan_layers: false if not scans

models:
  deepseek4-284b:
    architectures: [DeepseekV4ForCausalLM]
    compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
                      128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]
    rope_scaling: {type: yarn, factor: 16, beta_fast: 32, beta_slow: 1, original_max_position_embeddings: 65536}
    bos_token_id: 0
    eos_token_id: 1
  deepseek4-1600b:
    like: deepseek4-284b
    hidden_size: 7168
    moe_intermediate_size: 3072
    num_hidden_layers: 61
    num_attention_heads: 128
    q_lora_rank: 1536
    o_groups: 16
    index_topk: 1024
    n_routed_experts: 384
    routed_scaling_factor: 2.5
    compress_ratios: [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
                      128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
                      128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4]
