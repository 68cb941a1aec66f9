# A whole Llama-like model: attention and a gated MLP in every layer.
version: 1
include: [blocks/decoder, blocks/norms]
tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attn, maxtext: self_attention, include: blocks/attention}
      - {hf: mlp, maxtext: mlp, include: blocks/mlp}
