# What Qwen2, Qwen3 and Qwen3-MoE share.
version: 1

defaults:
  vocab_size: 151936
  hidden_size: 4096
  intermediate_size: 22016
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  max_position_embeddings: 32768
  use_sliding_window: false
  sliding_window: 4096

let:
  first_sliding_layer: config.max_window_layers ?? 28

warnings:
  - when: config.use_sliding_window and not config.layer_types and first_sliding_layer < layers
    say: no MaxText argument gives this model its sliding window, so the logits will differ on longer inputs

forward:
  window: config.sliding_window if config.use_sliding_window and
    (sliding if config.layer_types else layer >= first_sliding_layer)
