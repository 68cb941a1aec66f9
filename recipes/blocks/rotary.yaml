# The rotary embedding, as transformers 4 (rope_scaling, rope_theta) and 5 (rope_parameters) spell it.
# Where layers differ, `rope` is that of the global ones.
version: 1

defaults:
  rope_theta: 10000.0

let:
  saved_rope: config.rope_parameters.full_attention ?? config.rope_parameters
  rope: config.rope_scaling or saved_rope
  rope_type: rope.rope_type ?? rope.type ?? 'default'
  rope_types: ['default', 'linear', 'yarn'] # those that MaxText has for the family
  theta: rope.rope_theta ?? saved_rope.rope_theta ?? config.rope_theta
  local_rope: config.rope_parameters.sliding_attention
  rotated_share: rope.partial_rotary_factor ?? config.partial_rotary_factor ?? 1
  rotates_part: false # whether MaxText can, for the family
  original_length: config.original_max_position_embeddings ?? rope.original_max_position_embeddings ??
    config.max_position_embeddings
  rope_factor: rope.factor ?? config.max_position_embeddings / original_length
  yarn: rope_type == 'yarn' and 'yarn' in rope_types
  yarn_gain: 1 + 0.1 * log(max(rope_factor, 1))
  # What transformers multiplies cos and sin by. MaxText has 1 and yarn_gain.
  attention_factor: rope.attention_factor ??
    ((1 + (yarn_gain - 1) * rope.mscale) / (1 + (yarn_gain - 1) * rope.mscale_all_dim)
    if rope.mscale and rope.mscale_all_dim else yarn_gain)
  truncates: (config.rope_scaling or config.rope_parameters).truncate ?? true

warnings:
  - when: not rope_type in rope_types
    say: no MaxText argument gives the rope_type {rope_type} to this model, so the logits will differ
  - when: rope_type == 'llama3' and 'llama3' in rope_types and
      [rope.factor, rope.low_freq_factor, rope.high_freq_factor, original_length] != [8, 1, 4, 8192]
    say: >-
      MaxText's Llama 3 rotary scaling is fixed at factor 8, low 1, high 4 and length 8192, and no argument gives
      this config's {rope.factor}, {rope.low_freq_factor}, {rope.high_freq_factor} and {original_length}: the
      logits will differ, more so at later positions
  - when: rotated_share != 1 and not rotates_part
    say: no MaxText argument gives a partial_rotary_factor to this model, so the logits will differ
  - when: theta % 1 or (local_rope.rope_theta ?? 0) % 1 or
      yarn and (rope_factor % 1 or (rope.beta_fast or 0) % 1 or (rope.beta_slow or 0) % 1)
    say: MaxText takes whole numbers for rope_theta and YaRN's factor and betas, so the arguments round them
  - when: yarn and min(abs(attention_factor - 1), abs(attention_factor - yarn_gain)) > 1e-6
    say: no MaxText argument gives YaRN the attention factor {attention_factor}, so the logits will differ

arguments:
  rope_max_timescale: round(theta)
  rope_type: ('yarn' if yarn)
  rope_linear_scaling_factor: rope.factor if rope_type == 'linear' and 'linear' in rope_types
  rope_factor: max(round(rope_factor), 1) if yarn
  original_max_position_embeddings: original_length if yarn
  max_position_embeddings: max(config.max_position_embeddings, round(original_length * rope_factor)) if yarn
  beta_fast: round(rope.beta_fast or 32) if yarn
  beta_slow: round(rope.beta_slow or 1) if yarn
  rope_truncate: truncates if yarn
  rope_interleave: false if yarn
  rope_attention_scaling: abs(attention_factor - yarn_gain) < abs(attention_factor - 1) if yarn

forward:
  rope: rope
  rope_theta: theta
  rope_length: config.max_position_embeddings
  rope_original_length: original_length
  rope_truncate: truncates
  rotated_share: rotated_share if rotates_part
