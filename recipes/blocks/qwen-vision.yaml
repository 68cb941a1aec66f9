# The vision tower of Qwen3-VL and Qwen3.5, and the three-part rotary positions that place its tokens.
# A recipe defines `tower_name`, the start of MaxText's names for the tower, and the config's `sections`.
version: 1

let:
  prefix: ('language_model_inside' if outer.text_config else 'plain')
  peft_prefix: ('language_model_inside' if is_wrapped and outer.architectures else 'plain')
  vision: outer.vision_config
  has_tower: vision != null
  width: vision.hidden_size ?? 1152
  tower_mlp: vision.intermediate_size ?? 4304
  tower_layers: vision.depth ?? 27
  tower_heads: vision.num_heads ?? 16
  tower_out: vision.out_hidden_size ?? 3584
  colours: vision.in_channels ?? 3
  frames: vision.temporal_patch_size ?? 2
  patch_height: vision.patch_size ?? 16
  patch_width: patch_height
  patches: vision.num_position_embeddings ?? 2304
  merge: vision.spatial_merge_size ?? 2
  merged: merge * merge * width
  rope_types: ['default']
  # Height and width each take every third frequency, as far as their sections go, and time takes the rest.
  frequencies: head_dim * rotated_share // 2
  height_section: min(sections[1], (frequencies + 1) // 3)
  width_section: min(sections[2], frequencies // 3)

indices:
  block: tower_layers

choices:
  tower_prefix:
    beside_text: {visual.: model.visual.}
    inside_text: {visual.: model.language_model.visual.}
    plain: {}

tensors:
  - when: multimodal
    hf: visual.merger
    maxtext: vision_encoder/{tower_name}Projector_0/merger
    sizes: {normed: width}
    include: blocks/qwen-merger
  - when: multimodal
    hf: visual
    maxtext: vision_encoder/{tower_name}Encoder_0
    tensors:
      - hf: patch_embed.proj.weight
        maxtext: patch_embed/proj/kernel
        axes: width colours frames patch_height patch_width -> frames patch_height patch_width colours width
      - {hf: patch_embed.proj.bias, maxtext: patch_embed/proj/bias, axes: width}
      - {hf: pos_embed.weight, maxtext: pos_embed_interpolate/pos_embed, axes: patches width}
      - hf: blocks.{block}
        maxtext: blocks_{block}
        sizes: {heads: tower_heads, head: width / tower_heads}
        tensors:
          - {hf: norm1.weight, maxtext: ln1/scale, axes: width}
          - {hf: norm1.bias, maxtext: ln1/bias, axes: width}
          - {hf: norm2.weight, maxtext: ln2/scale, axes: width}
          - {hf: norm2.bias, maxtext: ln2/bias, axes: width}
          - hf: attn.qkv.weight
            maxtext: [attn/attn/query/kernel, attn/attn/key/kernel, attn/attn/value/kernel]
            axes: (heads head + heads head + heads head) width -> width heads head, width heads head, width heads head
          - hf: attn.qkv.bias
            maxtext: [attn/attn/query/bias, attn/attn/key/bias, attn/attn/value/bias]
            axes: (heads head + heads head + heads head) -> heads head, heads head, heads head
          - {hf: attn.proj.weight, maxtext: attn/attn/out/kernel, axes: width (heads head) -> heads head width}
          - {hf: attn.proj.bias, maxtext: attn/attn/out/bias, axes: width}
          - {hf: mlp.linear_fc1.weight, maxtext: mlp/kernel, axes: tower_mlp width -> width tower_mlp}
          - {hf: mlp.linear_fc1.bias, maxtext: mlp/bias, axes: tower_mlp}
          - {hf: mlp.linear_fc2.weight, maxtext: mlp_out/kernel, axes: width tower_mlp -> tower_mlp width}
          - {hf: mlp.linear_fc2.bias, maxtext: mlp_out/bias, axes: width}

leave_out:
  - when: not multimodal
    hf: [model.visual.*, model.language_model.visual.*, visual.*]
    say: the vision tower, which the text model has no place for; --multimodal carries it

inexact:
  - when: multimodal and not (vision.hidden_act ?? 'gelu') in ['gelu', 'gelu_pytorch_tanh', 'gelu_new', 'gelu_fast']
    say: its vision tower has GELU, not {vision.hidden_act}
  - when: multimodal and abs(1e-6 - epsilon) > 1e-5
    say: its vision tower has the text model's epsilon of {epsilon}, not 1e-6
  - when: multimodal and launcher_rope
    say: it cannot scale the rotary positions of an image

arguments:
  mrope_section:
    - frequencies - height_section - width_section
    - height_section
    - width_section
  use_multimodal: true if multimodal
  hidden_size_for_vit: width if multimodal
  intermediate_size_for_vit: tower_mlp if multimodal
  num_hidden_layers_for_vit: tower_layers if multimodal
  num_attention_heads_for_vit: tower_heads if multimodal
  out_hidden_size_for_vit: tower_out if multimodal
  num_channels_for_vit: colours if multimodal
  patch_size_for_vit: patch_height if multimodal
  temporal_patch_size_for_vit: frames if multimodal
  spatial_merge_size_for_vit: merge if multimodal
  num_position_embeddings_for_vit: patches if multimodal
  rope_theta_for_vit: round(vision.rope_parameters.rope_theta ?? 10000) if multimodal
