# A tower's attention, with biases. Include it in a group that names the module, and gives `heads` and `head`.
version: 1

let:
  tower_out_name: 'o_proj'

tensors:
  - {hf: q_proj.weight, maxtext: query/kernel, axes: (heads head) width -> width heads head}
  - {hf: k_proj.weight, maxtext: key/kernel, axes: (heads head) width -> width heads head}
  - {hf: v_proj.weight, maxtext: value/kernel, axes: (heads head) width -> width heads head}
  - {hf: "{tower_out_name}.weight", maxtext: out/kernel, axes: width (heads head) -> heads head width}
  - {hf: q_proj.bias, maxtext: query/bias, axes: (heads head) -> heads head}
  - {hf: k_proj.bias, maxtext: key/bias, axes: (heads head) -> heads head}
  - {hf: v_proj.bias, maxtext: value/bias, axes: (heads head) -> heads head}
  - {hf: "{tower_out_name}.bias", maxtext: out/bias, axes: width}
