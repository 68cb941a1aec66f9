"""MaxText's own converters from Hugging Face. Only their tables of model sizes are replaced."""

import tempfile
import types
from pathlib import Path

import jax
import numpy as np
from maxtext.checkpoint_conversion import to_maxtext
from maxtext.checkpoint_conversion.standalone_scripts import llama4_ckpt_unscanned, llama_or_mistral_ckpt

from support.forked import forked
from support.stock_maxtext import command_line
from support.weights import BF16, read_config, read_weights, write_model

MODEL_NAMES = {
    "llama2": "llama2-7b",
    "llama3.1": "llama3.1-8b",
    "llama3.1-tied": "llama3.1-8b",
    "mistral": "mistral-7b",
    "qwen2.5": "qwen2.5-7b",
    "qwen3": "qwen3-0.6b",
    "olmo3": "olmo3-7b",
    "gemma2": "gemma2-2b",
    "gemma3": "gemma3-4b",
    "gemma3-vision": "gemma3-4b",
    "gemma4": "gemma4-31b",
    "gemma4-moe": "gemma4-26b",
    "deepseek2": "deepseek2-16b",
    "deepseek3": "deepseek3-671b",
    "gpt-oss": "gpt-oss-20b",
    "llama4": "llama4-17b-16e",
    "llama4-interleaved": "llama4-17b-128e",
    "mixtral": "mixtral-8x7b",
    "granite-moe": "granite-3.0-1b-a400m",
    "qwen3-moe": "qwen3-30b-a3b",
    "qwen3.5-moe": "qwen3.5-35b-a3b",
    "qwen3.5": "qwen3.5-9b",
    "qwen3-next": "qwen3-next-80b-a3b",
    "qwen3-vl": "qwen3-vl-2b",
    "qwen3-vl-moe": "qwen3-vl-30b-a3b",
    "qwen3-omni": "qwen3-omni-30b-a3b",
    "weaver": "weaver-mini",
    "gemma4-e2b": "gemma4-e2b",
    "gemma4-e4b": "gemma4-e4b",
    "deepseek3.2": "deepseek3.2-671b",
    "glm5.1": "glm5.1-744b",
}
# The script for unscanned Llama 4 insists on a vision tower.
LLAMA4_TOWER = [
    "vision_model.class_embedding",
    "vision_model.positional_embedding_vlm",
    "vision_model.patch_embedding.linear.weight",
    *(f"vision_model.layernorm_{at}.{part}" for at in ("pre", "post") for part in ("weight", "bias")),
    *(f"vision_model.vision_adapter.mlp.fc{i}.weight" for i in (1, 2)),
    "multi_modal_projector.linear_1.weight",
]


def convert_by_script(name, config, weights, staging, out, scanned):
    text = config.get("text_config", config)
    layers, hidden, heads = text["num_hidden_layers"], text["hidden_size"], text["num_attention_heads"]
    sizes = llama_or_mistral_ckpt.MODEL_PARAMS_DICT[name]
    sizes.update(num_layers=layers, num_heads=heads, num_kv_heads=text["num_key_value_heads"])
    sizes.update(dims_per_head=hidden // heads, vocab=text["vocab_size"], base_emb_dim=hidden)
    llama4 = name.startswith("llama4")
    tower = config.get("vision_config")
    if llama4:
        sizes.update(num_experts=text["num_local_experts"], num_layers_vit=0)
        weights = {name: np.zeros((1, 1), BF16) for name in LLAMA4_TOWER} | weights
    if tower:
        sizes.update(num_layers_vit=tower["num_hidden_layers"], hidden_size_vit=tower["hidden_size"])
        sizes.update(num_att_head_vit=tower["num_attention_heads"])
    write_model(staging, config, weights)
    script = llama4_ckpt_unscanned if llama4 and not scanned else llama_or_mistral_ckpt
    tree = script.convert_to_jax_weights(str(staging), name, True)
    if not tower:
        tree.pop("vision_encoder", None)
    if not scanned and not llama4:  # There is no script for these.
        stack = tree["decoder"].pop("layers")
        tree["decoder"] |= {f"layers_{i}": jax.tree.map(lambda x, i=i: x[:, i], stack) for i in range(layers)}
    script.save_weights_to_checkpoint(str(out), tree, jax.device_count(), True, True)


def convert_by_mapping(name, config, weights, staging, out, args):
    options = dict(hf_model_path=str(staging), simulated_cpu_devices_count=jax.device_count())
    # The mapping knows only Gemma 3's newer multimodal prefixes. transformers renames the older ones.
    if config["model_type"] == "gemma3":
        options |= dict(lazy_load_tensors=False, eager_load_method="transformers")
    elif config.get("vision_config") or config.get("thinker_config"):
        options |= dict(lazy_load_tensors=False, eager_load_method="safetensors")
    if config["model_type"] == "qwen3_vl_moe":  # The mapping knows only this spelling.
        config["text_config"]["num_local_experts"] = config["text_config"]["num_experts"]
    if config["model_type"] == "gemma3_text":
        weights = {key.replace("model.", "model.language_model.", 1): weights[key] for key in weights}
        config = dict(text_config=config)
    write_model(staging, config, weights)
    table = to_maxtext.HF_MODEL_CONFIGS[name].to_dict()
    # Gemma 4's mapping takes its prefix from whether there is a vision_config.
    table |= {key: value for key, value in config.items() if key != "vision_config" or value}
    to_maxtext.HF_MODEL_CONFIGS[name] = types.SimpleNamespace(to_dict=lambda: table)
    args = [arg for arg in args if not arg.startswith("load_parameters_path=")]
    flags = dict(model_name=name, override_model_config=True, base_output_directory=out)
    to_maxtext.main(command_line(args, **flags), **options)


@forked
def convert(family, model, out, args):
    """Writes out/0/items in the layout, and with the sizes, that `args` give. Call it with devices=16."""
    name, config, weights = MODEL_NAMES[family], read_config(model), read_weights(model)
    with tempfile.TemporaryDirectory() as temporary:
        staging = Path(temporary) / "hf"
        if name in to_maxtext.PARAM_MAPPING:
            convert_by_mapping(name, config, weights, staging, out, args)
        else:
            scanned = "scan_layers=true" in map(str.lower, args)
            convert_by_script(name, config, weights, staging, out, scanned)
    return out
