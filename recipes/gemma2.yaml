version: 1
name: gemma2
summary: Gemma 2
model_types: [gemma2]
include: [blocks/gemma]

defaults:
  vocab_size: 256000
  max_position_embeddings: 8192
  query_pre_attn_scalar: 256
  attn_logit_softcapping: 50.0
  final_logit_softcapping: 30.0

let:
  cycle: 2
  norm_offset: 1
  query_scale: 1 / sqrt(config.query_pre_attn_scalar)
  # MaxText's own checkpoints have rows of zeros past the vocabulary.
  embedding_rows: max(vocab, shape('params/token_embedder/embedding')[0] ?? 0)

layers:
  scheme: halves

tensors:
  - hf: model.layers.{layer}
    tensors:
      - {hf: self_attn, maxtext: self_attention, include: blocks/attention}
      - {hf: mlp, maxtext: mlp, include: blocks/mlp}

refuse:
  - when: layers % 2
    say: it has {layers} layers, and MaxText's Gemma 2 has them in pairs

arguments:
  model_name: 'gemma2-2b'
  base_num_decoder_layers: layers / 2
  attn_logits_soft_cap: config.attn_logit_softcapping ?? 0

forward:
  score_scale: 1
  score_cap: config.attn_logit_softcapping

models:
  gemma2-2b: {architectures: [Gemma2ForCausalLM], pad_token_id: 0, eos_token_id: 1, bos_token_id: 2}
  gemma2-9b: {like: gemma2-2b, hidden_size: 3584, intermediate_size: 14336, num_hidden_layers: 42,
              num_attention_heads: 16, num_key_value_heads: 8}
  gemma2-27b: {like: gemma2-2b, hidden_size: 4608, intermediate_size: 36864, num_hidden_layers: 46,
               num_attention_heads: 32, num_key_value_heads: 16, head_dim: 128, query_pre_attn_scalar: 144}
