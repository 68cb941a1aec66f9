# The rotary embedding, as transformers 4 (rope_scaling, rope_theta) and 5 (rope_parameters) spell it.
# Where layers differ, `rope` is that of the global ones, and `local_rope` that of those with a window.
version: 1

defaults:
  rope_theta: 10000.0

let:
  saved_rope: config.rope_parameters.full_attention ?? config.rope_parameters
  rope: config.rope_scaling or saved_rope
  # Older configs call LongRoPE `su` or `yarn`.
  rope_type: ('longrope' if rope.long_factor else rope.rope_type ?? rope.type ?? 'default')
  rope_types: ['default', 'linear', 'yarn'] # those that MaxText has for the family
  theta: rope.rope_theta ?? saved_rope.rope_theta ?? config.rope_theta
  rotated_share: rope.partial_rotary_factor ?? config.partial_rotary_factor ?? 1
  rotates_part: false # whether the family heeds that share
  maxtext_rotates_part: false
  original_length: config.original_max_position_embeddings ?? rope.original_max_position_embeddings ??
    config.max_position_embeddings
  rope_factor: rope.factor ?? config.max_position_embeddings / original_length
  yarn_gain: 1 + 0.1 * log(max(rope_factor, 1))
  # What transformers multiplies cos and sin by. MaxText has 1 and yarn_gain.
  attention_factor: rope.attention_factor ??
    ((1 + (yarn_gain - 1) * rope.mscale) / (1 + (yarn_gain - 1) * rope.mscale_all_dim)
    if rope.mscale and rope.mscale_all_dim else yarn_gain)
  truncates: (config.rope_scaling or config.rope_parameters).truncate ?? true

  has_local_rope: local_rope != null
  local_rope: config.rope_parameters.sliding_attention
  local_type: local_rope.rope_type ?? local_rope.type ?? 'default'
  local_theta: local_rope.rope_theta ?? config.rope_theta
  local_share: local_rope.partial_rotary_factor if local_type == 'proportional'
  local_length: local_rope.original_max_position_embeddings ?? config.max_position_embeddings
  is_local: has_local_rope and window

  # MaxText has whole numbers for the base and for YaRN, and one set of numbers for Llama 3's scaling.
  maxtext_has_scaling: (not (rope_factor % 1 or (rope.beta_fast or 0) % 1 or (rope.beta_slow or 0) % 1) and
    min(abs(attention_factor - 1), abs(attention_factor - yarn_gain)) < 1e-6 if rope_type == 'yarn'
    else [rope.factor, rope.low_freq_factor, rope.high_freq_factor, original_length] == [8, 1, 4, 8192]
    if rope_type == 'llama3'
    else rope_type != 'proportional' or (rope.factor ?? 1) == 1)
  maxtext_has_rope: rope_type in rope_types and maxtext_has_scaling and not theta % 1 and
    (rotated_share == 1 or maxtext_rotates_part or not rotates_part)
  maxtext_has_local_rope: ([local_type, rope_type] == ['default', 'default'] or
    local_rope == rope and local_theta == theta)
  yarn: rope_type == 'yarn' and maxtext_has_rope
  launcher_types: ['default', 'linear', 'llama3', 'yarn', 'proportional', 'dynamic']
  launcher_rope: not maxtext_has_rope and rope_type in launcher_types
  launcher_local_rope: has_local_rope and local_type in launcher_types and
    (not maxtext_has_rope or not maxtext_has_local_rope or local_theta % 1)

  written_theta: written.rope_theta
  written_rope: written.rope_parameters.full_attention ?? written.rope_parameters
  written_type: written_rope.rope_type ?? written_rope.type ?? 'default'

ambiguous:
  - when: config.rope_scaling and written_type != 'default' and
      [written_type, written_rope.factor, written_rope.original_max_position_embeddings ?? original_length] !=
      [rope_type, rope.factor, original_length]
    say: rope_scaling and rope_parameters give different scalings
  # Given both, transformers drops the whole of rope_parameters.
  - when: config.rope_scaling and written_rope.rope_theta != null and
      written_rope.rope_theta != (rope.rope_theta ?? config.rope_theta)
    say: >-
      rope_parameters has a rope_theta of {written_rope.rope_theta}, but with rope_scaling beside it the base
      is {rope.rope_theta ?? config.rope_theta}
  - when: written_theta != null and (config.rope_scaling or written_rope) and written_theta != theta
    say: >-
      rope_theta is {written_theta}, which transformers 4 reads, and
      {'rope_scaling' if config.rope_scaling else 'rope_parameters'} has {theta}, which transformers 5 reads
  - when: rope.rope_type != null and rope.type != null and rope.rope_type != rope.type
    say: the rotary scaling has the type {rope.type} and the rope_type {rope.rope_type}
  - when: (written.partial_rotary_factor ?? rotated_share) != rotated_share
    say: partial_rotary_factor is {written.partial_rotary_factor}, and in rope_parameters it is {rotated_share}
  - when: rope_type in ['yarn', 'llama3'] and
      (rope.original_max_position_embeddings ?? original_length) != original_length
    say: >-
      original_max_position_embeddings is {original_length}, and in the rotary scaling it is
      {rope.original_max_position_embeddings}
  - when: has_local_rope and (written.rope_parameters.rope_type or written.rope_parameters.rope_theta)
    say: >-
      rope_parameters is not split into full_attention and sliding_attention, so transformers ignores it for
      rope_scaling and rope_theta
  - when: has_local_rope and config.rope_scaling.type and not config.rope_scaling.rope_type
    say: rope_scaling has a type, which transformers 5 ignores in this family, and no rope_type

