version: 1
name: mistral
summary: Mistral and Ministral; Mistral Small 3 and Ministral 3 without their vision towers
model_types: [mistral, ministral, ministral3, mistral3]
include: [blocks/dense, blocks/mistral, blocks/pixtral]

defaults:
  sliding_window: 4096

let:
  prefix: ('language_model_first' if outer.text_config else 'plain')
  query_scale: 1 / sqrt(head_dim)
  text_type: config.model_type ?? 'mistral'
  # Ministral 3's config class has defaults of its own.
  is_ministral3: text_type == 'ministral3'
  epsilon: written.rms_norm_eps ?? 1e-5 if is_ministral3 else config.rms_norm_eps
  head_dim: config.head_dim ?? (128 if is_ministral3 else embed // heads)
  plain_window: written.sliding_window if is_ministral3 else config.sliding_window
  growth: rope.llama_4_scaling_beta if is_ministral3

  # transformers takes a `mistral` with layer_types for a `ministral`, but not inside another config.
  heeds_layer_types: text_type == 'ministral' or text_type == 'mistral' and not outer.text_config
  # vLLM's spelling is one window, or a list that repeats over the layers. transformers does not read it.
  cycled: config.interleaved_sliding_window
  cycled_window: cycled[layer % len(cycled)] if len(cycled) else cycled
  transformers_window: plain_window if sliding or not (config.layer_types and heeds_layer_types)
  window: cycled_window if cycled else transformers_window
  is_misread: any_layer(window != transformers_window)

  # The outer config ties the head by default, and transformers then keeps a head that the files hold.
  has_head: shape('language_model.lm_head.weight') or shape('lm_head.weight') or
    shape('params/decoder/logits_dense/kernel')
  has_embedding: shape('language_model.model.embed_tokens.weight') or
    shape('model.language_model.embed_tokens.weight') or shape('params/token_embedder/embedding')
  tied: ((outer.tie_word_embeddings ?? true) and (config.tie_word_embeddings or has_embedding != null and not has_head)
    if outer.text_config else config.tie_word_embeddings ?? false)

leave_out:
  - hf: ["*vision_tower.*", "*multi_modal_projector.*"]
    say: the vision tower, which the text model has no place for

refuse:
  - when: outer.text_config and not text_type in ['mistral', 'ministral', 'ministral3']
    say: its text model has the model_type {text_type}, which no recipe covers
  - when: is_ministral3 and not rope
    say: its config has no rope_parameters, which Ministral 3 needs
  - when: exporting and is_misread and (is_ministral3 or any_layer(window and window != window_size))
    say: no config that transformers reads has the windows of its interleaved_sliding_window

ambiguous:
  - when: config.layer_types and plain_window and not heeds_layer_types and any_layer(not sliding)
    say: layer_types has global layers, and transformers gives every layer of this {text_type} the sliding_window
  - when: cycled and config.layer_types and any_layer(sliding != (window != null))
    say: interleaved_sliding_window and layer_types give different layers a window
  - when: cycled and window_size and (written.sliding_window ?? window_size) != window_size
    say: interleaved_sliding_window has a window of {window_size}, and sliding_window is {written.sliding_window}

export:
  - when: outer.model_type == 'mistral3' and not complete
    text_only: true
    set:
      architectures:
        - ('Ministral3ForCausalLM' if is_ministral3 else 'MinistralForCausalLM' if text_type == 'ministral'
          else 'MistralForCausalLM')
      model_type: text_type
      tie_word_embeddings: tied
    say: config.json and the names are those of the text model alone, since the export has no vision tower
  - when: is_misread and not is_ministral3 and not any_layer(window and window != window_size)
    set:
      architectures: ['MinistralForCausalLM']
      model_type: 'ministral'
      head_dim: head_dim
      sliding_window: window_size
      layer_types: each_layer('sliding_attention' if window else 'full_attention')
    say: config.json now has layer_types, since transformers does not read interleaved_sliding_window

arguments:
  model_name: 'mistral-7b'
  tensorferry.query_growth.beta: growth if growth
  tensorferry.query_growth.length: original_length if growth

forward:
  query_growth: growth
  query_growth_length: original_length
  query_growth_from_zero: true

models:
  mistral-7b: {architectures: [MistralForCausalLM], rms_norm_eps: 1e-5, rope_theta: 1000000.0,
               max_position_embeddings: 32768, sliding_window: null, bos_token_id: 1, eos_token_id: 2}
