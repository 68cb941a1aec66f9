# The vision tower of Gemma 4 26B and 31B. MaxText has no place for that of E2B and E4B, which clips activations.
version: 1

let:
  vision: outer.vision_config
  width: vision.hidden_size ?? 768
  tower_heads: vision.num_attention_heads ?? 12
  tower_mlp: vision.intermediate_size ?? 3072
  tower_layers: vision.num_hidden_layers ?? 16
  patch: vision.patch_size ?? 16
  pixels: 3 * patch * patch
  positions: vision.position_embedding_size ?? 10240
  token_side: patch * (vision.pooling_kernel_size ?? 3)
  has_tower: vision.standardize and not (small or outer.audio_config or vision.use_clipped_linears) and
    (vision.num_key_value_heads ?? 12) == tower_heads and (vision.head_dim ?? 64) * tower_heads == width

indices:
  block: tower_layers

choices:
  tower_prefix:
    beside_text: {vision_tower.: model.vision_tower., embed_vision.: model.embed_vision.}
    plain: {}

tensors:
  - when: multimodal
    hf: embed_vision.embedding_projection.weight
    maxtext: vision_encoder/Gemma4VisionProjector_0/projection/kernel
    axes: embed width -> width embed
  - when: multimodal
    hf: vision_tower
    maxtext: vision_encoder/Gemma4VisionEncoderLayer_0
    tensors:
      - hf: patch_embedder.input_proj.weight
        maxtext: vision_entry/input_projection/kernel
        axes: width pixels -> pixels width
      - hf: patch_embedder.position_embedding_table
        maxtext: vision_entry/pos_emb_param
        axes: 2 positions width -> positions 2 width
      - {hf: std_scale, maxtext: std_scale, axes: width}
      - {hf: std_bias, maxtext: std_bias, axes: width}
      - hf: encoder.layers.{block}
        maxtext: layer_{block}
        sizes: {heads: tower_heads, head: width / tower_heads, mlp: tower_mlp}
        tensors:
          - {hf: input_layernorm.weight, maxtext: pre_attention_norm/scale, axes: width}
          - {hf: post_attention_layernorm.weight, maxtext: post_attention_norm/scale, axes: width}
          - {hf: pre_feedforward_layernorm.weight, maxtext: pre_ffw_norm/scale, axes: width}
          - {hf: post_feedforward_layernorm.weight, maxtext: post_ffw_norm/scale, axes: width}
          - {hf: mlp.gate_proj.linear.weight, maxtext: mlp/wi_0/kernel, axes: mlp width -> width mlp}
          - {hf: mlp.up_proj.linear.weight, maxtext: mlp/wi_1/kernel, axes: mlp width -> width mlp}
          - {hf: mlp.down_proj.linear.weight, maxtext: mlp/wo/kernel, axes: width mlp -> mlp width}
          - hf: self_attn
            maxtext: attention
            tensors:
              - {hf: q_proj.linear.weight, maxtext: query/kernel, axes: (heads head) width -> width heads head}
              - {hf: k_proj.linear.weight, maxtext: key/kernel, axes: (heads head) width -> width heads head}
              - {hf: v_proj.linear.weight, maxtext: value/kernel, axes: (heads head) width -> width heads head}
              - {hf: o_proj.linear.weight, maxtext: out/kernel, axes: width (heads head) -> heads head width}
              - {hf: q_norm.weight, maxtext: query_norm/scale, axes: head}
              - {hf: k_norm.weight, maxtext: key_norm/scale, axes: head}

leave_out:
  - when: not multimodal
    hf: ["*vision_tower.*", "*embed_vision.*", "*audio_tower.*", "*embed_audio.*"]
    say: a tower, which the text model has no place for{'; --multimodal carries it' if has_tower else ''}

inexact:
  - when: multimodal and not (vision.hidden_activation ?? 'gelu') in ['gelu', 'gelu_pytorch_tanh', 'gelu_new', 'gelu_fast']
    say: its vision tower has GELU, not {vision.hidden_activation}
  - when: multimodal and abs((vision.rms_norm_eps ?? 1e-6) - epsilon) > 1e-5
    say: its vision tower has the text model's epsilon of {epsilon}, not {vision.rms_norm_eps ?? 1e-6}

notes:
  - when: multimodal and not exporting and config.use_bidirectional_attention != 'vision'
    say: in MaxText the tokens of an image attend to each other both ways, as in the published models

# MaxText scales each image to 14 by 20 tokens.
arguments:
  use_multimodal: true if multimodal
  hidden_size_for_vit: width if multimodal
  intermediate_size_for_vit: tower_mlp if multimodal
  num_hidden_layers_for_vit: tower_layers if multimodal
  num_attention_heads_for_vit: tower_heads if multimodal
  patch_size_for_vit: patch if multimodal
  num_position_embeddings_for_vit: positions if multimodal
  image_size_for_vit: ([14 * token_side, 20 * token_side] if multimodal)
  rope_theta_for_vit: round(vision.rope_parameters.rope_theta ?? 100) if multimodal
