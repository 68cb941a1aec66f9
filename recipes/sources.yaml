# What tensorferry knows of the files that other tools save. In a pattern, * stands for any text.

# Keys that torch.compile, FSDP and activation checkpointing put into a tensor's name, at any depth.
wrappers: [_orig_mod, _fsdp_wrapped_module, _checkpoint_wrapped_module, _fpw_module, _orig_module]
# The keys of DDP, DeepSpeed and TRL. A model that no recipe covers may have a module of that name further in.
outer_wrappers: [module, pretrained_model]

# Scales with which a server quantizes activations and the KV cache. They are no part of the weights.
serving_scales: ["*.input_scale", "*.input_scale_ub", "*.activation_scale", "*.output_scale", "*.q_scale",
                 "*.k_scale", "*.v_scale", "*.kv_scale", "*.prob_scale", "*.k_zero_point", "*.v_zero_point",
                 "*.input_zero_point", "*.qscale_act", "*.kv_fake_quantizer.qscale_act", "*.input_global_scale"]
# Tensors that show a weight to be quantized still.
packed_weights: ["*.qweight", "*.weight_packed", "*.weight_scale", "*.weight_scale_inv", "*.weight_scale_2",
                 "*.weight.absmax", "*.SCB", "*.qzeros", "*.weight_global_scale", "*.weight_zero_point",
                 "*.weight_g_idx", "*.pre_quant_scale", "*.bitmask", "*_proj_weight_scale"]
# The matrices of a layer that --scheme leaves as they are in every family, by their Hugging Face name or their
# MaxText path: routers, small gates, indexers, convolutions, and what mixes residual streams. A recipe's
# `unquantized` adds to them.
unquantized_weights: ["*gate/kernel", "*.gate.weight", "*_gate.weight", "*router*", "*.in_proj_a.weight",
                      "*.in_proj_b.weight", "*.in_proj_ba.weight", "*indexer*", "*compressor*", "*conv*", "*norm*",
                      "*embed*", "*_hc.*", "*.hc_*", "*hyper_connection*", "*.per_layer_*", "*.b_proj.weight"]
# The matrices that servers join into one, by their names in one module. They share NVFP4's global scale, and are
# quantized all or none. A set applies if the module has its first two, and the largest set wins.
sibling_weights:
  - [q_proj, k_proj, v_proj]
  - [gate_proj, up_proj]
  - [w1, w3]
  - [q_a_proj, kv_a_proj_with_mqa, g_proj]
  - [q_a_proj, kv_proj]
  - [wq_a, wkv]
  - [f_a_proj, b_proj, q_proj, k_proj, v_proj, g_proj]
# The fields and the files that call a model quantized.
quantization_fields: [quantization_config, compression_config, quantization, expert_dtype]
quantization_files: [hf_quant_config.json, quantize_config.json]

# Small weights that lose too much in 16 bits. Where a 16-bit model has one in float32, --dtype leaves it so.
float32_weights: ["*.A_log", "*.dt_bias", "*.linear_attn.norm.weight", "*.o_norm.weight", "*conv1d.weight",
                  "*.indexer.k_norm.*", "*.indexer.weights_proj.weight", "*.hc_*"]

# What an index may list though no shard holds it, since transformers makes it again.
rebuilt_tensors: ["*.inv_freq", "*.position_ids", "*.masked_bias", "*._extra_state"]
heads: ["*lm_head.weight"]
# The classes that have no such head, and those that have one of `task_heads` in its place.
headless_classes: ["*Model"]
generating_classes: ["*LMHeadModel", "*CausalLM*"]
task_classes: ["*ForSequenceClassification", "*ForTokenClassification", "*ForQuestionAnswering"]
# The classes that need the weights of the towers that their config has.
multimodal_classes: ["*ForConditionalGeneration"]
tower_tensors: ["*vis*", "*patch_embed*"]
# The prediction layers that a recipe may leave out, and the fields of a config that count any kind of them.
prediction_tensors: ["mtp.*", "*.mtp_layers.*"]
prediction_counts: [num_nextn_predict_layers, mtp_num_hidden_layers]
task_heads: ["score.*", "classifier.*", "qa_outputs.*"]

