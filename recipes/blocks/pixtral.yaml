# The vision tower of Mistral Small 3 and Ministral 3, which MaxText has no place for.
version: 1

rest:
  - when: outer.vision_config
    let:
      tower: outer.vision_config
      wide: tower.hidden_size ?? 1024
      inner: tower.intermediate_size ?? 4096
      side: tower.patch_size ?? 16
      colours: tower.num_channels ?? 3
      merge: outer.spatial_merge_size ?? 2
      features: wide * (len(outer.vision_feature_layer) or 1)
    tensors:
      - {hf: vision_tower.patch_conv, weight: [wide, colours, side, side]}
      - {hf: [vision_tower.ln_pre, multi_modal_projector.norm], weight: [wide]}
      - {hf: multi_modal_projector.patch_merger.merging_layer, weight: [wide, wide * merge * merge]}
      - {hf: multi_modal_projector.linear_1, weight: [embed, features], bias: outer.multimodal_projector_bias}
      - {hf: multi_modal_projector.linear_2, weight: [embed, embed], bias: outer.multimodal_projector_bias}
      - for: {number: "tower.num_hidden_layers ?? 24"}
        hf: vision_tower.transformer.layers.{number}
        tensors:
          - {hf: [attention_norm, ffn_norm], weight: [wide]}
          - {hf: [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj], weight: [wide, wide]}
          - {hf: [feed_forward.gate_proj, feed_forward.up_proj], weight: [inner, wide]}
          - {hf: feed_forward.down_proj, weight: [wide, inner]}
