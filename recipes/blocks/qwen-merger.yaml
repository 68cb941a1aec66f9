# The MLP that makes one token of neighbouring patches. Include it in a group that gives the size `normed`.
version: 1
tensors:
  - {hf: norm.weight, maxtext: ln_q/scale, axes: normed}
  - {hf: norm.bias, maxtext: ln_q/bias, axes: normed}
  - {hf: linear_fc1.weight, maxtext: mlp_0/kernel, axes: inner merged -> merged inner}
  - {hf: linear_fc1.bias, maxtext: mlp_0/bias, axes: inner}
  - {hf: linear_fc2.weight, maxtext: mlp_2/kernel, axes: tower_out inner -> inner tower_out}
  - {hf: linear_fc2.bias, maxtext: mlp_2/bias, axes: tower_out}

let:
  inner: merged
