# Grouped-query attention in an m3 model. Include it in a group that names the module on both sides.
version: 1

let:
  queries: heads * head_dim
  keys: kv_heads * head_dim
  outputs: heads * head_dim
  output_scale: 1

tensors:
  - {hf: q_proj.weight, maxtext: q_proj/kernel, axes: queries embed -> embed queries, scale: query_scale}
  - {hf: k_proj.weight, maxtext: k_proj/kernel, axes: keys embed -> embed keys}
  - {hf: v_proj.weight, maxtext: v_proj/kernel, axes: keys embed -> embed keys}
  - {hf: o_proj.weight, maxtext: o_proj/kernel, axes: embed outputs -> outputs embed, scale: output_scale}
  - when: qkv_bias
    tensors:
      - {hf: q_proj.bias, maxtext: q_proj/bias, axes: queries, scale: query_scale}
      - {hf: k_proj.bias, maxtext: k_proj/bias, axes: keys}
      - {hf: v_proj.bias, maxtext: v_proj/bias, axes: keys}
      - {hf: o_proj.bias, maxtext: o_proj/bias, axes: embed, scale: output_scale}
