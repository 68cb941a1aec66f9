# What DeepSeek V2 and V3 share: latent attention, dense layers first, then shared and routed experts.
version: 1
include: [blocks/decoder, blocks/norms]

defaults:
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128

let:
  dense_layers: min(config.first_k_dense_replace, layers)
  sparse: layer >= dense_layers
  experts: config.num_local_experts ?? config.num_experts ?? config.n_routed_experts
  moe_block: 'DeepSeekMoeBlock_0'
  q_rank: config.q_lora_rank
  kv_rank: config.kv_lora_rank
  latent: kv_rank + config.qk_rope_head_dim
  query: config.qk_nope_head_dim + config.qk_rope_head_dim
  value: config.v_head_dim
  key_value: config.qk_nope_head_dim + value
  rope_types: ['default', 'yarn']
  score_gain: 1 + (yarn_gain - 1) * (rope.mscale_all_dim or 0) if rope_type != 'default' else 1

layers:
  scheme: groups
  dense_layers: dense_layers

tensors:
  - hf: model.layers.{layer}.self_attn
    maxtext: self_attention
    tensors:
      - {when: not q_rank, hf: q_proj.weight, maxtext: query/kernel, axes: (heads query) embed -> embed heads query}
      - when: q_rank
        tensors:
          - {hf: q_a_proj.weight, maxtext: wq_a/kernel, axes: q_rank embed -> embed q_rank}
          - {hf: q_a_layernorm.weight, maxtext: q_norm/scale, axes: q_rank}
          - {hf: q_b_proj.weight, maxtext: wq_b/kernel, axes: (heads query) q_rank -> q_rank heads query}
      - {hf: kv_a_proj_with_mqa.weight, maxtext: wkv_a/kernel, axes: latent embed -> embed latent}
      - {hf: kv_a_layernorm.weight, maxtext: kv_norm/scale, axes: kv_rank}
      - {hf: kv_b_proj.weight, maxtext: wkv_b/kernel, axes: (heads key_value) kv_rank -> kv_rank heads key_value}
      - {hf: o_proj.weight, maxtext: out/kernel, axes: embed (heads value) -> heads value embed}
  - {when: not sparse, hf: "model.layers.{layer}.mlp", maxtext: mlp, include: blocks/mlp}
  - when: sparse
    hf: model.layers.{layer}.mlp
    maxtext: "{moe_block}"
    tensors:
      - {hf: gate.weight, maxtext: MoeBlock_0/gate/kernel, axes: experts embed -> embed experts}
      - {hf: experts, maxtext: MoeBlock_0, include: blocks/experts}
      - hf: shared_experts
        maxtext: shared_experts
        sizes: {mlp: config.n_shared_experts * expert_mlp}
        include: blocks/mlp

refuse:
  - when: (config.moe_layer_freq ?? 1) != 1
    say: its moe_layer_freq is not 1, and in MaxText every layer after the dense ones has experts

ambiguous:
  - when: (written.n_routed_experts ?? experts) != experts
    say: >-
      n_routed_experts is {written.n_routed_experts}, and
      {'num_local_experts' if config.num_local_experts else 'num_experts'} is {experts}

# MaxText's latent attention turns pairs only under YaRN, which with a factor of 1 changes nothing else.
arguments:
  base_num_kv_heads: heads
  head_dim: null
  base_mlp_dim: mlp if dense_layers else expert_mlp
  first_num_dense_layers: dense_layers
  shared_experts: config.n_shared_experts
  routed_scaling_factor: config.routed_scaling_factor
  q_lora_rank: q_rank ?? 0
  kv_lora_rank: kv_rank
  qk_nope_head_dim: config.qk_nope_head_dim
  qk_rope_head_dim: config.qk_rope_head_dim
  v_head_dim: value
  rope_factor: max(round(rope_factor), 1) if yarn else 1
  rope_interleave: true
  mscale: rope.mscale_all_dim ?? 0 if yarn
  tensorferry.query_scale: score_gain * score_gain if not yarn and score_gain != 1
  # transformers gives the norms of the latents an epsilon of 1e-6, and MaxText that of the other norms.
  tensorferry.latent_epsilon: 1e-6 if epsilon > 1e-5

forward:
  attention_kind: 'latent'
  latent_epsilon: 1e-6
  score_scale: score_gain * score_gain / sqrt(query)
  rotary: 'pairs'
  mlp: ('DeepSeekMoeBlock_0/shared_experts' if sparse else 'mlp')
  experts: ('DeepSeekMoeBlock_0/MoeBlock_0' if sparse)
  routed_scale: config.routed_scaling_factor
  groups_kept: config.topk_group
