version: 1
name: olmo3
summary: OLMo 3
model_types: [olmo3]
include: [blocks/decoder]

defaults:
  vocab_size: 50304
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 2048
  rms_norm_eps: 1e-5
  rope_theta: 500000.0
  sliding_window: 4096
  attention_bias: false

let:
  qkv_bias: config.attention_bias ?? false
  layer_type: ('full_attention' if layer % 4 == 3 else 'sliding_attention')
  window: config.sliding_window ?? config.max_position_embeddings if sliding
  has_local_rope: true

layers:
  scheme: cycle
  cycle: 4

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attn, maxtext: attention, include: blocks/attention}
      - {hf: self_attn.q_norm.weight, maxtext: attention/query_norm/scale, axes: (heads head_dim)}
      - {hf: self_attn.k_norm.weight, maxtext: attention/key_norm/scale, axes: (kv_heads head_dim)}
      - {hf: mlp, maxtext: mlp, include: blocks/mlp}
      - {hf: post_attention_layernorm.weight, maxtext: post_self_attention_layer_norm/scale, axes: embed}
      - {hf: post_feedforward_layernorm.weight, maxtext: post_mlp_layer_norm/scale, axes: embed}

ambiguous:
  - when: local_rope.rope_theta == null and config.rope_theta != 500000
    say: >-
      rope_theta is {config.rope_theta}, which transformers 4 gives to the sliding layers too, and
      rope_parameters has none for them, so transformers 5 gives them 500000

arguments:
  model_name: ('olmo3-7b' if yarn else 'olmo3-7b-pt')
  sliding_window_size: config.sliding_window ?? config.max_position_embeddings
  attention_bias: qkv_bias

forward:
  attention_norm: null
  attention: 'attention'
  attention_post_norm: 'post_self_attention_layer_norm'
  mlp_norm: null
  mlp_post_norm: 'post_mlp_layer_norm'

# These have YaRN in every layer, as MaxText runs them.
models:
  olmo3-7b-pt: {architectures: [Olmo3ForCausalLM], vocab_size: 100278, rms_norm_eps: 1e-6, num_key_value_heads: 32,
                max_position_embeddings: 8192, eos_token_id: 100257, pad_token_id: 100277}
  olmo3-7b:
    like: olmo3-7b-pt
    max_position_embeddings: 65536
    rope_parameters:
      full_attention: &yarn {rope_type: yarn, rope_theta: 500000.0, factor: 8.0, beta_fast: 32.0, beta_slow: 1.0,
                             original_max_position_embeddings: 8192}
      sliding_attention: *yarn
  olmo3-32b: {like: olmo3-7b, hidden_size: 5120, intermediate_size: 27648, num_hidden_layers: 64,
              num_attention_heads: 40, num_key_value_heads: 8}
