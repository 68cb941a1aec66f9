version: 1
name: deepseek3
summary: DeepSeek V3 and R1, and Kimi K2
model_types: [deepseek_v3, kimi_k2]
include: [blocks/deepseek, blocks/prediction]

defaults:
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  moe_intermediate_size: 2048
  num_hidden_layers: 61
  num_attention_heads: 128
  max_position_embeddings: 4096
  first_k_dense_replace: 3
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  n_group: 8
  topk_group: 4
  routed_scaling_factor: 2.5
  scoring_func: sigmoid
  topk_method: noaux_tc
  norm_topk_prob: true
  rope_interleave: true

let:
  grouped: config.n_group and config.topk_group != config.n_group
  has_copies: true # whether the published prediction layers repeat the embedding and the head
  # Some files keep a few tensors of a prediction layer, and not the layer itself.
  prediction_mark: ('model.layers.{layers + layer}.enorm.weight'
    if shape('model.layers.{layers + layer}.self_attn.o_proj.weight') else '')
  remnant: 'model.layers.{layers + predictions}'

tensors:
  - when: sparse
    hf: model.layers.{layer}.mlp.gate.e_score_correction_bias
    maxtext: "{moe_block}/MoeBlock_0/gate/bias"
    collection: MoEBiasVar
    axes: experts
    dtype: float32
  - hf: model.layers.{layers + prediction}
    maxtext: mtp_block/mtp_layer_{prediction + 1}
    tensors:
      - {hf: enorm.weight, maxtext: "{mtp}_embedding_norm/scale", axes: embed}
      - {hf: hnorm.weight, maxtext: "{mtp}_hidden_state_norm/scale", axes: embed}
      - {hf: eh_proj.weight, maxtext: "{mtp}_projection/kernel", axes: embed (2 inputs) -> (2 inputs) embed}
      - {hf: shared_head.norm.weight, maxtext: "{mtp}_final_norm/scale", axes: embed}
    sizes: {inputs: embed}

leave_out:
  - when: (shape('{remnant}.eh_proj.weight') or shape('{remnant}.enorm.weight')) and
      not shape('{remnant}.self_attn.o_proj.weight')
    hf: "{remnant}.*"
    say: a part of a multi-token-prediction layer that has no attention, which MaxText has no place for

copies:
  - hf: model.layers.{layers + prediction}.embed_tokens.weight
    of: model.embed_tokens.weight
    expected: has_copies and not complete
    may_differ: true
    say: &shared MaxText's prediction layer uses the model's own, and only the original model keeps this one
  - hf: model.layers.{layers + prediction}.shared_head.head.weight
    of: "{'model.embed_tokens' if tied else 'lm_head'}.weight"
    expected: has_copies and not complete
    may_differ: true
    say: *shared

# DeepSeek's own code heeds these fields, and transformers does not.
inexact:
  - when: config.scoring_func != 'sigmoid' or config.topk_method != 'noaux_tc'
    say: it has no {config.topk_method} routing by {config.scoring_func} for DeepSeek V3

arguments:
  model_name: 'deepseek3-671b'
  rope_interleave: config.rope_interleave ?? false
  n_routing_groups: config.n_group if grouped
  topk_routing_group: config.topk_group if grouped
  tensorferry.norm_topk_prob: false if not config.norm_topk_prob

forward:
  rotary: ('pairs' if config.rope_interleave else 'halves')
  routing: 'sigmoid'
  bias_only_chooses: true
  renormalize: config.norm_topk_prob
  groups: config.n_group if grouped
  group_best: 2

models:
  deepseek3-671b:
    architectures: [DeepseekV3ForCausalLM]
    num_key_value_heads: 128
    num_nextn_predict_layers: 0
    max_position_embeddings: 163840
    rope_scaling: {type: yarn, factor: 40.0, beta_fast: 32.0, beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0,
                   original_max_position_embeddings: 4096}
    bos_token_id: 0
    eos_token_id: 1
  kimi-k2-1t:
    like: deepseek3-671b
    vocab_size: 163840
    num_attention_heads: 64
    num_key_value_heads: 64
    first_k_dense_replace: 1
    n_routed_experts: 384
    n_group: 1
    topk_group: 1
    routed_scaling_factor: 2.827
    max_position_embeddings: 131072
    rope_theta: 50000.0
    rope_scaling: {factor: 32.0, beta_fast: 1.0}
    bos_token_id: 163584
    eos_token_id: 163585
