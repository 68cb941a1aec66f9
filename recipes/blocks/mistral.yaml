# What Mistral and Mixtral share.
version: 1

defaults:
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 131072

warnings:
  - when: config.sliding_window and config.sliding_window < config.max_position_embeddings
    say: >-
      no MaxText argument gives this model its sliding_window of {config.sliding_window}: the logits will
      differ past that many tokens

forward:
  window: config.sliding_window
