# Gemma 3's SigLIP tower and its projector. The tower's layers are never stacked.
version: 1

let:
  vision: outer.vision_config
  width: vision.hidden_size ?? 768
  tower_mlp: vision.intermediate_size ?? 3072
  tower_layers: vision.num_hidden_layers ?? 12
  tower_heads: vision.num_attention_heads ?? 12
  tower_head: width / tower_heads
  colours: vision.num_channels ?? 3
  image: vision.image_size ?? 224
  patch_height: vision.patch_size ?? 16
  patch_width: patch_height
  tower_out_name: 'out_proj'
  patches: (image // patch_height) * (image // patch_width)

indices:
  block: tower_layers

choices:
  tower_prefix:
    vision_model: {}
    plain: {vision_tower.vision_model.: vision_tower.}
    vision_model_inside: {vision_tower.: model.vision_tower., multi_modal_projector.: model.multi_modal_projector.}
    inside: {vision_tower.vision_model.: model.vision_tower., multi_modal_projector.: model.multi_modal_projector.}

tensors:
  - hf: multi_modal_projector
    maxtext: vision_encoder/VisionEmbedder_0
    tensors:
      - {hf: mm_input_projection_weight, maxtext: mm_input_projection/w, axes: width embed}
      - {hf: mm_soft_emb_norm.weight, maxtext: mm_soft_embedding_norm/scale, axes: width, offset: 1}
  - hf: vision_tower.vision_model
    maxtext: vision_encoder/Gemma3VisionEncoderLayer_0
    tensors:
      - hf: embeddings.patch_embedding.weight
        maxtext: embedding/kernel
        axes: width colours patch_height patch_width -> patch_height patch_width colours width
      - {hf: embeddings.patch_embedding.bias, maxtext: embedding/bias, axes: width}
      - {hf: embeddings.position_embedding.weight, maxtext: pos_embedding, axes: patches width -> 1 patches width}
      - {hf: post_layernorm, maxtext: Transformer/encoder_norm, include: blocks/layer-norm}
      - hf: encoder.layers.{block}
        maxtext: Transformer/encoderblock_{block}
        tensors:
          - {hf: layer_norm1, maxtext: LayerNorm_0, include: blocks/layer-norm}
          - {hf: layer_norm2, maxtext: LayerNorm_1, include: blocks/layer-norm}
          - {hf: mlp.fc1.weight, maxtext: MlpBlockViT_0/Dense_0/kernel, axes: tower_mlp width -> width tower_mlp}
          - {hf: mlp.fc1.bias, maxtext: MlpBlockViT_0/Dense_0/bias, axes: tower_mlp}
          - {hf: mlp.fc2.weight, maxtext: MlpBlockViT_0/Dense_1/kernel, axes: width tower_mlp -> tower_mlp width}
          - {hf: mlp.fc2.bias, maxtext: MlpBlockViT_0/Dense_1/bias, axes: width}
          - hf: self_attn
            maxtext: MultiHeadDotProductAttention_0
            sizes: {heads: tower_heads, head: tower_head}
            include: blocks/tower-attention

refuse:
  - when: multimodal and has_tower and (vision.vision_use_head ?? true)
    say: its vision tower has a pooling head (vision_use_head), which MaxText's lacks

inexact:
  - when: multimodal and (outer.mm_tokens_per_image ?? 256) != 256
    say: it makes 256 tokens of an image, not {outer.mm_tokens_per_image}
  - when: multimodal and not (vision.hidden_act ?? 'gelu') in ['gelu', 'gelu_pytorch_tanh', 'gelu_new', 'gelu_fast']
    say: its vision tower has GELU, not {vision.hidden_act}
  - when: multimodal and abs((vision.layer_norm_eps ?? 1e-6) - epsilon) > 1e-5
    say: its vision tower has the text model's epsilon of {epsilon}, not {vision.layer_norm_eps ?? 1e-6}

arguments:
  use_multimodal: true if multimodal
  hidden_size_for_vit: width if multimodal
  intermediate_size_for_vit: tower_mlp if multimodal
  num_hidden_layers_for_vit: tower_layers if multimodal
  num_attention_heads_for_vit: tower_heads if multimodal
  num_channels_for_vit: colours if multimodal
  image_size_for_vit: image if multimodal
  patch_size_for_vit: patch_height if multimodal
  conv_stride_for_vit: patch_height if multimodal
