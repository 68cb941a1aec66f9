# The libraries whose own models have names in the recipes, and how each stores a model's tree. A recipe's rules give
# each weight a plain path, such as `layer_0/mlp/linear`. docs/recipes.md explains the keys.
#
# In `marks`, # is a number and * is any text within a key. A mark also stands for the LoRA factors of its weight.
tunix:
  title: Tunix
  marks: ["layers/#/attn/*_proj/w", "layers/#/attn/*_einsum/w"]
  # Other models have these names too, so they count only in a tree that has nothing but such factors.
  adapter_marks: ["layers/#/mlp/*_proj/kernel", "lm_head/w"]
  tower: [vision_encoder/*, embedder/mm_*]
  lists: [layers, blocks]
  item: model_params
  box: value

gemma:
  title: the gemma library
  marks: ["layer_#/attn/*_einsum/w", "layer_#/mlp/gating_einsum", "layer_#/mlp/linear",
          "stacked_layers/attention_type_#/attn/*_einsum/w"]
  tower: [vision_encoder/*, embedder/mm_*]
  # The published checkpoints have this flat form, which Tunix loads too.
  root: transformer
  joins_modules: true
  spellings:
    transformer/vision_encoder: SigLiPFromPatches_0
    mlp/gating_einsum: mlp/gating_einsum/w
    mlp/linear: mlp/linear/w
  stacks: {at: stacked_layers/attention_type_, of: layer_}
  # gm.nn.LoRA has no alpha: its scale is 1.
  own_factors:
    w_lora_: _LoRAEinsum_0/lora/
    gating_einsum_lora_: _LoRAEinsum_gating_einsum/lora/
    linear_lora_: _LoRAEinsum_linear/lora/
    kernel_lora_: lora/
