"""Models of the very class that their config names, which for a multimodal one is not the causal LM's."""

import json
import warnings

import peft
import torch
import transformers

from support.forked import forked
from support.weights import read_config

FLOAT32 = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")


def class_of(config):
    return getattr(transformers, config["architectures"][0])


@forked
@torch.no_grad()
def make_model(folder, config):
    """Writes a random model, tower and all, as transformers saves it, but with config.json as it is given."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = class_of(config)(transformers.AutoConfig.from_pretrained(folder))
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.copy_(torch.randn_like(weight) / weight.shape[-1] ** 0.5)
    model.bfloat16().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    model, found = class_of(read_config(folder)).from_pretrained(folder, output_loading_info=True, **FLOAT32)
    assert not any(found.values()), found
    return model


@forked
def require_loads(folder):
    load(folder)


@forked
@torch.no_grad()
def logits(folder, ids, adapter=None):
    model = load(folder)
    if adapter:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(model, adapter)
    return model(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()


@forked
@torch.no_grad()
def make_adapter(base, folder, ids):
    """Saves a random adapter of the text model's output projections, and returns its logits."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=r"(?!.*vis).*self_attn\.o_proj")
    model = peft.get_peft_model(load(base), config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()
