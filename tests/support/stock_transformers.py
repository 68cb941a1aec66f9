"""transformers, as the maker of input models and the judge of exported ones."""

import copy
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
import transformers.modeling_utils  # Slow to import, so do it before the forks.
import transformers.models.llama.modeling_llama

from support.forked import forked
from support.weights import BF16, read_config, read_weights, write_model

# Starts of names: as transformers saves a model that it made from a config, and as they are published.
PUBLISHED_PREFIXES = {
    "gemma3": ("vision_tower.", "vision_tower.vision_model."),
    "llama4": ("", "language_model."),
    "qwen3_5_moe": ("model.", "model.language_model."),
}
PUBLISHED_FUSED = ("gemma4", "gpt_oss", "llama4", "qwen3_5_moe", "qwen3_vl_moe")
FLOAT32_WEIGHTS = ("e_score", "indexer.k_norm", "indexer.weights_proj")


def distribution(name, shape, model_type, hidden):
    """A mean and a deviation under which activations stay near 1 and every weight shows in the logits."""
    gemma = model_type.startswith("gemma")
    if name.endswith(("sinks", "A_log")):
        return 0, 1
    if "bias" in name:
        return 0, 0.05 if "e_score" in name else 0.2
    if "conv1d" in name:
        return 0, 0.5
    if len(shape) > 1:
        return 0, hidden**-0.5
    if name.endswith("layer_scalar"):
        return 1, 0.05
    # Some norms are damped, or a deep stack would magnify rounding errors.
    scale = 0.4 if "linear_attn" in name or (gemma and ("q_norm" in name or "post_" in name)) else 1
    adds_one = model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
    is_plain = any(word in name for word in ("linear_attn", "vision_tower", "visual"))
    return scale - (adds_one and not is_plain), scale / 4


def has_qwen_tower(config):
    return config["model_type"].startswith("qwen") and bool(config.get("vision_config"))


def auto_class(config):
    """The causal LM of a Qwen has no tower, and Qwen3-VL and GLM-5.3 have no causal LM."""
    whole = has_qwen_tower(config) or config["model_type"] == "glm5_next"
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


@forked
def make_model(folder, config):
    """Writes a random bfloat16 model under its published names."""
    model_type = config["model_type"]
    model = auto_class(config).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved, save_original_format=model_type not in PUBLISHED_FUSED)
        initial = read_weights(Path(saved))
    shapes = {name: array.shape for name, array in initial.items()}
    hidden = config.get("text_config", config)["hidden_size"]
    old, new = ("", "") if has_qwen_tower(config) else PUBLISHED_PREFIXES.get(model_type, ("", ""))
    rng = np.random.default_rng(list(json.dumps(config).encode()))
    weights = {}
    for name, shape in sorted(shapes.items()):
        values = rng.normal(*distribution(name, shape, model_type, hidden), shape)
        # Gemma's w + 1 cannot be undone below 2^-16, even in float32; other tests look at that.
        values = np.copysign(np.maximum(np.abs(values), 2**-12), values)
        published = new + name.removeprefix(old) if name.startswith(old) else name
        if model_type == "qwen3_vl_moe" and ".experts." in name:
            values = np.ascontiguousarray(values.swapaxes(1, 2))
        is_wide = any(word in name for word in FLOAT32_WEIGHTS)
        weights[published] = values.astype(np.float32 if is_wide else BF16)
        if name.endswith(("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")):
            weights[published] = initial[name]  # These follow from the config.
    return write_model(folder, dict(config, architectures=[type(model).__name__]), weights)


def load(folder):
    """The model in float32. A missing, unexpected or misshapen key is an error."""
    model, found = auto_class(read_config(Path(folder))).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(found.values()), found
    return model


@forked
@torch.no_grad()
def logits(folder, ids):
    return load(folder)(torch.tensor(ids), use_cache=False).logits.numpy()


@forked
@torch.no_grad()
def image_features(folder, patches, grid):
    """What a Qwen's tower makes of one image: its tokens, and then those of each deepstack layer."""
    out = load(folder).model.visual(torch.tensor(patches), grid_thw=torch.tensor([grid]))
    return np.stack([out.pooler_output, *(getattr(out, "deepstack_features", None) or ())])


@forked
def chat(folder, question):
    """The greedy answer, through the folder's own tokenizer, chat template and generation config."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    turns = [dict(role="user", content=question)]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(load(folder).generate(**prompt, max_new_tokens=12, do_sample=False)[0])


@forked
def respelled_config(folder):
    """The folder's config.json as this release of transformers would save it."""
    return json.loads(transformers.AutoConfig.from_pretrained(folder).to_json_string())


@forked
def save_fused(folder, destination):
    """Saves a model as transformers holds it in memory, with each layer's experts in two tensors."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for weight in model.parameters():  # transformers widens DeepSeek's router as it loads it.
        weight.data = weight.data.bfloat16()
    model.save_pretrained(destination, save_original_format=False)
    return destination


@forked
def record(folder, file, ids, dtype=torch.float32):
    """A reference for `verify`, with each layer's hidden state."""
    import tensorferry

    tensorferry.record_logits(load(folder).to(dtype), file, ids)
    return file


@forked
def greedy(folder, ids, count):
    """The new tokens, up to and with a stop token."""
    prompt = torch.tensor([ids])
    options = dict(attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
    return load(folder).generate(prompt, **options)[0, len(ids) :].tolist()