inexact:
  - when: not rope_type in launcher_types
    say: neither MaxText nor the launcher has the rope_type {rope_type}
  - when: has_local_rope and not local_type in launcher_types
    say: neither MaxText nor the launcher has the rope_type {local_type}
  - when: rotated_share != 1 and not rotates_part
    say: this family turns whole heads, and the config has a partial_rotary_factor of {rotated_share}

arguments:
  rope_max_timescale: round(theta)
  local_rope_max_timescale: round(local_theta) if has_local_rope and local_theta != theta
  rope_type: ('yarn' if yarn)
  rope_linear_scaling_factor: rope.factor if rope_type == 'linear' and maxtext_has_rope
  rope_factor: max(round(rope_factor), 1) if yarn
  original_max_position_embeddings: original_length if yarn
  max_position_embeddings: max(config.max_position_embeddings, round(original_length * rope_factor)) if yarn
  beta_fast: round(rope.beta_fast or 32) if yarn
  beta_slow: round(rope.beta_slow or 1) if yarn
  rope_truncate: truncates if yarn
  rope_interleave: false if yarn
  rope_attention_scaling: abs(attention_factor - yarn_gain) < abs(attention_factor - 1) if yarn

  tensorferry.rope.rope_type: rope_type if launcher_rope
  tensorferry.rope.rope_theta: theta if launcher_rope and theta % 1
  tensorferry.rope.factor: (rope_factor if rope_type == 'yarn' else rope.factor) if launcher_rope
  tensorferry.rope.low_freq_factor: rope.low_freq_factor if launcher_rope
  tensorferry.rope.high_freq_factor: rope.high_freq_factor if launcher_rope
  tensorferry.rope.original_max_position_embeddings: (config.max_position_embeddings if rope_type == 'dynamic'
    else original_length if rope_type in ['llama3', 'yarn']) if launcher_rope
  tensorferry.rope.beta_fast: (rope.beta_fast or null) if launcher_rope
  tensorferry.rope.beta_slow: (rope.beta_slow or null) if launcher_rope
  tensorferry.rope.attention_factor: attention_factor if launcher_rope and rope_type == 'yarn'
  tensorferry.rope.truncate: false if launcher_rope and not truncates
  tensorferry.rope.partial_rotary_factor: rotated_share if launcher_rope and rotates_part and rotated_share != 1

  tensorferry.local_rope.rope_type: local_type if launcher_local_rope
  tensorferry.local_rope.rope_theta: local_theta if launcher_local_rope and local_theta % 1
  tensorferry.local_rope.factor: (local_rope.factor ??
    (config.max_position_embeddings / local_length if local_type == 'yarn')) if launcher_local_rope
  tensorferry.local_rope.low_freq_factor: local_rope.low_freq_factor if launcher_local_rope
  tensorferry.local_rope.high_freq_factor: local_rope.high_freq_factor if launcher_local_rope
  tensorferry.local_rope.original_max_position_embeddings: (config.max_position_embeddings
    if local_type == 'dynamic' else local_length if local_type in ['llama3', 'yarn']) if launcher_local_rope
  tensorferry.local_rope.beta_fast: (local_rope.beta_fast or null) if launcher_local_rope
  tensorferry.local_rope.beta_slow: (local_rope.beta_slow or null) if launcher_local_rope
  tensorferry.local_rope.attention_factor: local_rope.attention_factor if launcher_local_rope
  tensorferry.local_rope.mscale: local_rope.mscale if launcher_local_rope
  tensorferry.local_rope.mscale_all_dim: local_rope.mscale_all_dim if launcher_local_rope
  tensorferry.local_rope.partial_rotary_factor: local_share if launcher_local_rope

forward:
  rope: local_rope if is_local else rope
  rope_theta: local_theta if is_local else theta
  rope_length: config.max_position_embeddings
  rope_original_length: local_length if is_local else original_length
  rope_truncate: truncates
  rotated_share: local_share if is_local else rotated_share if rotates_part
