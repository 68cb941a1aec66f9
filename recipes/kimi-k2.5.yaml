version: 1
name: kimi-k2.5
summary: Kimi K2.5; text only
model_types: [kimi_k25]
include: [deepseek3, blocks/moonvit]

let:
  prefix: ('language_model_first' if outer.text_config else 'plain')
  peft_prefix: ('language_model_first' if is_wrapped and outer.architectures else 'plain')
  export_prefix: peft_prefix if not prefix in [peft_prefix, 'headless'] and
    (not outer.text_config or is_wrapped and outer.architectures and prefix != 'language_model_blocks')

# transformers' save_pretrained gives the text model's layers the tower's name for them.
choices:
  prefix:
    language_model_blocks: {model.: language_model.model., lm_head.: language_model.lm_head.}

renames:
  - when: prefix == 'language_model_blocks'
    keys: {layers: blocks}

leave_out:
  - hf: ["*vision_tower.*", "*mm_projector.*"]
    say: the vision tower, which the text model has no place for

export:
  - when: outer.vision_config and not complete
    text_only: true
    set: {architectures: ['DeepseekV3ForCausalLM'], model_type: 'deepseek_v3'}
    say: config.json and the names are those of the text model alone, since the export has no vision tower
