version: 1
name: llama
summary: Llama 2 and 3, and models of their shape
model_types: [llama]
include: [blocks/dense, blocks/tunix, blocks/tunix-mlp]

defaults:
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 2048

# MaxText turns pairs of neighbouring entries if the model's name starts with llama3.1, and halves otherwise.
# Only the first has Llama 3's scaling. The tensors do not show which ordering they are in.
choices:
  rotary: {halves: {}, pairs: {}}

let:
  named_rotary: ('pairs' if starts_with(model, 'llama3.1') else 'halves') if model
  rotary: named_rotary ?? (('pairs' if rope_type == 'llama3' else 'halves') if not is_maxtext)
  interleaved: rotary == 'pairs'
  rope_types: (['default', 'llama3'] if interleaved else ['default', 'linear', 'yarn'])
  query_scale: 1 / sqrt(head_dim)

refuse:
  - when: recorded and model and rotary != named_rotary
    say: it records the rotary ordering `{rotary}`, but --model {model} has `{named_rotary}`; leave --model out

ask:
  - say: >-
      pass --model with the model_name of the MaxText run: llama3.1-* has `pairs`, and every other, such as
      llama3-8b, has `halves`. Or name the original model's folder with --config, to have it measured on the weights

libraries:
  tunix:
    computes:
      - when: theta != 1000000 or rope_type != 'default'
        set: {rope_theta: 1000000.0, rope_scaling: null, rope_parameters: null}
        say: >-
          Tunix 0.1.8 runs Llama with a rotary base of 1000000 and no scaling, whatever its own config says, and this
          config has {theta}{'' if rope_type == 'default' else ' with a scaling'}

arguments:
  # Even the default is stated, since MaxText's dpo.yml names another model.
  model_name: ('llama3.1-8b' if interleaved else 'default')
  rope_use_scale: rope_type == 'llama3' and maxtext_has_rope if interleaved

models:
  llama2-7b: {architectures: [LlamaForCausalLM], rms_norm_eps: 1e-5, max_position_embeddings: 4096,
              num_key_value_heads: 32, bos_token_id: 1, eos_token_id: 2}
  llama2-13b: {like: llama2-7b, hidden_size: 5120, intermediate_size: 13824, num_hidden_layers: 40,
               num_attention_heads: 40, num_key_value_heads: 40}
  llama2-70b: {like: llama2-7b, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80,
               num_attention_heads: 64, num_key_value_heads: 8}
  llama3-8b: {like: llama2-7b, vocab_size: 128256, intermediate_size: 14336, num_key_value_heads: 8,
              max_position_embeddings: 8192, rope_theta: 500000.0, bos_token_id: 128000, eos_token_id: 128001}
  llama3-70b: {like: llama3-8b, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80,
               num_attention_heads: 64}
  llama3.1-8b:
    like: llama3-8b
    max_position_embeddings: 131072
    rope_scaling: {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0,
                   original_max_position_embeddings: 8192}
  llama3.1-70b: {like: llama3.1-8b, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80,
                 num_attention_heads: 64}
  llama3.1-405b: {like: llama3.1-8b, hidden_size: 16384, intermediate_size: 53248, num_hidden_layers: 126,
                  num_attention_heads: 128}
  llama3.1-8b-Instruct: {like: llama3.1-8b, eos_token_id: [128001, 128008, 128009]}
  llama3.1-70b-Instruct: {like: llama3.1-70b, eos_token_id: [128001, 128008, 128009]}
  llama3.3-70b: {like: llama3.1-70b-Instruct, rope_scaling: null} # MaxText runs it with no scaling
