# The vision tower of Kimi K2.5 and K3, which MaxText has no place for. K3's has no biases, and has its
# projector's norm at the end.
version: 1

rest:
  - when: outer.vision_config
    let:
      tower: outer.vision_config
      depth: tower.vt_num_hidden_layers ?? tower.num_hidden_layers ?? 27
      wide: tower.vt_hidden_size ?? tower.hidden_size ?? 1152
      inner: tower.vt_intermediate_size ?? tower.intermediate_size ?? 4304
      side: tower.patch_size ?? 14
      merged: wide * (tower.merge_kernel_size[0] ?? 2) * (tower.merge_kernel_size[1] ?? 2)
      is_k25: outer.model_type == 'kimi_k25'
      # transformers saves either its own names for the modules, or nearly the published ones.
      is_renamed: shape('model.vision_tower.layers.0.attn.q_proj.weight') or
        shape('model.mm_projector.in_proj.weight')
      is_resaved: shape('vision_tower.encoder.patch_embed.proj.weight') or
        shape('vision_tower.encoder.patch_embed.proj.bias')
    tensors:
      - hf: vision_tower.{'encoder.' if is_resaved else ''}patch_embed.proj
        weight: [wide, 3, side, side]
        bias: is_k25
      - {when: is_k25, hf: mm_projector.pre_norm, weight: [wide], bias: true}
      - {when: not is_k25, hf: mm_projector.post_norm, weight: [embed]}
      - hf: mm_projector.{'in_proj' if is_renamed else 'proj.0'}
        weight: [merged, merged]
        bias: is_k25
      - hf: mm_projector.{'out_proj' if is_renamed else 'proj.2'}
        weight: [embed, merged]
        bias: is_k25
      - when: not is_renamed
        hf: vision_tower
        tensors:
          - {hf: patch_embed.pos_emb, weight: [null, null, wide]}
          - {hf: encoder.final_layernorm, weight: [wide], bias: is_k25}
          - for: {number: depth}
            hf: encoder.blocks.{number}
            tensors:
              - {hf: [norm0, norm1], weight: [wide], bias: is_k25}
              - {hf: wqkv, weight: ["3 * (tower.qkv_hidden_size ?? wide)", wide], bias: is_k25}
              - {hf: wo, weight: [wide, "tower.qkv_hidden_size ?? wide"], bias: is_k25}
              - {hf: mlp.fc0, weight: [inner, wide], bias: is_k25}
              - {hf: mlp.fc1, weight: [wide, inner], bias: is_k25}
      - when: is_renamed
        hf: vision_tower
        tensors:
          - {hf: patch_embed.pos_emb.position_embeddings, shape: [null, null, wide]}
          - {hf: final_layernorm, weight: [wide], bias: true}
          - for: {number: depth}
            hf: layers.{number}
            tensors:
              - {hf: [norm1, norm2], weight: [wide], bias: true}
              - {hf: [attn.q_proj, attn.k_proj, attn.v_proj, attn.proj], weight: [wide, wide], bias: true}
              - {hf: mlp.fc1, weight: [inner, wide], bias: true}
              - {hf: mlp.fc2, weight: [wide, inner], bias: true}
