version: 1
name: mine
model_types: [mine]
include: [blocks/decoder, blocks/norms]
let:
  shrink: 1 / sqrt(head_dim)
tensors:
  - hf: model.layers.{layer}
    tensors:
      - hf: self_attn.q_proj.weight
        maxtext: self_attention/query/kernel
        axes: (heads head_dim) embed -> embed heads head_dim
        scale: shrink
      - hf: self_attn.kv_proj.weight
        maxtext: [self_attention/key/kernel, self_attention/value/kernel]
        axes: (kv_heads head_dim + kv_heads head_dim) embed
          -> embed kv_heads head_dim, embed kv_heads head_dim
      - hf: self_attn.o_proj.weight
        maxtext: self_attention/out/kernel
        axes: embed (heads head_dim) -> heads head_dim embed
      - {hf: mlp, maxtext: mlp, include: blocks/mlp}
arguments:
  decoder_block: 'llama2'
