# Routed experts in an m3 model, from one tensor each or fused. Include it in a group that names them on both sides.
version: 1

let:
  expert_mlp: config.moe_intermediate_size

indices:
  expert: experts

choices:
  expert_form: {separate: {}, fused: {}}

tensors:
  - when: expert_form == 'separate'
    hf: "{expert}"
    tensors:
      - hf: [gate_proj.weight, up_proj.weight]
        maxtext: gate_up_proj
        axes: experts expert_mlp embed, experts expert_mlp embed -> experts embed (1 + 1) expert_mlp
      - {hf: down_proj.weight, maxtext: down_proj, axes: experts embed expert_mlp -> experts expert_mlp embed}
  - when: expert_form == 'fused'
    tensors:
      - {hf: gate_up_proj, maxtext: gate_up_proj, axes: experts (2 expert_mlp) embed -> experts embed 2 expert_mlp}
      - {hf: down_proj, maxtext: down_proj, axes: experts embed expert_mlp -> experts expert_mlp embed}

arguments:
  num_experts: experts
  num_experts_per_tok: config.num_experts_per_tok
  base_moe_mlp_dim: expert_mlp
  norm_topk_prob: config.norm_topk_prob
