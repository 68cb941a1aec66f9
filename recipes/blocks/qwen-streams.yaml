# The low-rank mixer that reads Qwen3.8-Flash-Next's residual streams. Include it in a group that names the module.
version: 1
tensors:
  - {hf: hc_norm.weight, maxtext: hc_norm/scale, axes: wide}
  - {hf: input_mix_weight_down.weight, maxtext: input_mix_weight_down/kernel, axes: rank wide -> wide rank}
  - {hf: input_mix_weight_up.weight, maxtext: input_mix_weight_up/kernel, axes: wide rank -> rank wide}
