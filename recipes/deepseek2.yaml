version: 1
name: deepseek2
summary: DeepSeek V2
model_types: [deepseek_v2]
include: [blocks/deepseek]

defaults:
  vocab_size: 102400
  hidden_size: 4096
  intermediate_size: 11008
  moe_intermediate_size: 1407
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 2048
  first_k_dense_replace: 0
  n_routed_experts: 64
  n_shared_experts: 2
  routed_scaling_factor: 1.0
  topk_method: greedy
  scoring_func: softmax
  norm_topk_prob: false

warnings:
  - when: config.topk_method != 'greedy' and config.topk_group != config.n_group
    say: no MaxText argument gives DeepSeek V2 the topk_method {config.topk_method}, so other experts are chosen
      and the logits will differ
  - when: config.norm_topk_prob or config.scoring_func != 'softmax'
    say: MaxText, like transformers, routes DeepSeek V2 by a softmax that it does not renormalise, whatever
      norm_topk_prob and scoring_func say

arguments:
  model_name: 'deepseek2-16b'

forward:
  renormalize: false
  groups: config.n_group if config.topk_method == 'group_limited_greedy'

models:
  deepseek2-16b:
    architectures: [DeepseekV2ForCausalLM]
    hidden_size: 2048
    intermediate_size: 10944
    moe_intermediate_size: 1408
    num_hidden_layers: 27
    num_attention_heads: 16
    first_k_dense_replace: 1
    num_experts_per_tok: 6
    q_lora_rank: null
    n_group: 1
    topk_group: 1
    max_position_embeddings: 163840
    rope_scaling: {type: yarn, factor: 40.0, beta_fast: 32.0, beta_slow: 1.0, mscale: 0.707, mscale_all_dim: 0.707,
                   original_max_position_embeddings: 4096}
    bos_token_id: 100000
    eos_token_id: 100001
  deepseek2-236b: {like: deepseek2-16b, hidden_size: 5120, intermediate_size: 12288, moe_intermediate_size: 1536,
                   num_hidden_layers: 60, num_attention_heads: 128, n_routed_experts: 160, q_lora_rank: 1536,
                   routed_scaling_factor: 16.0, topk_method: group_limited_greedy, n_group: 8, topk_group: 3}
