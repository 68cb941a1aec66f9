"""PEFT, as the maker of adapters and the judge of exported ones."""

import warnings

import peft
import torch

from support.forked import forked
from support.stock_transformers import load

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def dense_layers(model):
    """As `target_modules`, this stands for all those of the text model but the head and the routers."""
    linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    return [
        name for name in linear if not any(word in name for word in ("vision", "visual", "lm_head", "router"))
    ]


@forked
@torch.no_grad()
def make_adapter(base, folder, ids, tokens=None, **config):
    """Saves an adapter with random weights, and returns its logits. `tokens` resizes the vocabulary."""
    torch.manual_seed(0)
    model = load(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    if callable(config.get("target_modules")):
        config["target_modules"] = config["target_modules"](model)
    usual = dict(r=4, lora_alpha=8, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | config)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=True if tokens else "auto")
    return model(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()


def with_adapter(base, adapter):
    """The adapter's tensors must be just those that its config makes PEFT expect."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = peft.PeftModel.from_pretrained(load(base), adapter)
    assert sum(".lora_" in name for name in model.state_dict()) == len(peft.load_peft_weights(adapter))
    return model


@forked
@torch.no_grad()
def logits(base, adapter, ids):
    return with_adapter(base, adapter)(input_ids=torch.tensor(ids), use_cache=False).logits.numpy()


@forked
def merged_weights(base, adapter):
    """In float32."""
    model = with_adapter(base, adapter).merge_and_unload()
    return {name: weight.numpy() for name, weight in model.state_dict().items()}
