# The talker of Qwen3-Omni and its decoder to sound, which MaxText has no place for.
version: 1

let:
  speaks: outer.thinker_config and outer.enable_audio_output != false

rest:
  - {when: speaks, hf: [talker.codec_head, code2wav.code_embedding], weight: [null, null]}
  - when: speaks and outer.talker_config
    let:
      part: outer.talker_config.text_config
      wide: part.hidden_size ?? 1024
      head: part.head_dim ?? wide // (part.num_attention_heads ?? 16)
      keys: head * (part.num_key_value_heads ?? 2)
      codes: part.vocab_size ?? 3072
      inner: part.intermediate_size ?? 2048
      count: part.num_local_experts ?? part.num_experts ?? 128
      narrow: part.moe_intermediate_size ?? 384
      thinker: outer.talker_config.thinker_hidden_size ?? 2048
      is_fused: shape('talker.model.layers.0.mlp.experts.down_proj') or
        shape('talker.model.layers.0.mlp.experts.gate_up_proj')
    hf: talker
    tensors:
      - {hf: [codec_head, model.codec_embedding], weight: [codes, wide]}
      - {hf: model.norm, weight: [wide]}
      - {hf: [text_projection.linear_fc1, hidden_projection.linear_fc1], weight: [inner, thinker], bias: true}
      - {hf: [text_projection.linear_fc2, hidden_projection.linear_fc2], weight: [wide, inner], bias: true}
      - for: {number: "part.num_hidden_layers ?? 20"}
        hf: model.layers.{number}
        tensors:
          - &attention
            let: {queries: "head * (part.num_attention_heads ?? 16)"}
            tensors:
              - {hf: self_attn.q_proj, weight: [queries, wide], bias: part.attention_bias}
              - {hf: [self_attn.k_proj, self_attn.v_proj], weight: [keys, wide], bias: part.attention_bias}
              - {hf: self_attn.o_proj, weight: [wide, queries], bias: part.attention_bias}
              - {hf: [input_layernorm, post_attention_layernorm], weight: [wide]}
          - &head_norms {hf: [self_attn.q_norm, self_attn.k_norm], weight: [head]}
          - {hf: mlp.gate, weight: [count, wide]}
          - {hf: mlp.shared_expert_gate, weight: [1, wide]}
          - hf: mlp.shared_expert
            let: {inner: part.shared_expert_intermediate_size}
            tensors: &mlp
              - {hf: [gate_proj, up_proj], weight: [inner, wide]}
              - {hf: down_proj, weight: [wide, inner]}
          - {when: is_fused, hf: mlp.experts.gate_up_proj, shape: [count, 2 * narrow, wide]}
          - {when: is_fused, hf: mlp.experts.down_proj, shape: [count, wide, narrow]}
          - {when: not is_fused, let: {inner: narrow}, for: {each: count}, hf: "mlp.experts.{each}", tensors: *mlp}

  - when: speaks and outer.talker_config
    let:
      part: outer.talker_config.code_predictor_config
      wide: part.hidden_size ?? 1024
      head: part.head_dim ?? 128
      keys: head * (part.num_key_value_heads ?? 8)
      codes: part.vocab_size ?? 2048
      inner: part.intermediate_size ?? 3072
    hf: talker.code_predictor
    tensors:
      - {hf: model.norm, weight: [wide]}
      - for: {number: "(part.num_code_groups ?? 32) - 1"}
        hf: ["model.codec_embedding.{number}", "lm_head.{number}"]
        weight: [codes, wide]
      - for: {number: "part.num_hidden_layers ?? 5"}
        hf: model.layers.{number}
        tensors: [*attention, *head_norms, {hf: mlp, tensors: *mlp}]

  - when: speaks and outer.code2wav_config
    let:
      part: outer.code2wav_config
      wide: part.hidden_size ?? 1024
      head: part.head_dim ?? wide // (part.num_attention_heads ?? 16)
      keys: head * (part.num_key_value_heads ?? 16)
      inner: part.intermediate_size ?? 3072
      codes: (part.codebook_size ?? 2048) * (part.num_quantizers ?? 16)
      ratios: part.upsampling_ratios ?? [2, 2]
      rates: part.upsample_rates ?? [8, 5, 4, 3]
      channels: part.decoder_dim ?? 1536
      halvings: ([1, 2, 4, 8, 16, 32, 64, 128, 256]) # Each stage of the decoder halves the channels.
    hf: code2wav
    tensors:
      - {hf: code_embedding, weight: [codes, wide]}
      - {hf: pre_transformer.norm, weight: [wide]}
      - for: {number: "part.num_hidden_layers ?? 8"}
        hf: pre_transformer.layers.{number}
        tensors:
          - *attention
          - {hf: mlp, tensors: *mlp}
          - {hf: [self_attn_layer_scale.scale, mlp_layer_scale.scale], shape: [wide]}
      - for: {number: len(ratios)}
        hf: upsample.{number}
        tensors:
          - {hf: 0.conv, weight: [wide, wide, "ratios[number]"], bias: true}
          - {hf: 1.gamma, shape: [wide]}
          - {hf: 1.dwconv.conv, weight: [wide, 1, 7], bias: true}
          - {hf: 1.norm, weight: [wide], bias: true}
          - {hf: 1.pwconv1, weight: [4 * wide, wide], bias: true}
          - {hf: 1.pwconv2, weight: [wide, 4 * wide], bias: true}
      - {hf: decoder.0.conv, weight: [channels, wide, 7], bias: true}
      - for: {number: len(rates)}
        hf: decoder.{number + 1}.block
        tensors:
          - let: {inputs: "channels // halvings[number]", outputs: inputs // 2}
            tensors:
              - {hf: [0.alpha, 0.beta], shape: [inputs]}
              - {hf: 1.conv, weight: [inputs, outputs, "2 * rates[number]"]}
              - {hf: 1.conv.bias, shape: [outputs]}
              - hf: ["2", "3", "4"]
                tensors:
                  - {hf: [act1.alpha, act1.beta, act2.alpha, act2.beta], shape: [outputs]}
                  - {hf: conv1.conv, weight: [outputs, outputs, 7], bias: true}
                  - {hf: conv2.conv, weight: [outputs, outputs, 1], bias: true}
      - let: {last: "channels // halvings[len(rates)]"}
        hf: decoder
        tensors:
          - {hf: ["{len(rates) + 1}.alpha", "{len(rates) + 1}.beta"], shape: [last]}
          - {hf: "{len(rates) + 2}.conv", weight: [1, last, 7], bias: true}
