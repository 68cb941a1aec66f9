version: 1
name: gpt-oss
summary: GPT-OSS
model_types: [gpt_oss]
include: [blocks/decoder, blocks/norms]

defaults:
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 36
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  num_local_experts: 128
  num_experts_per_tok: 4
  sliding_window: 128
  swiglu_limit: 7.0
  rms_norm_eps: 1e-5
  attention_bias: true
  max_position_embeddings: 131072
  rope_theta: 150000.0
  rope_parameters: {rope_type: yarn, factor: 32.0, beta_fast: 32.0, beta_slow: 1.0, truncate: false,
                    original_max_position_embeddings: 4096}

let:
  experts: config.num_experts ?? config.num_local_experts
  qkv_bias: config.attention_bias ?? false
  activation: 'silu' # transformers ignores hidden_act here
  layer_type: ('full_attention' if layer % 2 else 'sliding_attention')
  window: config.sliding_window ?? config.max_position_embeddings if sliding

layers:
  scheme: cycle
  cycle: 2

tensors:
  - hf: model.layers.{layer}.self_attn
    maxtext: GptOssAttention
    include: blocks/attention
    tensors:
      - {hf: sinks, maxtext: sinks, axes: heads}
  - hf: model.layers.{layer}.mlp
    maxtext: GptOssMlp
    tensors:
      - {hf: router.weight, maxtext: gate/kernel, axes: experts embed -> embed experts}
      - {hf: router.bias, maxtext: gate/bias, axes: experts}
      # Gate and up take turns along the last axis.
      - hf: experts.gate_up_proj
        maxtext: [wi_0, wi_1]
        axes: experts embed (mlp (1 + 1)) -> experts embed mlp, experts embed mlp
      - hf: experts.gate_up_proj_bias
        maxtext: [wi_0_bias, wi_1_bias]
        axes: experts (mlp (1 + 1)) -> experts mlp, experts mlp
      - {hf: experts.down_proj, maxtext: wo, axes: experts mlp embed}
      - {hf: experts.down_proj_bias, maxtext: wo_bias, axes: experts embed}

ambiguous:
  - when: (config.experts_per_token ?? config.num_experts_per_tok) != config.num_experts_per_tok
    say: experts_per_token is {config.experts_per_token}, and num_experts_per_tok is {config.num_experts_per_tok}

arguments:
  model_name: 'gpt-oss-20b'
  rope_type: ('yarn' if yarn else 'default')
  mlp_activations: null
  mlp_activations_limit: config.swiglu_limit
  base_moe_mlp_dim: mlp
  num_experts: experts
  num_experts_per_tok: config.num_experts_per_tok
  sliding_window_size: config.sliding_window ?? config.max_position_embeddings
  attention_bias: qkv_bias
  tensorferry.swiglu_alpha: config.swiglu_alpha if config.swiglu_alpha != 1.702

forward:
  attention: 'GptOssAttention'
  mlp: null
  experts: 'GptOssMlp'
  swiglu_limit: config.swiglu_limit
  swiglu_alpha: config.swiglu_alpha ?? 1.702
  routing: 'softmax'
  experts_per_token: config.num_experts_per_tok
  renormalize: true

models:
  gpt-oss-120b:
    architectures: [GptOssForCausalLM]
    eos_token_id: 200002
    pad_token_id: 199999
    rope_parameters: {rope_theta: 150000.0}
  gpt-oss-20b: {like: gpt-oss-120b, num_hidden_layers: 24, num_local_experts: 32}
