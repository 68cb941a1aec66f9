# Joins the residual streams into one. Include it in a group that names the module on both sides.
version: 1
tensors:
  - {hf: hc_fn, maxtext: hc_fn, axes: streams all_streams -> all_streams streams, dtype: float32}
  - {hf: hc_base, maxtext: hc_base, axes: streams, dtype: float32}
  - {hf: hc_scale, maxtext: hc_scale, axes: "1", dtype: float32}
