# The layer patterns of MaxText's models. A recipe names one as its `scheme`, or states its own in the same words, which
# docs/recipes.md explains. A tree with no config is tried against these. Only this file has:
#   older          a site that is read, and never written
#   needs          the same, for a site that MaxText loads only with this argument
#   marks          keys that show a tree with no `decoder` to be MaxText's
#   adapter_marks  the same, if all the weights below them are LoRA factors
schemes:
  uniform:
    scanned:
      - {at: layers, stacks: [layer]}
    unscanned:
      - {at: "layers_{layer}"}
      - {at: "layers/layers/{layer}", needs: use_m3_model=true}
  groups:
    scanned:
      - {at: dense_layers, holds: leading, stacks: [position]}
      - {at: moe_layers, holds: blocks, stacks: [block]}
    unscanned:
      - {at: "dense_layers_{position}", holds: leading}
      - {at: "moe_layers_{block}", holds: blocks}
  cycle:
    scanned:
      - {at: "layers/layers_{position}", holds: blocks, stacks: [block]}
      - {at: "layers_remainder/layers_{position}", holds: trailing}
  halves:
    cycle: 2
    scanned:
      - {at: "layers/*_local", holds: local, stacks: [block]}
      - {at: "layers/*_global", holds: global, stacks: [block]}
    unscanned:
      - {at: "layers_{block}/*_local", holds: local}
      - {at: "layers_{block}/*_global", holds: global}
  blocks:
    cycle: 6
    scanned:
      - {at: scanned_blocks/local_layers, holds: local, stacks: [block, position]}
      - {at: scanned_blocks/global_layer, holds: global, stacks: [block]}
      - {at: layers_remainder/local_layers, holds: trailing, stacks: [position]}
      - {older: true, at: "scanned_blocks/layers_{position}", holds: blocks, stacks: [block]}
      - {older: true, at: "layers/layers_{position}", holds: blocks, stacks: [block]}
      - {older: true, at: layers/local_layers, holds: local, stacks: [block, position]}
      - {older: true, at: layers/global_layer, holds: global, stacks: [block]}
      - {older: true, at: "layers_remainder/layers_{position}", holds: trailing}
  hybrid:
    cycle: 4
    scanned:
      - {at: layers/local_layers, holds: local, stacks: [block, position]}
      - {at: layers/global_layer, holds: global, stacks: [block]}
      - {at: layers_remainder/local_layers, holds: trailing, stacks: [position]}
      - {older: true, at: "layers/layers_{position}", holds: blocks, stacks: [block]}
  unrolled:
    scanned:
      - {at: "layers_{layer}", holds: outside}
      - {at: "scanned_blocks/layers_{position}", holds: blocks, stacks: [block]}
  segments:
    scanned:
      - {at: "segments_{segment}/layers_{position}", holds: blocks, stacks: [block]}
  m3_cycles:
    axis: 0
    cycle: 4
    lifted: {ple: 1}
    scanned:
      - {at: "cycles/gdn_{position}", holds: local, stacks: [block]}
      - {at: "cycles/qsa_{position}", holds: global, stacks: [block]}
  m3_stack:
    root: ''
    axis: 0
    marks: [layers/block_sparse_moe/router/weight]
    adapter_marks: [layers/self_attn]
    scanned:
      - {at: layers, stacks: [layer]}
    unscanned: []
  m3_slots:
    root: ''
    axis: 0
    cycle: 4
    marks: [prefix_layers/0/attn_hc]
    adapter_marks: [prefix_layers, super_block, suffix_layers]
    scanned:
      - {at: "prefix_layers/{position}", holds: leading}
      - {at: "super_block/slot_{position}", holds: blocks, stacks: [block]}
      - {at: "suffix_layers/{position}", holds: trailing}
    unscanned: []

# What the classifier of paths knows of MaxText's modules.
modules:
  roots: [decoder, token_embedder, vision_encoder, audio_encoder, mtp_block] # a key below these is the model's own
  tower: vision_encoder
  routers: [DeepSeekMoeBlock_0, MoeBlock_0, routed_experts] # their `gate/bias` is not trained by gradients
  router_biases: MoEBiasVar # the collection that MaxText loads those biases from
  tables: {tid2eid: Tid2EidVar, e_score_correction_bias: params} # other such weights, by their last key, and their collections

# Keys that faulty decoders wrote. `layers/0` and `layers.0` are read as `layers_0` too.
spellings: {dense_layer: dense_layers, moe_layer: moe_layers}

# How a tree tells its scheme with no config: the first entry whose keys all occur inside its layers.
# An entry with no scheme is a model that resembles a later one, and needs its config to be scanned.
markers:
  - {keys: [per_layer_input_gate]} # Gemma 4 E2B and E4B
  - {keys: [mhc_attention]} # DeepSeek V4 and its kin
  - {keys: [self_attention_res_proj]} # Kimi K3
  - {keys: [attn_hyper_connection], scheme: m3_cycles, whole_blocks: true} # Qwen3.8-Flash-Next
  - {keys: [DeepSeekMoeBlock_0], scheme: groups}
  - {keys: [layer_scalar], scheme: blocks}
  - {keys: [in_proj_qkvz], scheme: hybrid}
  - {keys: [GptOssAttention], scheme: cycle, cycle: 2, whole_blocks: true}
  - {keys: [Llama4MoEBlock_0], scheme: cycle, cycle: 4, whole_blocks: true}
  - {keys: [post_mlp_layer_norm], scheme: cycle, cycle: 4, whole_blocks: true} # OLMo 3
  - {keys: [pre_ffw_norm, query_norm], scheme: cycle, cycle: 6} # Gemma 3
  - {keys: [pre_self_attention_layer_norm, self_attention], scheme: uniform} # Llama, Mistral, Mixtral, Qwen
  - {keys: [mlp_layer_norm], scheme: uniform} # GPT-3

# A key under `decoder` that contains one of these words holds layers in a form that no scheme covers.
refused:
  pipeline: its layers are stacked by pipeline stage (it was saved with pipeline parallelism)
  engram: its layers are cut into runs around Engram layers
