# Routed experts, as one tensor each or fused. Include it in a group that names the list of experts in Hugging
# Face and the routed block in MaxText.
version: 1

let:
  experts: config.num_local_experts ?? config.num_experts
  expert_mlp: config.moe_intermediate_size
  gate_name: 'gate_proj'
  up_name: 'up_proj'
  down_name: 'down_proj'

indices:
  expert: experts

choices:
  expert_form: {separate: {}, fused: {}}

tensors:
  - when: expert_form == 'separate'
    hf: "{expert}"
    tensors:
      - {hf: "{gate_name}.weight", maxtext: wi_0, axes: experts expert_mlp embed -> experts embed expert_mlp}
      - {hf: "{up_name}.weight", maxtext: wi_1, axes: experts expert_mlp embed -> experts embed expert_mlp}
      - {hf: "{down_name}.weight", maxtext: wo, axes: experts embed expert_mlp -> experts expert_mlp embed}
  - when: expert_form == 'fused'
    tensors:
      - hf: gate_up_proj
        maxtext: [wi_0, wi_1]
        axes: experts (expert_mlp + expert_mlp) embed -> experts embed expert_mlp, experts embed expert_mlp
      - {hf: down_proj, maxtext: wo, axes: experts embed expert_mlp -> experts expert_mlp embed}

arguments:
  num_experts: experts
  num_experts_per_tok: config.num_experts_per_tok
  base_moe_mlp_dim: expert_mlp

forward:
  routing: 'softmax'
  experts_per_token: config.num_experts_per_tok
  renormalize: true
