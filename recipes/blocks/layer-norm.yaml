# A tower's LayerNorm. Include it in a group that names the module on both sides.
version: 1
tensors:
  - {hf: weight, maxtext: scale, axes: width}
  - {hf: bias, maxtext: bias, axes: width}
