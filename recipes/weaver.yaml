version: 1
name: weaver
summary: The language model of Weaver and Cosmos 3, a Qwen3-VL under other names; its vision tower with --multimodal
model_types: [weaver_omni, cosmos3_omni]
include: [qwen3-vl]

let:
  prefix: ('diffusers' if outer.text_config else 'plain')
  export_prefix: null # transformers loads each of these forms
  diffusers_names: prefix == 'diffusers'
  has_unlisted_parts: true

choices:
  prefix:
    diffusers: {model.: "", visual.: ""}
    headless: {model.: "", visual.: ""}

tensors:
  - when: diffusers_names
    hf: model.layers.{layer}.self_attn
    maxtext: self_attention
    tensors:
      - {hf: to_q.weight, maxtext: query/kernel, axes: (heads head_dim) embed -> embed heads head_dim}
      - {hf: to_k.weight, maxtext: key/kernel, axes: (kv_heads head_dim) embed -> embed kv_heads head_dim}
      - {hf: to_v.weight, maxtext: value/kernel, axes: (kv_heads head_dim) embed -> embed kv_heads head_dim}
      - {hf: to_out.weight, maxtext: out/kernel, axes: embed (heads head_dim) -> heads head_dim embed}
      - {hf: norm_q.weight, maxtext: query_norm/scale, axes: head_dim}
      - {hf: norm_k.weight, maxtext: key_norm/scale, axes: head_dim}

# config.json does not describe the generators, so each one is checked if the original has tensors of it.
rest:
  - when: shape('*moe_gen*') or shape('layers.*add*') or shape('proj_*') or shape('time_embedder.*')
    tensors:
      - {hf: norm_moe_gen, weight: [embed]}
      - {hf: [proj_in, time_embedder.linear_1], weight: [embed, null], bias: true}
      - {hf: time_embedder.linear_2, weight: [embed, embed], bias: true}
      - {hf: proj_out, weight: ["shape('proj_in.weight')[1] ?? 0", embed], bias: true}
      - for: {number: layers}
        hf: layers.{number}
        tensors:
          - {hf: [input_layernorm_moe_gen, post_attention_layernorm_moe_gen], weight: [embed]}
          - {hf: self_attn.add_q_proj, weight: [heads * head_dim, embed], bias: config.attention_bias}
          - {hf: [self_attn.add_k_proj, self_attn.add_v_proj], weight: [kv_heads * head_dim, embed],
             bias: config.attention_bias}
          - {hf: self_attn.to_add_out, weight: [embed, heads * head_dim], bias: config.attention_bias}
          - {hf: [self_attn.norm_added_q, self_attn.norm_added_k], weight: [head_dim]}
          - {hf: [mlp_moe_gen.gate_proj, mlp_moe_gen.up_proj], weight: [mlp, embed]}
          - {hf: mlp_moe_gen.down_proj, weight: [embed, mlp]}
  - when: shape('audio_*')
    tensors:
      - {hf: audio_modality_embed, shape: [embed]}
      - {hf: audio_proj_in, weight: [embed, null], bias: true}
      - {hf: audio_proj_out, weight: ["shape('audio_proj_in.weight')[1] ?? 0", embed], bias: true}
  - when: shape('action_*')
    tensors:
      - {hf: action_modality_embed, shape: [embed]}
      - {hf: action_proj_in.bias, weight: [null, embed]}
      - {hf: [action_proj_in.fc, action_proj_out.fc, action_proj_out.bias], weight: [null, null]}

leave_out:
  - when: not multimodal
    hf: [blocks.*, merger.*, patch_embed.*, pos_embed.*, deepstack_merger_list.*]
    say: the vision tower, which the text model has no place for; --multimodal carries it
  - hf: ["*moe_gen*", "*.add_*_proj.*", "*.to_add_out.*", "*.norm_added_*", proj_in.*, proj_out.*, time_embedder.*,
         audio_*, action_*]
    say: it generates images, sound or actions, which the language model has no place for

arguments:
  model_name: 'weaver-mini'

models:
  weaver-mini:
    architectures: [WeaverOmniForConditionalGeneration]
    tie_word_embeddings: false
    vision_config: {model_type: qwen3_vl_vision, out_hidden_size: 4096}
    text_config: {model_type: qwen3_vl_text, intermediate_size: 12288, num_hidden_layers: 36, num_key_value_heads: 8,
                  max_position_embeddings: 262144, rope_theta: 5000000.0, bos_token_id: 151643, eos_token_id: 151645}
  weaver-max:
    like: weaver-mini
    vision_config: {out_hidden_size: 5120}
    text_config: {hidden_size: 5120, intermediate_size: 25600, num_hidden_layers: 64, num_attention_heads: 64}
