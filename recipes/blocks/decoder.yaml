# What every family has: sizes, the embedding, the last norm, the head, and the rotary embedding.
version: 1
include: [blocks/rotary]

defaults:
  hidden_act: silu
  rms_norm_eps: 1e-6
  tie_word_embeddings: false

let:
  written: outer.text_config ?? outer # `config` without the defaults
  layers: config.num_hidden_layers
  embed: config.hidden_size
  vocab: config.vocab_size
  mlp: config.intermediate_size
  heads: config.num_attention_heads
  kv_heads: config.num_key_value_heads ?? heads
  head_dim: config.head_dim ?? embed // heads
  tied: outer.tie_word_embeddings ?? config.tie_word_embeddings ?? false
  activation: config.hidden_act
  tanh_gelu: activation in ['gelu_pytorch_tanh', 'gelu_new', 'gelu_fast', 'gelu_accurate', 'gelu_python_tanh']
  # Its name in jax.nn, where `gelu` is the tanh form.
  maxtext_activation: ('gelu' if tanh_gelu or activation in ['gelu', 'gelu_python']
    else 'silu' if activation == 'swish' else 'hard_swish' if activation == 'hardswish'
    else activation if activation in ['silu', 'relu', 'relu6', 'leaky_relu', 'mish', 'sigmoid', 'tanh'])
  epsilon: config.rms_norm_eps
  embedding_path: 'token_embedder/embedding'
  norm_path: 'decoder/decoder_norm/scale' # null if the recipe has its own rule
  head_path: 'decoder/logits_dense/kernel'
  embedding_scale: 1
  embedding_rows: null # of MaxText's table, where it is padded
  norm_offset: 0
  layer_type: 'full_attention' # what MaxText makes of each layer, in the words of config.json
  layer_fields: 0 # how many fields of a layer's per_layer_config the recipe follows
  qkv_bias: false
  predictions: 0 # how many multi-token-prediction layers it has rules for; see blocks/prediction
  has_tower: false # whether the recipe has rules for one
  # Whether the class that the config names holds the text model as one part among others.
  is_wrapped: outer.text_config and not ends_with(outer.architectures[0] ?? '', 'ForCausalLM')
  # The form of `prefix` under which that class holds the text model, and PEFT names its modules.
  peft_prefix: ('language_model_inside' if is_wrapped else 'plain')
  # The form that an export takes instead, where the config's class would not find its weights under `prefix`.
  export_prefix: peft_prefix if (prefix in ['language_model_first', 'language_model_inside'] and not outer.text_config)
    or (is_wrapped and outer.architectures and prefix != peft_prefix and prefix != 'headless' and
    not (prefix == 'language_model_first' and outer.model_type in ['gemma3', 'mistral3']))
  query_scale: 1 # where MaxText leaves the scores unscaled, the scale is in the query
  interleaved: false # whether MaxText turns neighbouring entries of a head, and transformers its two halves
  sliding: (config.layer_types[layer] ?? layer_type) == 'sliding_attention'
  window: null # how many tokens each token of a layer sees, itself included; null for all
  sliding_layers: each_layer(1 if window else 0)
  window_size: each_layer(window)[find(sliding_layers, 1)]
  # A window that is longer than the model's context hides nothing.
  launcher_windows: any_layer(not window if layer_type == 'sliding_attention'
    else window and (window <= (config.max_position_embeddings ?? window) or has_local_rope))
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
    maxtext: "{embedding_path}"
    axes: vocab embed
    scale: embedding_scale
    pad: embedding_rows
  - {when: norm_path, hf: model.norm.weight, maxtext: "{norm_path}", axes: embed, offset: norm_offset}
  - {when: not tied, hf: lm_head.weight, maxtext: "{head_path}", axes: vocab embed -> embed vocab}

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
  - when: not predictions
    maxtext: mtp_block/*
    say: the multi-token-prediction layer, which the text model has no place for

refuse:
  - when: multimodal and not has_tower
    say: --multimodal carries a vision tower, and this model has none that MaxText has a place for
  - when: config.attention_bias and not qkv_bias
    say: its config has attention_bias, and MaxText's attention for this family has no biases
  - when: config.mlp_bias
    say: its config has mlp_bias, and MaxText's MLP has no biases
  - maxtext: "*_lora_*"
    hf: ["*.lora_A.*", "*.lora_B.*", "*.lora_embedding_*"]
    say: that is a LoRA factor, and without it the model would not be the one that was trained; merge it first
  - maxtext: "*/qkv_proj/*"
    say: query, key and value are fused (it was saved with fused_qkv=true), which no recipe covers
  - maxtext: [decoder/*/wi/kernel, mtp_block/*/wi/kernel, "*/wi"]
    say: gate and up are fused (it was saved with fused_mlp or prefuse_moe_weights), which no recipe covers
  - maxtext: [AqtDotGeneral*, "*/AqtDotGeneral*", "*/qvalue"]
    say: its weights are quantized for serving; export the checkpoint that they were made from

ambiguous:
  - when: (written.num_experts ?? written.num_local_experts) != (written.num_local_experts ?? written.num_experts)
    say: num_experts is {written.num_experts}, and num_local_experts is {written.num_local_experts}

inexact:
  - when: not maxtext_activation
    say: it lacks the activation {activation}
  - when: config.layer_types and any_layer(config.layer_types[layer] != ('sliding_attention' if window
      else 'full_attention' if layer_type == 'sliding_attention' else layer_type))
    say: this family's layers cannot attend as the config's layer_types say
  - when: window_size and any_layer(window and window != window_size)
    say: it has one size for all sliding windows, and the config has several
  - when: bidirectional
    say: its attention is causal, and the config's is bidirectional
  - when: any_layer(len(config.per_layer_config[layer]) > layer_fields)
    say: it lacks the fields that per_layer_config sets for single layers

notes:
  - when: not is_maxtext and (config.attention_dropout or config.router_jitter_noise)
    say: MaxText trains without the config's attention_dropout and router_jitter_noise

arguments:
  base_emb_dim: embed
  base_num_query_heads: heads
  base_num_kv_heads: kv_heads
  head_dim: head_dim
  base_mlp_dim: mlp
  base_num_decoder_layers: layers
  vocab_size: embedding_rows ?? vocab
  mlp_activations:
    - maxtext_activation ?? 'silu'
    - 'linear'
  normalization_layer_epsilon: epsilon
  logits_via_embedding: tied
  normalize_embedding_logits: embedding_scale != 1
  sliding_window_size: window_size if launcher_windows
  tensorferry.sliding_layers: (sliding_layers if 0 in sliding_layers else 'all') if launcher_windows

forward:
  unsupported: ('bidirectional attention' if bidirectional)
  epsilon: epsilon
  activation: ('gelu_tanh' if tanh_gelu else 'silu' if activation == 'swish' else activation)
  logit_scale: 1 / embedding_scale if tied
  attention_norm: 'pre_self_attention_layer_norm'
  attention: 'self_attention'
  score_scale: 1 / sqrt(head_dim) / query_scale
  window: window
  rotary: ('pairs' if interleaved else 'halves')
  mlp_norm: 'post_self_attention_layer_norm'
  mlp: 'mlp'