# Fields of a config that no recipe follows, each with a tensor that the model then has.
tensors_of_fields:
  - {field: attention_bias, tensor: "*.self_attn.*.bias"}
  - {field: mlp_bias, tensor: "*.mlp.*_proj.bias"}
  - {field: mlp_only_layers, tensor: "*.mlp.down_proj.*"}
value_heads: ["v_head.*"]

vocabularies: [tokenizer.json, "tokenizer.model*", "tokenizer.*.json", "vocab*", tekken.json, "*.model",
               "*.tiktoken", "*.spm"]
tokenizer_settings: [tokenizer_config.json, special_tokens_map.json, added_tokens.json, merges.txt,
                     "tokenization*.py"]
chat_templates: ["chat_template.*", "additional_chat_templates/*"]
# Published models list these among their added tokens, and their embeddings have no row for them.
tokens_without_rows: ["<image_soft_token>", "<|image|>"]
# Copies of Llama 2 and Mistral have gained such a token and no row. Only a padded batch would look it up.
padding_tokens: ["<pad>", "<PAD>", "[PAD]", "<|pad|>"]
# The fields of a config that count tokens. --vocab-size sets the first, and the others where a table follows them.
vocabulary_fields: [vocab_size, vocab_size_per_layer_input]
# Tensors that have a row for each token, and that a recipe may have no rule for.
token_tables: ["*embed_tokens.weight", "*lm_head.weight", "*lm_head.bias", "*shared_head.head.weight"]

# The keys that are followed by the number of a layer, and those of parts whose layers are not the decoder's.
layer_lists: [layers, layer, h, blocks, block]
beside_the_decoder: ["*vision*", visual, "*audio*", encoder, "mtp*"]

# The fields of adapter_config.json that tensorferry follows, or that leave a trained adapter's arithmetic alone.
# Any other field is refused if it is set.
adapter_fields: [peft_type, task_type, auto_mapping, base_model_name_or_path, revision, inference_mode, r,
                 target_modules, target_parameters, exclude_modules, lora_alpha, lora_dropout, fan_in_fan_out, bias,
                 use_rslora, modules_to_save, init_lora_weights, layers_to_transform, layers_pattern, rank_pattern,
                 alpha_pattern, ensure_weight_tying, megatron_config, megatron_core, runtime_config,
                 qalora_group_size, loftq_config, eva_config, corda_config, astra_config, lora_ga_config,
                 velora_config, merge_weights, lora_B_layout, unsloth_fused_expert_lora, unsloth_fixed,
                 lorap_lr_ratio, lorap_emb_lr, loraplus_lr_ratio, lora_dtype, "*_version", _commit_hash,
                 _custom_modules, model_name, run_name, adapter_name, "*_name_or_path", comment,
                 description, notes, author, license, tags]
# The model types whose stacks of experts are [expert, in, out] to PEFT.
transposed_experts: [gpt_oss, aria, aria_text]

