# Gemma 3 in Tunix and in the gemma library. Tunix took its attention, its norms and its embedder from the latter.
version: 1
include: [blocks/tunix-mlp]

let:
  # Hugging Face's larger models have 64 more rows than the tokenizer and these libraries have tokens.
  library_rows: 262144 if vocab == 262208 and shape('embedder/input_embedding')[0] != vocab

libraries:
  tunix:
    tensors:
      - &ends
        tensors:
          - {hf: model.embed_tokens.weight, path: embedder/input_embedding, axes: vocab embed, rows: library_rows}
          - {hf: model.norm.weight, path: final_norm/scale, axes: embed}
          - when: multimodal
            hf: multi_modal_projector
            path: embedder
            tensors:
              - {hf: mm_input_projection_weight, path: mm_input_projection/w, axes: width embed, inputs_first: true}
              - {hf: mm_soft_emb_norm.weight, path: mm_soft_embedding_norm/scale, axes: width}
      - hf: model.layers.{layer}
        path: layers/{layer}
        tensors: &layer
          - {hf: input_layernorm.weight, path: pre_attention_norm/scale, axes: embed}
          - {hf: post_attention_layernorm.weight, path: post_attention_norm/scale, axes: embed}
          - {hf: pre_feedforward_layernorm.weight, path: pre_ffw_norm/scale, axes: embed}
          - {hf: post_feedforward_layernorm.weight, path: post_ffw_norm/scale, axes: embed}
          - hf: self_attn
            path: attn
            tensors:
              - {hf: q_norm.weight, path: _query_norm/scale, axes: head_dim}
              - {hf: k_norm.weight, path: _key_norm/scale, axes: head_dim}
              - {hf: o_proj.weight, path: attn_vec_einsum/w, axes: embed (heads head_dim) -> heads head_dim embed}
              - when: heads != kv_heads
                hf: q_proj.weight
                path: q_einsum/w
                axes: (heads head_dim) embed -> heads embed head_dim
              - when: heads != kv_heads
                hf: [k_proj.weight, v_proj.weight]
                path: kv_einsum/w
                axes: (kv_heads head_dim) embed, (kv_heads head_dim) embed -> (1 + 1) kv_heads embed head_dim
              - when: heads == kv_heads
                hf: [q_proj.weight, k_proj.weight, v_proj.weight]
                path: qkv_einsum/w
                axes: (heads head_dim) embed, (heads head_dim) embed, (heads head_dim) embed
                  -> (1 + 1 + 1) heads embed head_dim
      - when: multimodal
        hf: vision_tower.vision_model
        path: vision_encoder/siglip_encoder
        sizes: &tower_sizes {heads: tower_heads, head: tower_head}
        tensors:
          - &patches
            hf: embeddings
            tensors:
              - hf: patch_embedding.weight
                path: embedding/kernel
                axes: width colours patch_height patch_width -> patch_height patch_width colours width
              - {hf: patch_embedding.bias, path: embedding/bias, axes: width}
              - {hf: position_embedding.weight, path: pos_embedding, axes: patches width -> 1 patches width}
          - hf: post_layernorm
            path: transformer/encoder_norm
            tensors: &layer_norm
              - {hf: weight, path: scale, axes: width}
              - {hf: bias, path: bias, axes: width}
          - hf: encoder.layers.{block}
            path: transformer/blocks/{block}
            tensors:
              - {hf: layer_norm1, path: ln1, tensors: *layer_norm}
              - {hf: layer_norm2, path: ln2, tensors: *layer_norm}
              - hf: mlp.fc1
                path: mlp/fc1
                tensors: &expanding
                  - {hf: weight, path: kernel, axes: tower_mlp width -> width tower_mlp}
                  - {hf: bias, path: bias, axes: tower_mlp}
              - hf: mlp.fc2
                path: mlp/fc2
                tensors: &narrowing
                  - {hf: weight, path: kernel, axes: width tower_mlp -> tower_mlp width}
                  - {hf: bias, path: bias, axes: width}
              - hf: self_attn.q_proj
                path: attn/query_proj
                tensors: &joined_heads
                  - {hf: weight, path: kernel, axes: (heads head) width -> width (heads head)}
                  - {hf: bias, path: bias, axes: width}
              - {hf: self_attn.k_proj, path: attn/key_proj, tensors: *joined_heads}
              - {hf: self_attn.v_proj, path: attn/value_proj, tensors: *joined_heads}
              - {hf: self_attn.out_proj.weight, path: attn/out_proj/kernel, axes: width (heads head) -> (heads head) width}
              - {hf: self_attn.out_proj.bias, path: attn/out_proj/bias, axes: width}
    computes:
      - &epsilon
        when: epsilon != 1e-6
        set: {rms_norm_eps: 1e-6}
        say: the library's norms have an epsilon of 1e-6, and the config has {epsilon}
      - &activation
        when: not tanh_gelu
        set: {hidden_activation: 'gelu_pytorch_tanh'}
        say: the library has the activation gelu_pytorch_tanh, and the config has {activation}
      - when: any_layer(sliding == is_global)
        set: {sliding_window_pattern: cycle, layer_types: each_layer(layer_type)}
        say: Tunix makes every sixth layer a global one, and the config has another pattern
      - when: config.final_logit_softcapping
        set: {final_logit_softcapping: null}
        say: Tunix does not cap the logits, and the config has final_logit_softcapping

  gemma:
    tensors:
      - *ends
      - hf: model.layers.{layer}
        path: layer_{layer}
        tensors:
          - {tensors: *layer}
          - hf: [mlp.gate_proj.weight, mlp.up_proj.weight]
            path: mlp/gating_einsum
            axes: mlp embed, mlp embed -> (1 + 1) mlp embed
          - {hf: mlp.down_proj.weight, path: mlp/linear, axes: embed mlp -> mlp embed}
      - when: multimodal
        hf: vision_tower.vision_model
        path: vision_encoder/siglip_encoder
        sizes: *tower_sizes
        tensors:
          - *patches
          - {hf: post_layernorm, path: Transformer/encoder_norm, tensors: *layer_norm}
          - hf: encoder.layers.{block}
            path: Transformer/encoderblock_{block}
            tensors:
              - {hf: layer_norm1, path: LayerNorm_0, tensors: *layer_norm}
              - {hf: layer_norm2, path: LayerNorm_1, tensors: *layer_norm}
              - {hf: mlp.fc1, path: MlpBlock_0/Dense_0, tensors: *expanding}
              - {hf: mlp.fc2, path: MlpBlock_0/Dense_1, tensors: *narrowing}
              - hf: self_attn
                path: MultiHeadDotProductAttention_0
                tensors:
                  - hf: q_proj
                    path: query
                    tensors: &heads_apart
                      - {hf: weight, path: kernel, axes: (heads head) width -> width heads head}
                      - {hf: bias, path: bias, axes: (heads head) -> heads head}
                  - {hf: k_proj, path: key, tensors: *heads_apart}
                  - {hf: v_proj, path: value, tensors: *heads_apart}
                  - {hf: out_proj.weight, path: out/kernel, axes: width (heads head) -> heads head width}
                  - {hf: out_proj.bias, path: out/bias, axes: width}
    computes: [*epsilon, *activation]
