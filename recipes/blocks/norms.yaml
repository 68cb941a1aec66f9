# The two norms of a Llama-like layer.
version: 1
tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: input_layernorm.weight, maxtext: pre_self_attention_layer_norm/scale, axes: embed}
      - {hf: post_attention_layernorm.weight, maxtext: post_self_attention_layer_norm/scale, axes: embed}
