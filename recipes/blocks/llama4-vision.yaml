# Llama 4's vision tower and its projector.
version: 1

let:
  vision: outer.vision_config
  has_tower: vision != null
  width: vision.hidden_size ?? 768
  tower_heads: vision.num_attention_heads ?? 16
  tower_mlp: vision.intermediate_size ?? 5632
  tower_layers: vision.num_hidden_layers ?? 34
  colours: vision.num_channels ?? 3
  tile: vision.image_size ?? 448
  patch: vision.patch_size ?? 14
  pixels: colours * patch * patch
  positions: (tile // patch) * (tile // patch) + 1
  adapter_in: vision.projector_input_dim ?? 4096
  adapter_out: vision.projector_output_dim ?? 4096
  tower_out: vision.vision_output_dim ?? 7680

indices:
  block: tower_layers

tensors:
  - when: multimodal
    hf: multi_modal_projector.linear_1.weight
    maxtext: vision_encoder/Llama4MultiModalProjector_0/vit_multi_modal_projector/kernel
    axes: embed tower_out -> tower_out embed
  - when: multimodal
    hf: vision_model
    maxtext: vision_encoder/Llama4VisionModel_0
    sizes: {heads: tower_heads, head: width / tower_heads, mlp: tower_mlp}
    tensors:
      - hf: patch_embedding.linear.weight
        maxtext: Llama4UnfoldConvolution_0/vit_unfold_linear/kernel
        axes: width pixels -> pixels width
      - {hf: class_embedding, maxtext: class_embedding, axes: width}
      - {hf: positional_embedding_vlm, maxtext: positional_embedding_vlm, axes: positions width}
      - {hf: layernorm_pre, maxtext: layernorm_pre, include: blocks/layer-norm}
      - {hf: layernorm_post, maxtext: layernorm_post, include: blocks/layer-norm}
      - hf: vision_adapter.mlp
        maxtext: Llama4VisionPixelShuffleMLP_0/pixel_shuffle_mlp
        tensors:
          - {hf: fc1.weight, maxtext: vit_pixel_shuffle_mlp_fc1/kernel, axes: adapter_in mlp -> mlp adapter_in}
          - hf: fc2.weight
            maxtext: vit_pixel_shuffle_mlp_fc2/kernel
            axes: adapter_out adapter_in -> adapter_in adapter_out
      - hf: model.layers.{block}
        maxtext: Llama4VisionEncoder_0/layers_{block}
        tensors:
          - {hf: input_layernorm, maxtext: input_layer_norm, include: blocks/layer-norm}
          - {hf: post_attention_layernorm, maxtext: post_attention_layer_norm, include: blocks/layer-norm}
          - {hf: self_attn, maxtext: self_attention_vision, include: blocks/tower-attention}
          - hf: mlp
            maxtext: Llama4VisionMLP_0
            tensors:
              - {hf: fc1.weight, maxtext: vit_encoder_layer_mlp_fc1/kernel, axes: mlp width -> width mlp}
              - {hf: fc1.bias, maxtext: vit_encoder_layer_mlp_fc1/bias, axes: mlp}
              - {hf: fc2.weight, maxtext: vit_encoder_layer_mlp_fc2/kernel, axes: width mlp -> mlp width}
              - {hf: fc2.bias, maxtext: vit_encoder_layer_mlp_fc2/bias, axes: width}

leave_out:
  - when: not multimodal
    hf: [vision_model.*, multi_modal_projector.*]
    say: the vision tower, which the text model has no place for; --multimodal carries it

inexact:
  - when: multimodal and abs(1e-5 - epsilon) > 1e-5
    say: its vision tower has the text model's epsilon of {epsilon}, not 1e-5

arguments:
  use_multimodal: true if multimodal
  hidden_size_for_vit: width if multimodal
  intermediate_size_for_vit: tower_mlp if multimodal
  num_hidden_layers_for_vit: tower_layers if multimodal
  num_attention_heads_for_vit: tower_heads if multimodal
  num_channels_for_vit: colours if multimodal
  image_size_for_vit: tile if multimodal
  tile_size_for_vit: tile if multimodal
  patch_size_for_vit: patch if multimodal
  projector_input_dim_for_vit: adapter_in if multimodal
  projector_output_dim_for_vit: adapter_out if multimodal
  vision_output_dim_for_vit: tower_out if multimodal
  pixel_shuffle_ratio_for_vit: vision.pixel_shuffle_ratio ?? 0.5 if multimodal
  rope_theta_for_vit: round(vision.rope_parameters.rope_theta ?? vision.rope_theta ?? 10000) if multimodal
