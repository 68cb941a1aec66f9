# Pools the keys of `ratio` tokens into one of `width`. Include it in a group that names the module on both sides.
version: 1
tensors:
  - {hf: kv_proj.weight, maxtext: kv_proj/kernel, axes: (pools width) embed -> embed (pools width)}
  - {hf: gate_proj.weight, maxtext: gate_proj/kernel, axes: (pools width) embed -> embed (pools width)}
  - {hf: kv_norm.weight, maxtext: kv_norm/scale, axes: width}
  - {hf: position_bias, maxtext: position_bias, axes: ratio (pools width), dtype: float32}
