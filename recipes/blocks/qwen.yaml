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
  window: config.sliding_window if config.use_sliding_window and
    (sliding if config.layer_types else layer >= (config.max_window_layers ?? 28))

ambiguous:
  - when: not config.use_sliding_window and 'sliding_attention' in config.layer_types
    say: layer_types has sliding layers, and use_sliding_window is false
