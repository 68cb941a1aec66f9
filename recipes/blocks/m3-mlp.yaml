# A gated MLP in an m3 model. Include it in a group that names the module on both sides.
version: 1
tensors:
  - {hf: gate_proj.weight, maxtext: gate_proj/kernel, axes: mlp embed -> embed mlp}
  - {hf: up_proj.weight, maxtext: up_proj/kernel, axes: mlp embed -> embed mlp}
  - {hf: down_proj.weight, maxtext: down_proj/kernel, axes: embed mlp -> mlp embed}
