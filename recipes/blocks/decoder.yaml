# What every family has: sizes, the embedding, the last norm, the head, and the rotary embedding.
version: 1
include: [blocks/rotary]

defaults:
  hidden_act: silu
  rms_norm_eps: 1e-6
  tie_word_embeddings: false

let:
  layers: config.num_hidden_layers
  embed: config.hidden_size
  vocab: config.vocab_size
  mlp: config.intermediate_size
  heads: config.num_attention_heads
  kv_heads: config.num_key_value_heads ?? heads
  head_dim: config.head_dim ?? embed // heads
  tied: outer.tie_word_embeddings ?? config.tie_word_embeddings ?? false
  activation: config.hidden_act
  tanh_gelu: activation in ['gelu_pytorch_tanh', 'gelu_new', 'gelu_fast']
  embedding_scale: 1
  embedding_rows: null # of MaxText's table, where it is padded
  norm_offset: 0
  layer_type: 'full_attention' # what MaxText makes of each layer, in the words of config.json
  layer_fields: 0 # how many fields of a layer's per_layer_config the recipe follows
  qkv_bias: false
  has_tower: false # whether the recipe has rules for one
  # The form of `prefix` under which transformers holds the text model, and PEFT names its modules.
  peft_prefix: ('language_model_inside' if outer.text_config and not (outer.model_type in ['llama4', 'qwen3_5_moe'])
    else 'plain')
  query_scale: 1 # where MaxText leaves the scores unscaled, the scale is in the query
  interleaved: false # whether MaxText turns neighbouring entries of a head, and transformers its two halves
  sliding: (config.layer_types[layer] ?? layer_type) == 'sliding_attention'
  bidirectional: config.use_bidirectional_attention in [true, 'all'] or config.is_causal == false

indices:
  layer: layers

layers:
  scheme: uniform

choices:
  prefix:
    plain: {}
    language_model_first: {model.: language_model.model., lm_head.: language_model.lm_head.}
    language_model_inside: {model.: model.language_model.}
    headless: {model.: ""}

tensors:
  - hf: model.embed_tokens.weight
    maxtext: token_embedder/embedding
    axes: vocab embed
    scale: embedding_scale
    pad: embedding_rows
  - {hf: model.norm.weight, maxtext: decoder/decoder_norm/scale, axes: embed, offset: norm_offset}
  - {when: not tied, hf: lm_head.weight, maxtext: decoder/logits_dense/kernel, axes: vocab embed -> embed vocab}

copies:
  - when: tied
    hf: lm_head.weight
    of: model.embed_tokens.weight
    say: the config says that they are tied; if the head was trained apart, set tie_word_embeddings to false in it

leave_out:
  - hf: "*rotary_emb.inv_freq"
    say: rotary frequencies, which follow from the config
  - when: not multimodal
    maxtext: [vision_encoder/*, audio_encoder/*]
    say: a tower, which the text model has no place for{'; --multimodal carries it' if has_tower else ''}
  - maxtext: mtp_block/*
    say: the multi-token-prediction layer, which the text model has no place for

refuse:
  - when: multimodal and not has_tower
    say: --multimodal carries the vision tower of Gemma 3, and this model has none that a recipe covers
  - when: config.attention_bias and not qkv_bias
    say: its config has attention_bias, and MaxText's attention for this family has no biases
  - when: config.mlp_bias
    say: its config has mlp_bias, and MaxText's MLP has no biases
  - maxtext: "*_lora_*"
    hf: ["*.lora_A.*", "*.lora_B.*", "*.lora_embedding_*"]
    say: that is a LoRA factor, and without it the model would not be the one that was trained; merge it first
  - maxtext: "*/qkv_proj/*"
    say: query, key and value are fused (it was saved with fused_qkv=true), which no recipe covers
  - maxtext: ["*/wi/kernel", "*/wi"]
    say: gate and up are fused (it was saved with fused_mlp or prefuse_moe_weights), which no recipe covers
  - maxtext: [AqtDotGeneral*, "*/AqtDotGeneral*", "*/qvalue"]
    say: its weights are quantised for serving; export the checkpoint that they were made from

warnings:
  - when: not (tanh_gelu or activation in ['silu', 'swish', 'relu'])
    say: no MaxText argument gives the activation {activation}, so the logits will differ
  - when: config.layer_types and any_layer(config.layer_types[layer] != layer_type)
    say: no MaxText argument gives this config's pattern of layer_types, so some layers will attend differently
  - when: bidirectional
    say: the config asks for bidirectional attention, and MaxText's is causal
  - when: any_layer(len(config.per_layer_config[layer]) > layer_fields)
    say: no MaxText argument gives the fields that per_layer_config sets for single layers
  - when: config.attention_dropout or config.router_jitter_noise
    say: the arguments leave out attention_dropout and router_jitter_noise, which matter only in training

arguments:
  base_emb_dim: embed
  base_num_query_heads: heads
  base_num_kv_heads: kv_heads
  head_dim: head_dim
  base_mlp_dim: mlp
  base_num_decoder_layers: layers
  vocab_size: embedding_rows ?? vocab
  mlp_activations:
    - ('gelu' if starts_with(activation, 'gelu') else 'relu' if activation == 'relu' else 'silu')
    - 'linear'
  normalization_layer_epsilon: config.rms_norm_eps
  logits_via_embedding: tied
  normalize_embedding_logits: embedding_scale != 1

forward:
  unsupported: ('bidirectional attention' if bidirectional)
  epsilon: config.rms_norm_eps
  activation: ('gelu_tanh' if tanh_gelu else 'silu' if activation == 'swish' else activation)
  logit_scale: 1 / embedding_scale if tied
  attention_norm: 'pre_self_attention_layer_norm'
  attention: 'self_attention'
  score_scale: 1 / sqrt(head_dim) / query_scale
  rotary: ('pairs' if interleaved else 'halves')
  mlp_norm: 'post_self_attention_layer_norm'
  mlp: 'mlp'
