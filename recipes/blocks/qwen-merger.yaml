# The MLP that makes one token of neighbouring patches. Include it in a group that gives the size `normed`.
version: 1
tensors:
  - {hf: "{merger_norm}.weight", maxtext: ln_q/scale, axes: normed}
  - {hf: "{merger_norm}.bias", maxtext: ln_q/bias, axes: normed}
  - {hf: "{merger_in}.weight", maxtext: mlp_0/kernel, axes: inner merged -> merged inner}
  - {hf: "{merger_in}.bias", maxtext: mlp_0/bias, axes: inner}
  - {hf: "{merger_out}.weight", maxtext: mlp_2/kernel, axes: tower_out inner -> inner tower_out}
  - {hf: "{merger_out}.bias", maxtext: mlp_2/bias, axes: tower_out}

let:
  inner: merged
  merger_norm: 'norm'
  merger_in: 'linear_fc1'
  merger_out: 'linear_fc2'
