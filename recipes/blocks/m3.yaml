# What the models of MaxText's m3 code share. They keep most of Hugging Face's names, and their heads stay flat.
# The launcher's arguments do not reach them.
version: 1
include: [blocks/decoder]

let:
  embedding_path: 'embed_tokens/embedding'
  norm_path: 'norm/weight'
  head_path: 'lm_head/kernel'
  rope_types: ['default']
  launcher_types: ['default']
  launcher_rope: false

inexact:
  - when: not activation in ['silu', 'swish']
    say: this family has SiLU, not {activation}
  - when: theta % 1
    say: its rotary embedding has a whole number for a base, and the config has {theta}

arguments:
  mlp_activations: null
  normalize_embedding_logits: null
