# DSpark's draft layers, which a DeepSeek V4 or 4.1 may have in place of a prediction layer. The recipe defines
# `draft_layers`.
version: 1

let:
  has_drafts: not predictions and shape('mtp.*')
  is_dspark: has_drafts and config.dspark_block_size and config.dspark_target_layer_ids
  last_draft: 'mtp.{draft_layers - 1}'
  markov_rank: config.dspark_markov_rank ?? 256
  draft_experts: config.dspark_n_routed_experts or experts

rest:
  - when: is_dspark
    tensors:
      - {hf: mtp.0.main_proj, weight: [embed, embed * len(config.dspark_target_layer_ids)]}
      - {hf: [mtp.0.main_norm, "{last_draft}.norm"], weight: [embed]}
      - {hf: "{last_draft}.confidence_head.proj", weight: [1, embed + markov_rank]}
      - let: {coefficients: streams * (2 + streams)}
        for: {number: draft_layers}
        hf: mtp.{number}
        tensors:
          - {hf: [attn_norm, ffn_norm], weight: [embed]}
          - {hf: [hc_attn_fn, hc_ffn_fn], shape: [coefficients, all_streams]}
          - {hf: [hc_attn_base, hc_ffn_base], shape: [coefficients]}
          - {hf: [hc_attn_scale, hc_ffn_scale], shape: [3]}
          - {hf: attn.wq_a, weight: [q_rank, embed]}
          - {hf: attn.q_norm, weight: [q_rank]}
          - {hf: attn.wq_b, weight: [heads * head_dim, q_rank]}
          - {hf: attn.wkv, weight: [head_dim, embed]}
          - {hf: attn.kv_norm, weight: [head_dim]}
          - {hf: attn.attn_sink, shape: [heads]}
          - {hf: attn.wo_a, weight: [groups * group_out, group_in]}
          - {hf: attn.wo_b, weight: [embed, groups * group_out]}
          - {hf: ffn.gate, weight: [draft_experts, embed], bias: true}
          - {when: outer.vision_config, hf: ffn.gate.bias_vl, shape: [draft_experts]}
          - hf: ffn.shared_experts
            tensors: &mlp
              - {hf: [w1, w3], weight: [expert_mlp, embed]}
              - {hf: w2, weight: [embed, expert_mlp]}
          - {for: {each: draft_experts}, hf: "ffn.experts.{each}", tensors: *mlp}
  # Without DSpark in the config, such a layer is a prediction layer that lacks the tensor which marks it.
  - {when: has_drafts and not is_dspark and not shape('mtp.0.main_proj.weight'), hf: mtp.0.enorm, weight: [embed]}

leave_out:
  - when: not predictions
    hf: mtp.*
    say: DSpark's draft layers, which MaxText has no place for

export:
  - when: config.dspark_block_size and not predictions and not complete
    set: {dspark_block_size: 0}
    say: config.json now turns DSpark off, since the checkpoint has no draft layers
