version: 1
name: qwen3-moe
summary: Qwen3, mixture of experts
model_types: [qwen3_moe]
include: [blocks/decoder, blocks/norms, blocks/qwen, blocks/tunix-qwen3]

defaults:
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 24
  num_key_value_heads: 4
  moe_intermediate_size: 768
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: false
  decoder_sparse_step: 1

let:
  head_norms: true
  mlp: expert_mlp
  window: config.sliding_window if config.use_sliding_window

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attn, maxtext: self_attention, include: blocks/attention}
      - {hf: mlp.gate.weight, maxtext: moe_block/gate/kernel, axes: experts embed -> embed experts}
      - {hf: mlp.experts, maxtext: moe_block, include: blocks/experts}

libraries:
  tunix:
    tensors:
      - hf: model.layers.{layer}.mlp
        path: layers/{layer}/mlp
        tensors:
          - {hf: gate.weight, path: router/kernel, axes: experts embed -> embed experts}
          - when: expert_form == 'separate'
            hf: experts.{expert}
            tensors:
              - {hf: gate_proj.weight, path: gate_proj, axes: experts expert_mlp embed -> experts embed expert_mlp}
              - {hf: up_proj.weight, path: up_proj, axes: experts expert_mlp embed -> experts embed expert_mlp}
              - {hf: down_proj.weight, path: down_proj, axes: experts embed expert_mlp -> experts expert_mlp embed}
          - when: expert_form == 'fused'
            hf: experts
            tensors:
              - hf: gate_up_proj
                path: [gate_proj, up_proj]
                axes: experts (expert_mlp + expert_mlp) embed -> experts embed expert_mlp, experts embed expert_mlp
              - {hf: down_proj, path: down_proj, axes: experts embed expert_mlp -> experts expert_mlp embed}
    computes:
      - when: not config.norm_topk_prob
        set: {norm_topk_prob: true}
        say: Tunix makes the weights of the chosen experts sum to 1, and the config has no norm_topk_prob

refuse:
  - when: config.decoder_sparse_step != 1 or config.mlp_only_layers
    say: its config has dense layers (decoder_sparse_step, mlp_only_layers), and MaxText's Qwen3-MoE has none

arguments:
  model_name: 'qwen3-30b-a3b'
  tensorferry.norm_topk_prob: false if not config.norm_topk_prob

forward:
  mlp: null
  experts: 'moe_block'
  renormalize: config.norm_topk_prob

# rope_theta is that of MaxText's preset, with which a checkpoint of that name was trained.
models:
  qwen3-30b-a3b: {architectures: [Qwen3MoeForCausalLM], num_hidden_layers: 48, head_dim: 128, norm_topk_prob: true,
                  rope_theta: 10000000.0, max_position_embeddings: 262144, bos_token_id: 151643,
                  eos_token_id: 151645}
  qwen3-30b-a3b-base: {like: qwen3-30b-a3b, rope_theta: 1000000.0, max_position_embeddings: 32768,
                       eos_token_id: 151643}
  qwen3-235b-a22b: {like: qwen3-30b-a3b, hidden_size: 4096, intermediate_size: 12288, moe_intermediate_size: 1536,
                    num_hidden_layers: 94, num_attention_heads: 64, rope_theta: 5000000.0}
  qwen3-480b-a35b: {like: qwen3-30b-a3b, hidden_size: 6144, intermediate_size: 8192, moe_intermediate_size: 2560,
                    num_hidden_layers: 62, num_attention_heads: 96, num_key_value_heads: 8, num_experts: 160}
