# A gated MLP. Include it in a group that names the module on both sides.
version: 1
tensors:
  - {hf: gate_proj.weight, maxtext: wi_0/kernel, axes: mlp embed -> embed mlp}
  - {hf: up_proj.weight, maxtext: wi_1/kernel, axes: mlp embed -> embed mlp}
  - {hf: down_proj.weight, maxtext: wo/kernel, axes: embed mlp -> mlp embed}
