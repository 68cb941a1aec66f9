# Tunix's names for a Llama or a Qwen3, without the MLP.
version: 1

libraries:
  tunix:
    tensors:
      - {hf: model.embed_tokens.weight, path: embedder/input_embedding, axes: vocab embed}
      - {hf: model.norm.weight, path: final_norm/w, axes: embed}
      - {when: not tied, hf: lm_head.weight, path: lm_head/w, axes: vocab embed -> embed vocab}
      - hf: model.layers.{layer}
        path: layers/{layer}
        tensors:
          - {hf: input_layernorm.weight, path: input_layernorm/w, axes: embed}
          - {hf: post_attention_layernorm.weight, path: post_attention_layernorm/w, axes: embed}
          - hf: self_attn
            path: attn
            tensors:
              - {hf: q_proj.weight, path: q_proj/w, axes: (heads head_dim) embed -> embed heads head_dim}
              - {hf: k_proj.weight, path: k_proj/w, axes: (kv_heads head_dim) embed -> embed kv_heads head_dim}
              - {hf: v_proj.weight, path: v_proj/w, axes: (kv_heads head_dim) embed -> embed kv_heads head_dim}
              - {hf: o_proj.weight, path: o_proj/w, axes: embed (heads head_dim) -> heads head_dim embed}
              - {when: head_norms, hf: q_norm.weight, path: q_norm/w, axes: head_dim}
              - {when: head_norms, hf: k_norm.weight, path: k_norm/w, axes: head_dim}
    computes:
      - when: maxtext_activation != 'silu'
        set: {hidden_act: 'silu'}
        say: Tunix has the activation silu, and the config has {activation}
      - when: any_layer(window)
        set: {use_sliding_window: false, layer_types: null}
        say: Tunix has no sliding window in this family, and the config has one