# MaxText's models that no recipe covers. `--model` refuses each with its reason.
uncovered_models:
  - {reason: MaxText has deprecated Gemma 1 and has no mapping for it, names: [gemma-2b, gemma-7b]}
  - {reason: MaxText has no file for that name; use qwen3.5-35b-a3b-fp8, names: [qwen3.5-35b-fp8]}
  - reason: it is a way to run deepseek3-671b, which is the name to use
    names: [deepseek3-671b-2dfsdp, deepseek3-671b-batchsplit]
  - {reason: MaxText gives its weights a layout of their own, names: [deepseek3-671b-lineage]}
  - reason: MaxText runs it as the model without -Instruct; use that name
    names: [llama3.1-8b-Instruct, llama3.1-70b-Instruct]
  - {reason: MaxText has a file for it but does not accept the name, names: [llama3-405b]}
  - reason: it makes audio or images, and transformers has no class for it
    names: [ming-3.0-audio-tiny, ming-3.0-audio-tiny-talker, weaver, weaver-mini-diffuser]
  - reason: it is a video diffusion model of several components, not a language model
    names: [wan2.1, wan2.1-t2v-1.3b, wan2.1-t2v-14b, wan2.1-i2v-14b-480p, wan2.2, wan2.2-t2v-5b]
  - reason: it is a model for tests or research, with no twin on Hugging Face
    names: [deepseek-custom, deepseek3-test, deepseek3-tiny, deepseek4-tiny, envy-test, envy-switch-base,
            envy-switch-large, envy-switch-xxl, gpt3-52k, gpt3-6b, gpt3-22b, gpt3-175b,
            maxtext-omni-gemma3-qwen3, qwen3-custom-30b-a3b]

# Why files do not open, or do not fit their config. The first entry with all of its evidence names the cause.
#   files, tensors   some file of the folder, or some tensor, fits one of the patterns
#   shape            that tensor is `empty` ([0]) or `flat` (one axis)
#   maker            the `format` in the safetensors metadata
#   missing, surplus there are such tensors, and each fits one of the patterns
# `unusable` files hold no model whatever the config says, and fail `check`.
causes:
  - tensors: ["*.weight"]
    shape: empty
    unusable: true
    cause: its tensors are empty, as DeepSpeed ZeRO-3 saves them when it has not gathered the weights.
    fix: save with stage3_gather_16bit_weights_on_model_save, or run zero_to_fp32.py on the DeepSpeed checkpoint
  - tensors: ["*flat_param*", "*embed_tokens.weight", "*_proj.weight", "*.lora_A.*", "*.lora_B.*"]
    shape: flat
    unusable: true
    cause: a weight is one flat buffer, as FSDP holds the parameters of a wrapped module.
    fix: save the model with FSDP's FULL_STATE_DICT, or through the trainer's save_model
  - tensors: ["*.lora_a", "*.lora_b"]
    cause: it is an adapter in MLX's own form.
    fix: merge it with `mlx_lm.fuse --dequantize`, and convert the model that this saves
  - maker: [mlx]
    cause: MLX saved it, and MLX has its own names, axes and quantization.
    fix: use the Hugging Face model that it was converted from
  - tensors: [tok_embeddings.weight, "layers.*.attention.wq.weight"]
    cause: it has the names of Mistral's and Meta's own files (consolidated.safetensors, params.json).
    fix: use the repository's model*.safetensors and config.json, or make them with transformers' conversion script
  - files: ["*.distcp", "shard-*-model-*.safetensors"]
    cause: it is a PyTorch distributed checkpoint (DCP), which holds each process's pieces of the tensors.
    fix: join them first, as `accelerate merge-weights` or PyTorch's consolidate_safetensors_files does
  - files: ["*_model_states.pt", zero_to_fp32.py]
    cause: it is a DeepSpeed checkpoint, which holds each process's pieces as pickles.
    fix: run its zero_to_fp32.py with --safe_serialization
  - {surplus: ["v_head.*"], cause: "it has a value head, as TRL adds for reinforcement learning."}
  - {surplus: ["score.*", "classifier.*"], cause: "it is a classifier or a reward model, with a head for that task."}
  - missing: ["*lm_head.weight"]
    tensors: [embed_tokens.weight]
    cause: it is a base model without a head, as AutoModel saves it and as embedding models are published.
    fix: to convert the rest, add --allow mismatch. Tying the head would invent one
  - missing: ["*lm_head.weight"]
    files: [modules.json]
    cause: it is an embedding model, which has no head.
    fix: to convert the rest, add --allow mismatch. Tying the head would invent one
