# What dense Qwen3.5 and its mixtures of experts share. `text_class` is the class of the text model alone.
version: 1
include: [blocks/qwen-hybrid, blocks/qwen-vision]

let:
  tower_name: 'Qwen3_5MoeVision'
  sections: rope.mrope_section ?? [11, 11, 10]

tensors:
  - when: not is_global
    hf: model.layers.{layer}.linear_attn
    maxtext: attention
    tensors:
      # Hugging Face has all queries, then all keys, and so on. MaxText has the four of one key head together.
      - hf: [in_proj_qkv.weight, in_proj_z.weight]
        maxtext: in_proj_qkvz/kernel
        axes: (groups key + groups key + groups members value) embed, (groups members value) embed
          -> embed (groups (key + key + members value + members value))
      - hf: [in_proj_b.weight, in_proj_a.weight]
        maxtext: in_proj_ba/kernel
        axes: (groups members) embed, (groups members) embed -> embed (groups (members + members))

export:
  - when: has_tower and not multimodal and not complete
    text_only: true
    set: {architectures: [text_class], model_type: text_type}
    say: config.json and the names are those of the text model alone, since the export has no vision tower
