# What Tunix's dense Qwen3 and its mixture of experts share.
version: 1
include: [blocks/tunix]

libraries:
  tunix:
    computes:
      - when: rope_type != 'default'
        set: {rope_theta: theta, rope_scaling: null, rope_parameters: null}
        say: Tunix has no rotary scaling in this family, and the config has {rope_type}
