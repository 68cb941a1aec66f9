version: 1
name: qwen3-next
summary: Qwen3-Next, mixture of experts with gated delta nets
model_types: [qwen3_next]
include: [blocks/qwen-hybrid, blocks/qwen-hybrid-moe]

defaults:
  vocab_size: 151936
  num_hidden_layers: 48
  num_experts: 512
  num_experts_per_tok: 10
  norm_topk_prob: true
  decoder_sparse_step: 1

tensors:
  - when: not is_global
    hf: model.layers.{layer}.linear_attn
    maxtext: attention
    sizes: {qkvz: channels + value_heads * value, ba: 2 * value_heads}
    tensors:
      - {hf: in_proj_qkvz.weight, maxtext: in_proj_qkvz/kernel, axes: qkvz embed -> embed qkvz}
      - {hf: in_proj_ba.weight, maxtext: in_proj_ba/kernel, axes: ba embed -> embed ba}

refuse:
  - when: config.decoder_sparse_step != 1 or config.mlp_only_layers
    say: its config has dense layers (decoder_sparse_step, mlp_only_layers), and MaxText's Qwen3-Next has none

arguments:
  model_name: 'qwen3-next-80b-a3b'
  tensorferry.norm_topk_prob: false if not config.norm_topk_prob

forward:
  renormalize: config.norm_topk_prob

models:
  qwen3-next-80b-a3b: {architectures: [Qwen3NextForCausalLM], rope_theta: 10000000.0, max_position_embeddings: 262144,
                       bos_token_id: 151643, eos_token_id: 151645}
