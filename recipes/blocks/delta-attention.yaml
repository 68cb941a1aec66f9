# What the delta attentions of Kimi K3 and GLM-5.3 share: `delta_heads` heads of `delta_head`, which make `delta`.
# Include it in a group that names the module on both sides.
version: 1
tensors:
  - {hf: q_proj.weight, maxtext: q_proj/kernel, axes: delta embed -> embed delta}
  - {hf: k_proj.weight, maxtext: k_proj/kernel, axes: delta embed -> embed delta}
  - {hf: v_proj.weight, maxtext: v_proj/kernel, axes: delta embed -> embed delta}
  - {hf: b_proj.weight, maxtext: b_proj/kernel, axes: delta_heads embed -> embed delta_heads}
  - {hf: f_a_proj.weight, maxtext: f_a_proj/kernel, axes: delta_head embed -> embed delta_head}
  - {hf: f_b_proj.weight, maxtext: f_b_proj/kernel, axes: delta delta_head -> delta_head delta}
  - {hf: dt_bias, maxtext: dt_bias, axes: delta}
