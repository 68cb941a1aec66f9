version: 1
name: hy4
summary: Hy4, with gated latent attention, shared indexers and four residual streams
model_types: [hy_v4]
include: [glm5]

defaults:
  vocab_size: 120832
  hidden_size: 2816
  intermediate_size: 6912
  moe_intermediate_size: 768
  num_hidden_layers: 34
  num_attention_heads: 32
  max_position_embeddings: 262144
  q_lora_rank: 1536
  index_n_heads: 16
  routed_scaling_factor: 2.827
  swiglu_limit: 10.0
  hc_mult: 4
  hc_magnitude: 2.0
  hc_eps: 1e-6

let:
  prefix: 'tencent'
  expert_form: 'fused'
  moe_block: 'moe_block'
  predictions: 0
  dense_layers: (find(config.mlp_layer_types, 'sparse') ?? layers) if config.mlp_layer_types else 1
  indexer_type: config.indexer_types[layer] ?? ('shared' if layer and (layer - 1) % 4 else 'full')
  cycle: (find(each_layer(layer > dense_layers and has_indexer), true) ?? max(layers, dense_layers + 4)) - dense_layers
  layer_type: config.layer_types[layer] if config.layer_types[layer] in ['full_attention', 'deepseek_sparse_attention']
    else 'indexed_attention'
  streams: config.hc_mult
  all_streams: streams * embed
  mixes: 2 * streams

layers:
  scheme: unrolled
  cycle: cycle
  borrows: null

choices:
  prefix:
    tencent: {}
    saved: {} # save_pretrained puts some of Tencent's keys in other places

renames:
  - when: prefix != 'plain'
    keys: {sinks: learnable_sink_param, self_attn.gate_proj: self_attn.linear_gate, hc_fn: hc_head_fn,
           hc_base: hc_head_base, hc_scale: hc_head_scale, fn: hc_fn, base: hc_base, scale: hc_scale}
  - when: prefix == 'saved'
    keys: {attn_hc: hc_pre.hc_attn_layer, ffn_hc: hc_pre.hc_mlp_layer, hc_head: hc_pre.hc_head,
           mlp.gate_proj: mlp.linear_gate, shared_experts.gate_proj: shared_experts.linear_gate}
  - {when: prefix != 'plain', keys: {attn_hc: hc_attn_layer.hc_pre, ffn_hc: hc_mlp_layer.hc_pre}}

tensors:
  - {hf: model.hc_head, maxtext: decoder/hc_head, include: blocks/stream-head}
  - hf: model.layers.{layer}
    tensors:
      - hf: self_attn.gate_proj.weight
        maxtext: self_attention/gate_proj/kernel
        axes: (heads value) embed -> embed heads value
      - {hf: self_attn.sinks, maxtext: self_attention/sinks, axes: heads, dtype: float32}
      - hf: attn_hc
        maxtext: attn_hc
        tensors: &mixer
          - {hf: fn, maxtext: fn, axes: mixes all_streams -> all_streams mixes, dtype: float32}
          - {hf: base, maxtext: base, axes: mixes, dtype: float32}
          - {hf: scale, maxtext: scale, axes: "2", dtype: float32}
      - {hf: ffn_hc, maxtext: ffn_hc, tensors: *mixer}

# The prediction layer has an indexer of its own, and one residual stream.
rest:
  - when: shape('model.mtp_layers.*')
    let:
      is_fused: not shape('model.mtp_layers.*.experts.*.weight')
      inner: expert_mlp
    for: {number: "max(config.num_nextn_predict_layers ?? 1, 1)"}
    hf: mtp_layers.{number}
    tensors:
      - {hf: eh_proj, weight: [embed, 2 * embed]}
      - {hf: [enorm, hnorm, input_layernorm, post_attention_layernorm, final_layernorm], weight: [embed]}
      - hf: self_attn
        tensors:
          - {hf: q_a_proj, weight: [q_rank, embed]}
          - {hf: q_a_layernorm, weight: [q_rank]}
          - {hf: q_b_proj, weight: [heads * query, q_rank]}
          - {hf: kv_a_proj_with_mqa, weight: [latent, embed]}
          - {hf: kv_a_layernorm, weight: [kv_rank]}
          - {hf: kv_b_proj, weight: [heads * key_value, kv_rank]}
          - {hf: linear_gate, weight: [heads * value, embed]}
          - {hf: o_proj, weight: [embed, heads * value]}
          - {hf: learnable_sink_param, shape: [heads]}
          - {hf: indexer.wq_b, weight: [index_heads * index_head, q_rank]}
          - {hf: indexer.wk, weight: [index_head, embed]}
          - {hf: indexer.k_norm, weight: [index_head], bias: true}
          - {hf: indexer.weights_proj, weight: [index_heads, embed]}
      - {hf: mlp.gate, weight: [experts, embed]}
      - {hf: mlp.gate.e_score_correction_bias, shape: [experts]}
      - let: {inner: config.n_shared_experts * expert_mlp}
        hf: mlp.shared_experts
        tensors: &mlp
          - {hf: [gate_proj, up_proj], weight: [inner, embed]}
          - {hf: down_proj, weight: [embed, inner]}
      - {when: is_fused, hf: mlp.experts.gate_up_proj, shape: [experts, 2 * inner, embed]}
      - {when: is_fused, hf: mlp.experts.down_proj, shape: [experts, embed, inner]}
      - {when: not is_fused, for: {each: experts}, hf: "mlp.experts.{each}", tensors: *mlp}

leave_out:
  - hf: model.mtp_layers.*
    say: the multi-token-prediction layer, which the text model has no place for

refuse:
  - when: streams < 2 or any_layer(has_indexer != (not sparse or (layer - dense_layers) % cycle == 0))
    say: MaxText's Hy4 has several streams, and an indexer in each dense layer and then at even intervals

inexact:
  - when: config.hc_eps != 1e-6 or config.hc_magnitude != 2 or epsilon > 1e-5
    say: it has an hc_eps of 1e-6, an hc_magnitude of 2, and an epsilon of 1e-5 in its indexers
  - when: not config.norm_topk_prob
    say: it always makes the weights of Hy4's chosen experts sum to 1

# MaxText's own file turns the halves of a head. The published weights need pairs, which the arguments give.
arguments:
  model_name: 'hy4-preview'
  inhomogeneous_layer_cycle_interval: cycle
  mhc_expansion_rate: streams
  mlp_activations_limit: config.swiglu_limit
  rope_type: 'yarn'
  indexer_rope_interleave: null
  index_share_pattern: null
  tensorferry.latent_epsilon: null
  tensorferry.norm_topk_prob: null

forward:
  unsupported: 'blocks for Hy4'

models:
  hy4-preview: {architectures: [HYV4ForCausalLM], hidden_size: 6144, intermediate_size: 18432, num_hidden_layers: 78,
                moe_intermediate_size: 2048, num_attention_heads: 64, q_lora_rank: 2048, index_n_heads: 32,
                max_position_embeddings: 1048576, rope_theta: 10000000.0, bos_token_id: 120000, eos_token_id: 120025,
                pad_token_id: 120002}
