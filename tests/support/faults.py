"""Mistakes that converters make, as edits to Hugging Face weights. Each returns the layer that it hit."""

import re

import numpy as np

ROUTED = ["gemma4-moe", "deepseek2", "deepseek3", "gpt-oss", "llama4", "llama4-interleaved", "mixtral"]
ROUTED += ["qwen3-moe", "qwen3.5-moe", "qwen3-next", "qwen3-vl-moe", "deepseek3.2", "glm5.1"]
SCALED_QUERY = ["llama2", "llama3.1", "llama3.1-tied", "mistral", "mixtral", "gemma2"]
NORM_OFFSET = ["gemma2", "gemma3", "gemma3-vision", "qwen3.5-moe", "qwen3.5", "qwen3-next"]


def find(weights, pattern, layer=None):
    """The names that fit, in the first layer from 1 on that has any, and that layer."""
    for i in [layer] if layer is not None else range(1, 99):
        names = [n for n in weights if re.search(rf"layers\.{i}\.{pattern}", n) and "vision" not in n]
        if names:
            return names, i
    raise LookupError(pattern)


def swap(weights, a, b):
    weights[a], weights[b] = weights[b], weights[a]


def layers_swapped(weights, config):
    def shapes(layer):
        return {n.replace(f"layers.{layer}.", "#"): weights[n].shape for n in find(weights, "", layer)[0]}

    pairs = [(a, b) for a in range(1, 4) for b in range(a + 1, config["num_hidden_layers"])]
    first, second = next(pair for pair in pairs if shapes(pair[0]) == shapes(pair[1]))
    for name in shapes(first):
        swap(weights, name.replace("#", f"layers.{first}."), name.replace("#", f"layers.{second}."))
    return first


def transposed(weights, config):
    """Where the matrix is not square, its values land as a missing transposition leaves them."""
    (name,), layer = find(weights, r"self_attn\.o_proj\.weight")
    weights[name] = weights[name].T.reshape(weights[name].shape)
    return layer


def experts_swapped(weights, config):
    names, layer = find(weights, r"(.*\.)?experts\.")
    for name in names:
        if ".experts.0." in name:
            swap(weights, name, name.replace(".experts.0.", ".experts.1."))
        elif not re.search(r"experts\.\d", name):
            weights[name][[0, 1]] = weights[name][[1, 0]]
    return layer


def rotary_reordered(weights, config):
    names, layer = find(weights, r"self_attn\.(q_proj|k_proj|q_b_proj|kv_a_proj_with_mqa)\.")
    size = config.get("qk_rope_head_dim") or config.get("head_dim")
    size = size or config["hidden_size"] // config["num_attention_heads"]
    order = np.arange(size).reshape(2, -1).T.ravel()
    for name in names:
        # Latent attention turns only the end of each head.
        head = size + config.get("qk_nope_head_dim", 0) if "kv_a" not in name else len(weights[name])
        heads = weights[name].reshape(-1, head, *weights[name].shape[1:])
        heads[:, -size:] = heads[:, -size:][:, order]
    return layer


def norm_offset_dropped(weights, config):
    (name,), layer = find(weights, r"input_layernorm\.weight")
    weights[name] -= 1
    return layer


def query_scale_dropped(weights, config):
    (name,), layer = find(weights, r"self_attn\.q_proj\.weight")
    weights[name] *= (len(weights[name]) / config["num_attention_heads"]) ** 0.5
    return layer


def nan(weights, config):
    (name,), layer = find(weights, r"self_attn\.o_proj\.weight")
    weights[name][3, 5] = np.nan
    return layer


def faults_of(family):
    rest = {experts_swapped: ROUTED, norm_offset_dropped: NORM_OFFSET, query_scale_dropped: SCALED_QUERY}
    return [layers_swapped, transposed, rotary_reordered, nan, *(f for f in rest if family in rest[f])]
