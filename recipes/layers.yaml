# Where MaxText keeps the layers under `decoder`. docs/layouts.md shows each scheme.
#
# A site is one place in the tree:
#   at      its keys. `#` is a number, and a last key such as `*_local` is a suffix on the layer's modules
#   holds   all | dense | moe | blocks (whole ones) | local (all but a block's last) | global | remainder
#   number  what `#` counts: `block`, or `position` within a block. Without a cycle, each layer is a block
#   stacks  the layer axes, outermost first
# `unscanned` is `layers_#` unless it is given. `older` sites are scanned ones that are read, never written.
schemes:
  uniform:
    scanned:
      - {at: layers, holds: all, stacks: [block]}
  groups:
    unscanned:
      - {at: "dense_layers_#", holds: dense, number: block}
      - {at: "moe_layers_#", holds: moe, number: block}
    scanned:
      - {at: dense_layers, holds: dense, stacks: [block]}
      - {at: moe_layers, holds: moe, stacks: [block]}
  cycle:
    scanned:
      - {at: "layers/layers_#", holds: blocks, number: position, stacks: [block]}
      - {at: "layers_remainder/layers_#", holds: remainder, number: position}
  halves:
    cycle: 2
    unscanned:
      - {at: "layers_#/*_local", holds: local, number: block}
      - {at: "layers_#/*_global", holds: global, number: block}
    scanned:
      - {at: "layers/*_local", holds: local, stacks: [block]}
      - {at: "layers/*_global", holds: global, stacks: [block]}
  blocks:
    cycle: 6
    scanned:
      - {at: scanned_blocks/local_layers, holds: local, stacks: [block, position]}
      - {at: scanned_blocks/global_layer, holds: global, stacks: [block]}
      - {at: layers_remainder/local_layers, holds: remainder, stacks: [position]}
    older:
      - {at: "scanned_blocks/layers_#", holds: blocks, number: position, stacks: [block]}
      - {at: "layers/layers_#", holds: blocks, number: position, stacks: [block]}
      - {at: layers/local_layers, holds: local, stacks: [block, position]}
      - {at: layers/global_layer, holds: global, stacks: [block]}
      - {at: "layers_remainder/layers_#", holds: remainder, number: position}
  hybrid:
    cycle: 4
    scanned:
      - {at: layers/local_layers, holds: local, stacks: [block, position]}
      - {at: layers/global_layer, holds: global, stacks: [block]}
      - {at: layers_remainder/local_layers, holds: remainder, stacks: [position]}
    older:
      - {at: "layers/layers_#", holds: blocks, number: position, stacks: [block]}

# What the classifier of paths knows of MaxText's modules.
modules:
  roots: [decoder, token_embedder, vision_encoder, audio_encoder, mtp_block] # a key below these is the model's own
  tower: vision_encoder
  routers: [DeepSeekMoeBlock_0] # their `gate/bias` is not trained by gradients
  router_biases: MoEBiasVar # the collection that MaxText loads those biases from

# Keys that faulty decoders wrote. `layers/0` and `layers.0` are read as `layers_0` too.
spellings: {dense_layer: dense_layers, moe_layer: moe_layers}

# How a tree tells its scheme with no config: the first entry whose keys all occur inside its layers.
# An entry with no scheme is a model that resembles a later one, and is none of these.
markers:
  - {keys: [per_layer_input_gate]} # Gemma 4 E2B and E4B
  - {keys: [mhc_attention]} # DeepSeek V4 and its kin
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
  segments_: its layers are stacked in segments (DeepSeek V4.1)
