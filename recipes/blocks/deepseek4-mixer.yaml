# Mixes the residual streams around a block. Include it in a group that names the module on both sides.
version: 1
tensors:
  - hf: fn
    maxtext: [pre_alpha, post_alpha, res_alpha]
    axes: (streams + streams + streams sources) all_streams
      -> all_streams streams, all_streams streams, all_streams (streams sources)
    gain: mhc_norm/scale
    dtype: float32
  - hf: base
    maxtext: [pre_beta, post_beta, res_beta]
    axes: (streams + streams + streams sources) -> streams, streams, streams sources
    dtype: float32
  - {hf: scale, maxtext: [pre_alpha_scale, post_alpha_scale, res_alpha_scale], axes: "(1 + 1 + 1) -> 1, 1, 1",
     dtype: float32}
