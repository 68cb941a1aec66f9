# What Gemma 2, 3 and 4 share: a scaled and tied embedding, four norms a layer, and sliding layers.
version: 1
include: [blocks/decoder]

defaults:
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  hidden_activation: gelu_pytorch_tanh
  hidden_act: gelu_pytorch_tanh
  max_position_embeddings: 131072
  sliding_window: 4096
  tie_word_embeddings: true

let:
  activation: config.hidden_activation ?? 'gelu_pytorch_tanh'
  embedding_scale: sqrt(embed)
  cycle: 6
  is_global: layer % cycle == cycle - 1
  layer_type: ('full_attention' if is_global else 'sliding_attention')
  window: config.sliding_window ?? config.max_position_embeddings if sliding

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: input_layernorm.weight, maxtext: pre_self_attention_norm/scale, axes: embed, offset: norm_offset}
      - hf: post_attention_layernorm.weight
        maxtext: post_self_attention_norm/scale
        axes: embed
        offset: norm_offset
      - {hf: pre_feedforward_layernorm.weight, maxtext: pre_ffw_norm/scale, axes: embed, offset: norm_offset}
      - {hf: post_feedforward_layernorm.weight, maxtext: post_ffw_norm/scale, axes: embed, offset: norm_offset}

arguments:
  sliding_window_size: config.sliding_window ?? config.max_position_embeddings
  final_logits_soft_cap: config.final_logit_softcapping ?? 0
  # MaxText fixes the epsilon of Gemma's layers, and caps the logits only of a tied head.
  tensorferry.norm_epsilon: epsilon if epsilon != 1e-6
  tensorferry.logit_cap: config.final_logit_softcapping if config.final_logit_softcapping and not tied

forward:
  logit_cap: config.final_logit_softcapping
  attention_norm: 'pre_self_attention_norm'
  attention_post_norm: 'post_self_attention_norm'
  mlp_norm: 'pre_ffw_norm'
  mlp_post_norm: 'post_ffw_norm'
