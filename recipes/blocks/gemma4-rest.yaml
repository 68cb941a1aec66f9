# The towers of Gemma 4 that MaxText has no place for.
version: 1

rest:
  - when: outer.vision_config and not has_tower
    let:
      tower: outer.vision_config
      wide: tower.hidden_size ?? 768
      inner: tower.intermediate_size ?? 3072
      head: tower.head_dim ?? 64
      queries: head * (tower.num_attention_heads ?? 12)
      keys: head * (tower.num_key_value_heads ?? 12)
      clips: tower.use_clipped_linears
    tensors:
      - {hf: embed_vision.embedding_projection, weight: [embed, wide]}
      - {hf: vision_tower.patch_embedder.input_proj, weight: [wide, pixels]}
      - {hf: vision_tower.patch_embedder.position_embedding_table, shape: [2, positions, wide]}
      - {when: tower.standardize, hf: [vision_tower.std_bias, vision_tower.std_scale], shape: [wide]}
      - for: {number: "tower.num_hidden_layers ?? 16"}
        hf: vision_tower.encoder.layers.{number}
        tensors:
          - hf: self_attn.q_proj
            let: {outputs: queries, inputs: wide}
            tensors: &clipped
              - {hf: linear, weight: [outputs, inputs]}
              - {when: clips, hf: [input_min, input_max, output_min, output_max], shape: []}
          - {hf: [self_attn.k_proj, self_attn.v_proj], let: {outputs: keys, inputs: wide}, tensors: *clipped}
          - {hf: self_attn.o_proj, let: {outputs: wide, inputs: queries}, tensors: *clipped}
          - {hf: [mlp.gate_proj, mlp.up_proj], let: {outputs: inner, inputs: wide}, tensors: *clipped}
          - {hf: mlp.down_proj, let: {outputs: wide, inputs: inner}, tensors: *clipped}
          - {hf: [self_attn.q_norm, self_attn.k_norm], weight: [head]}
          - hf: [input_layernorm, post_attention_layernorm, pre_feedforward_layernorm, post_feedforward_layernorm]
            weight: [wide]

  - when: outer.audio_config
    let:
      tower: outer.audio_config
      wide: tower.hidden_size ?? 1024
      out: tower.output_proj_dims ?? 1536
      first: tower.subsampling_conv_channels[0] ?? 128
      second: tower.subsampling_conv_channels[1] ?? 32
      taps: tower.conv_kernel_size ?? 5
      head: wide // (tower.num_attention_heads ?? 8)
      clips: tower.use_clipped_linears ?? true
      inputs: wide
      outputs: wide
    tensors:
      - hf: audio_tower.subsample_conv_projection
        tensors:
          - {hf: layer0.conv, weight: [first, 1, 3, 3]}
          - {hf: layer0.norm, weight: [first]}
          - {hf: layer1.conv, weight: [second, first, 3, 3]}
          - {hf: layer1.norm, weight: [second]}
          - {hf: input_proj_linear, weight: [wide, first // 4 * second]}
      - {hf: audio_tower.output_proj, weight: [out, wide], bias: true}
      - {hf: embed_audio.embedding_projection, weight: [embed, out]}
      - for: {number: "tower.num_hidden_layers ?? 12"}
        hf: audio_tower.layers.{number}
        tensors:
          - hf: [feed_forward1, feed_forward2]
            tensors:
              - {hf: ffw_layer_1, let: {outputs: 4 * wide}, tensors: *clipped}
              - {hf: ffw_layer_2, let: {inputs: 4 * wide}, tensors: *clipped}
              - {hf: [pre_layer_norm, post_layer_norm], weight: [wide]}
          - hf: [self_attn.q_proj, self_attn.k_proj, self_attn.v_proj, self_attn.post, lconv1d.linear_end]
            tensors: *clipped
          - {hf: self_attn.per_dim_scale, shape: [head]}
          - {hf: self_attn.relative_k_proj, weight: [wide, wide]}
          - {hf: lconv1d.linear_start, let: {outputs: 2 * wide}, tensors: *clipped}
          - {hf: lconv1d.depthwise_conv1d, weight: [wide, 1, taps]}
          - {hf: [lconv1d.pre_layer_norm, lconv1d.conv_norm, norm_pre_attn, norm_post_attn, norm_out], weight: [wide]}
