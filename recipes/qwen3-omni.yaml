version: 1
name: qwen3-omni
summary: The thinker of Qwen3-Omni; its vision and audio towers with --multimodal
model_types: [qwen3_omni_moe]
include: [blocks/decoder, blocks/norms, blocks/qwen3-vl, blocks/qwen3-moe-layer, blocks/qwen-audio, blocks/qwen-speech]

defaults:
  vocab_size: 3584
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  moe_intermediate_size: 768
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
  max_position_embeddings: 32768
  rope_theta: 1000000.0

let:
  written: outer.thinker_config.text_config ?? outer
  vision: outer.thinker_config.vision_config
  tied: outer.thinker_config.tie_word_embeddings ?? config.tie_word_embeddings ?? false
  prefix: ('thinker' if outer.thinker_config else 'plain')
  peft_prefix: 'thinker_inside'
  tower_name: 'Qwen3OmniMoeVision'
  merger_list: 'merger_list'
  merger_norm: 'ln_q'
  merger_in: 'mlp.0'
  merger_out: 'mlp.2'
  in_out: false
  normalizes: config.norm_topk_prob

choices:
  prefix:
    thinker: {model.: thinker.model., lm_head.: thinker.lm_head., visual.: thinker.visual.,
              audio_tower.: thinker.audio_tower.}
    thinker_inside: {model.: thinker.model.language_model., lm_head.: thinker.lm_head., visual.: thinker.model.visual.,
                     audio_tower.: thinker.model.audio_tower.}

leave_out:
  - when: not multimodal
    hf: [thinker.*visual.*, thinker.*audio_tower.*]
    say: a tower, which the text model has no place for; --multimodal carries it
  - hf: [talker.*, code2wav.*]
    say: it makes speech, which MaxText has no place for

export:
  - when: multimodal and not complete and outer.enable_audio_output != false
    set: {outer.enable_audio_output: false}
    say: config.json now turns speech off, since the checkpoint has no talker

arguments:
  model_name: 'qwen3-omni-30b-a3b'

models:
  qwen3-omni-30b-a3b:
    architectures: [Qwen3OmniMoeForConditionalGeneration]
    thinker_config:
      position_id_per_seconds: 13
      vision_config: {out_hidden_size: 2048}
      audio_config: {output_dim: 2048}
      text_config: {vocab_size: 152064, num_hidden_layers: 48, num_attention_heads: 32, head_dim: 128,
                    max_position_embeddings: 65536}
