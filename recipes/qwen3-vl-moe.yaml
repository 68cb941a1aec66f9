version: 1
name: qwen3-vl-moe
summary: Qwen3-VL, mixture of experts; its vision tower with --multimodal
model_types: [qwen3_vl_moe]
include: [blocks/decoder, blocks/norms, blocks/qwen3-vl, blocks/qwen3-moe-layer]

defaults:
  num_hidden_layers: 24
  num_attention_heads: 16
  num_key_value_heads: 16
  moe_intermediate_size: 1408
  num_experts: 60
  num_experts_per_tok: 4

let:
  normalizes: true
  # The published files have each expert as [in, out]. transformers goes by the shape, and its Qwen3-MoE reads
  # only [out, in].
  stacks: 'model.language_model.layers.0.mlp.experts'
  is_square: embed in [expert_mlp, 2 * expert_mlp]
  expert_order: ('in_out' if shape('{stacks}.down_proj') == [experts, expert_mlp, embed] and
    shape('{stacks}.gate_up_proj') == [experts, embed, 2 * expert_mlp] or is_maxtext and not is_square else 'out_in')
  in_out: expert_order == 'in_out' and outer.text_config and expert_form == 'fused'
  expert_form: 'fused'

choices:
  expert_order: {in_out: {}, out_in: {}}

tensors:
  - when: in_out
    hf: model.layers.{layer}.mlp.experts
    maxtext: moe_block
    tensors:
      - hf: gate_up_proj
        maxtext: [wi_0, wi_1]
        axes: experts embed (expert_mlp + expert_mlp) -> experts embed expert_mlp, experts embed expert_mlp
      - {hf: down_proj, maxtext: wo, axes: experts expert_mlp embed}

refuse:
  - when: in_out and is_square
    say: one of each expert's matrices is square and stored as [in, out], which transformers 4 and 5 read differently

arguments:
  model_name: 'qwen3-vl-30b-a3b'

models:
  qwen3-vl-30b-a3b:
    architectures: [Qwen3VLMoeForConditionalGeneration]
    tie_word_embeddings: false
    vision_config: {out_hidden_size: 2048}
    text_config: {model_type: qwen3_vl_moe_text, num_hidden_layers: 48, num_attention_heads: 32, head_dim: 128,
                  num_key_value_heads: 4, moe_intermediate_size: 768, num_experts: 128, num_experts_per_tok: 8,
                  max_position_embeddings: 262144, rope_theta: 5000000.0, bos_token_id: 151643, eos_token_id: 151645}
