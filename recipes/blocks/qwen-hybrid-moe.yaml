# The routed experts of Qwen3-Next and Qwen3.5, and the gated shared one.
version: 1

defaults:
  hidden_size: 2048
  num_key_value_heads: 2
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512

let:
  mlp: expert_mlp

tensors:
  - hf: model.layers.{layer}.mlp
    maxtext: mlp
    tensors:
      - {hf: gate.weight, maxtext: routed_experts/gate/kernel, axes: experts embed -> embed experts}
      - {hf: experts, maxtext: routed_experts, include: blocks/experts}
      - {hf: shared_expert, maxtext: shared_expert, include: blocks/mlp}
      - {hf: shared_expert_gate.weight, maxtext: shared_expert_gate/kernel, axes: 1 embed -> embed 1}

refuse:
  - when: config.shared_expert_intermediate_size != expert_mlp
    say: MaxText's shared expert is as wide as the routed ones, and shared_expert_intermediate_size differs

forward:
  mlp: 'mlp/shared_expert'
  mlp_gate: 'mlp/shared_expert_gate'
  experts: 'mlp/routed_experts'
