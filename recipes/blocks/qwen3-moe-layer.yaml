# The text model of Qwen3-VL's and Qwen3-Omni's mixtures of experts. Without the towers, it is a Qwen3-MoE.
# A recipe says whether its fused experts are stored as [in, out] (`in_out`), and whether its router `normalizes`.
version: 1

defaults:
  hidden_size: 2048
  decoder_sparse_step: 1

let:
  head_norms: true
  mlp: expert_mlp

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attn, maxtext: self_attention, include: blocks/attention}
      - {hf: mlp.gate.weight, maxtext: moe_block/gate/kernel, axes: experts embed -> embed experts}
      - {when: not in_out, hf: mlp.experts, maxtext: moe_block, include: blocks/experts}

refuse:
  - when: config.decoder_sparse_step != 1 or config.mlp_only_layers
    say: its config has dense layers (decoder_sparse_step, mlp_only_layers), and MaxText's Qwen3-MoE has none

export:
  - when: not multimodal
    text_only: true
    set: {architectures: ['Qwen3MoeForCausalLM'], model_type: 'qwen3_moe', rope_theta: theta, norm_topk_prob: normalizes,
          max_position_embeddings: config.max_position_embeddings, num_attention_heads: heads,
          num_key_value_heads: kv_heads, moe_intermediate_size: expert_mlp, num_experts: experts,
          num_experts_per_tok: config.num_experts_per_tok, vocab_size: vocab, num_hidden_layers: layers}
    say: config.json and the names are those of a Qwen3-MoE, since the export has no tower

arguments:
  tensorferry.norm_topk_prob: false if not normalizes

forward:
  mlp: null
  experts: 'moe_block'
  renormalize: normalizes
