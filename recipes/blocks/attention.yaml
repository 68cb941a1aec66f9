# Grouped-query attention. Include it in a group that names the module on both sides.
version: 1

let:
  half: head_dim / 2
  has_key: true
  has_value: true
  out_bias: qkv_bias
  head_norms: false

tensors:
  - when: not interleaved
    tensors:
      - hf: q_proj.weight
        maxtext: query/kernel
        axes: (heads head_dim) embed -> embed heads head_dim
        scale: query_scale
      - when: has_key
        hf: k_proj.weight
        maxtext: key/kernel
        axes: (kv_heads head_dim) embed -> embed kv_heads head_dim
  - when: interleaved
    tensors:
      - hf: q_proj.weight
        maxtext: query/kernel
        axes: (heads 2 half) embed -> embed heads (half 2)
        scale: query_scale
      - {hf: k_proj.weight, maxtext: key/kernel, axes: (kv_heads 2 half) embed -> embed kv_heads (half 2)}
  - when: has_value
    hf: v_proj.weight
    maxtext: value/kernel
    axes: (kv_heads head_dim) embed -> embed kv_heads head_dim
  - {hf: o_proj.weight, maxtext: out/kernel, axes: embed (heads head_dim) -> heads head_dim embed}
  - when: qkv_bias
    tensors:
      - {hf: q_proj.bias, maxtext: query/bias, axes: (heads head_dim) -> heads head_dim, scale: query_scale}
      - {hf: k_proj.bias, maxtext: key/bias, axes: (kv_heads head_dim) -> kv_heads head_dim}
      - {hf: v_proj.bias, maxtext: value/bias, axes: (kv_heads head_dim) -> kv_heads head_dim}
  - {when: out_bias, hf: o_proj.bias, maxtext: out/bias, axes: embed}
  - when: head_norms
    tensors:
      - {hf: q_norm.weight, maxtext: query_norm/scale, axes: head_dim, offset: norm_offset}
      - {when: has_key, hf: k_norm.weight, maxtext: key_norm/scale, axes: head_dim, offset: norm_offset}
