version: 1
name: granite-moe
summary: Granite 3, mixture of experts
model_types: [granitemoe]
include: [blocks/m3]

defaults:
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 2048
  num_local_experts: 8
  num_experts_per_tok: 2
  embedding_multiplier: 1.0
  attention_multiplier: 1.0
  residual_multiplier: 1.0
  logits_scaling: 1.0

# MaxText has the published models' four multipliers, and no arguments for them. Others are folded into the weights.
let:
  embedding_scale: config.embedding_multiplier / 12
  query_scale: config.attention_multiplier * 64
  output_scale: config.residual_multiplier / 0.22
  logit_scale: 6 / config.logits_scaling / (embedding_scale if tied else 1)
  norm_path: null
  qkv_bias: config.attention_bias
  experts: config.num_local_experts
  is_published: expert_names == 'linear'

layers:
  scheme: m3_stack

choices:
  expert_names: {linear: {}, experts: {}} # the second is how transformers 5 holds them

tensors:
  - {hf: model.norm.weight, maxtext: norm/weight, axes: embed, scale: logit_scale}
  - hf: model.layers.{layer}
    tensors:
      - {hf: input_layernorm.weight, maxtext: input_layernorm/weight, axes: embed}
      - {hf: post_attention_layernorm.weight, maxtext: post_attention_layernorm/weight, axes: embed}
      - {hf: self_attn, maxtext: self_attn, include: blocks/m3-attention}
  - hf: model.layers.{layer}.block_sparse_moe
    maxtext: block_sparse_moe
    tensors:
      - hf: "{'router.layer' if is_published else 'router'}.weight"
        maxtext: router/weight
        axes: experts embed -> embed experts
      - hf: "{'input_linear.weight' if is_published else 'experts.gate_up_proj'}"
        maxtext: experts/gate_up_proj
        axes: experts (2 mlp) embed -> experts embed 2 mlp
      - hf: "{'output_linear.weight' if is_published else 'experts.down_proj'}"
        maxtext: experts/down_proj
        axes: experts embed mlp -> experts mlp embed
        scale: output_scale

refuse:
  - when: head_dim * heads != embed
    say: its head_dim is {head_dim}, and in MaxText's Granite it is hidden_size / num_attention_heads

arguments:
  model_name: 'granite-3.0-1b-a400m'
  base_moe_mlp_dim: mlp
  num_experts: experts
  num_experts_per_tok: config.num_experts_per_tok
  attention_bias: true if qkv_bias

forward:
  paths: [['token_embedder', 'embed_tokens'], ['decoder/logits_dense', 'lm_head'], ['decoder/decoder_norm', 'norm'],
          ['scale', 'weight'], ['query', 'q_proj'], ['key', 'k_proj'], ['value', 'v_proj'], ['out', 'o_proj'],
          ['gate/kernel', 'router/weight'], ['wi_0', 'experts/gate_up_proj'], ['wi_1', 'experts/gate_up_proj'],
          ['wo', 'experts/down_proj']]
  embedding_gain: 12
  residual_gain: 0.22
  score_scale: 1 / 64
  logit_scale: 1 / 6
  head_size: head_dim
  attention_norm: 'input_layernorm'
  attention: 'self_attn'
  mlp_norm: 'post_attention_layernorm'
  mlp: null
  experts: 'block_sparse_moe'
  experts_per_token: config.num_experts_per_tok
  renormalize: true

models:
  granite-3.0-1b-a400m: {architectures: [GraniteMoeForCausalLM], vocab_size: 49155, hidden_size: 1024,
                         intermediate_size: 512, num_hidden_layers: 24, num_attention_heads: 16,
                         num_key_value_heads: 8, num_local_experts: 32, num_experts_per_tok: 8,
                         embedding_multiplier: 12.0, attention_multiplier: 0.015625, residual_multiplier: 0.22,
                         logits_scaling: 6.0, tie_word_embeddings: true, max_position_embeddings: 4096,
                         bos_token_id: 0, eos_token_id: 0, pad_token_id: 0}
