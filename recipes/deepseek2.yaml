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

let:
  grouped: config.topk_method == 'group_limited_greedy' and config.topk_group != config.n_group

# DeepSeek's own code heeds these fields, and transformers does not.
inexact:
  - when: not config.topk_method in ['greedy', 'group_limited_greedy'] or config.scoring_func != 'softmax'
    say: it has no {config.topk_method} routing by {config.scoring_func} for DeepSeek V2
  - when: config.norm_topk_prob
    say: like transformers, it ignores DeepSeek V2's norm_topk_prob, which DeepSeek's own code applies

arguments:
  model_name: 'deepseek2-16b'
  tensorferry.expert_groups.count: config.n_group if grouped
  tensorferry.expert_groups.kept: config.topk_group if grouped

forward:
  renormalize: false
  groups: config.n_group if grouped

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
