# What dense Qwen3-VL and its mixtures of experts share. Without the tower, each is a Qwen3.
version: 1
include: [blocks/qwen-vision]

defaults:
  vocab_size: 151936
  max_position_embeddings: 128000
  rope_theta: 500000.0

let:
  tower_name: 'Qwen3VLVision'
  merger_list: 'deepstack_merger_list'
  sections: rope.mrope_section ?? [24, 20, 20]
  # The outputs of these layers of the tower are added to the first layers of the text model.
  deepstack: vision.deepstack_visual_indexes ?? [8, 16, 24]

indices:
  merger: len(deepstack)

tensors:
  - when: multimodal
    hf: visual.{merger_list}.{merger}
    maxtext: vision_encoder/{tower_name}Encoder_0/merger_{merger}
    sizes: {normed: merged}
    include: blocks/qwen-merger

export:
  - when: not multimodal and rope_type == 'default'
    set: {rope_theta: theta, rope_parameters: null, rope_scaling: null}
    say: config.json now has no mrope_section, which only images need

arguments:
  use_multimodal: multimodal ?? false
  deepstack_visual_indexes_for_vit: deepstack if multimodal else []
  scan_layers: false if multimodal and deepstack
