"""The shapes of DeepSeek V4, under the names that DeepSeek publishes."""

import math
from typing import Any

from benchmarks.shapes import FP8_BLOCK, Model

FP4_BLOCK = 32
STREAMS, HEAD, INDEX_HEADS, INDEX_HEAD, GROUP_RANK, HASH_LAYERS = 4, 512, 64, 128, 1024, 3


def add_linear(model: Model, name: str, outputs: int, inputs: int) -> None:
    if "quantization_config" not in model.config:
        model.add(f"{name}.weight", outputs, inputs)
    elif ".experts." in name:
        model.add(f"{name}.weight", outputs, inputs // 2, dtype="I8")
        model.add(f"{name}.scale", outputs, inputs // FP4_BLOCK, dtype="F8_E8M0")
    else:
        grid = (math.ceil(outputs / FP8_BLOCK), math.ceil(inputs / FP8_BLOCK))
        model.add(f"{name}.weight", outputs, inputs, dtype="F8_E4M3")
        model.add(f"{name}.scale", *grid, dtype="F8_E8M0")


def add_mixer(model: Model, name: str, outputs: int, scales: int) -> None:
    model.add(f"{name}_fn", outputs, STREAMS * model.config["hidden_size"], dtype="F32")
    model.add(f"{name}_base", outputs, dtype="F32")
    model.add(f"{name}_scale", scales, dtype="F32")


def add_compressor(model: Model, name: str, ratio: int, head: int) -> None:
    width = 2 * head if ratio == 4 else head
    model.add(f"{name}.wkv.weight", width, model.config["hidden_size"])
    model.add(f"{name}.wgate.weight", width, model.config["hidden_size"])
    model.add(f"{name}.norm.weight", head)
    model.add(f"{name}.ape", ratio, width, dtype="F32")


def add_attention(model: Model, name: str, ratio: int) -> None:
    sizes = ("hidden_size", "num_attention_heads", "q_lora_rank", "o_groups")
    hidden, heads, q_rank, groups = (model.config[size] for size in sizes)
    add_linear(model, f"{name}.wq_a", q_rank, hidden)
    add_linear(model, f"{name}.wq_b", heads * HEAD, q_rank)
    add_linear(model, f"{name}.wkv", HEAD, hidden)
    add_linear(model, f"{name}.wo_a", groups * GROUP_RANK, heads * HEAD // groups)
    add_linear(model, f"{name}.wo_b", hidden, groups * GROUP_RANK)
    model.add(f"{name}.q_norm.weight", q_rank)
    model.add(f"{name}.kv_norm.weight", HEAD)
    model.add(f"{name}.attn_sink", heads, dtype="F32")
    if ratio:
        add_compressor(model, f"{name}.compressor", ratio, HEAD)
    if ratio == 4:
        add_compressor(model, f"{name}.indexer.compressor", ratio, INDEX_HEAD)
        add_linear(model, f"{name}.indexer.wq_b", INDEX_HEADS * INDEX_HEAD, q_rank)
        model.add(f"{name}.indexer.weights_proj.weight", INDEX_HEADS, hidden)


def add_layer(model: Model, name: str, ratio: int, is_hashed: bool) -> None:
    sizes = ("hidden_size", "moe_intermediate_size", "n_routed_experts", "vocab_size", "num_experts_per_tok")
    hidden, width, experts, vocab, chosen = (model.config[size] for size in sizes)
    for block in ("attn", "ffn"):
        model.add(f"{name}.{block}_norm.weight", hidden)
        add_mixer(model, f"{name}.hc_{block}", STREAMS * (2 + STREAMS), 3)
    add_attention(model, f"{name}.attn", ratio)
    model.add(f"{name}.ffn.gate.weight", experts, hidden)
    if is_hashed:
        model.add(f"{name}.ffn.gate.tid2eid", vocab, chosen, dtype="I64")
    else:
        model.add(f"{name}.ffn.gate.bias", experts, dtype="F32")
    for mlp in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
        add_linear(model, f"{name}.ffn.{mlp}.w1", width, hidden)
        add_linear(model, f"{name}.ffn.{mlp}.w2", hidden, width)
        add_linear(model, f"{name}.ffn.{mlp}.w3", width, hidden)


def deepseek4(layers: int, **fields: Any) -> Model:
    """A model with an odd number of layers, and one prediction layer."""
    ratios = [128, 128, 4, *[128, 4] * ((layers - HASH_LAYERS) // 2)]
    config: dict[str, Any] = dict(model_type="deepseek_v4", architectures=["DeepseekV4ForCausalLM"])
    config |= dict(torch_dtype="bfloat16", vocab_size=129_280, num_hidden_layers=layers, head_dim=HEAD)
    config |= dict(compress_ratios=[*ratios, 0], num_hash_layers=HASH_LAYERS, num_nextn_predict_layers=1)
    config |= dict(num_experts_per_tok=6, hc_mult=STREAMS, o_lora_rank=GROUP_RANK, qk_rope_head_dim=64)
    config |= dict(index_n_heads=INDEX_HEADS, index_head_dim=INDEX_HEAD, max_position_embeddings=1_048_576)
    config["rope_scaling"] = dict(type="yarn", factor=16, original_max_position_embeddings=65_536)
    model = Model(config | fields, {})
    hidden = model.config["hidden_size"]
    for name in ("embed", "head"):
        model.add(f"{name}.weight", model.config["vocab_size"], hidden)
    for i, ratio in enumerate(ratios):
        add_layer(model, f"layers.{i}", ratio, i < HASH_LAYERS)
    add_layer(model, "mtp.0", 0, is_hashed=False)
    for part in ("e", "h"):
        model.add(f"mtp.0.{part}norm.weight", hidden)
        add_linear(model, f"mtp.0.{part}_proj", hidden, hidden)
    for prefix in ("", "mtp.0."):
        model.add(f"{prefix}norm.weight", hidden)
        add_mixer(model, f"{prefix}hc_head", STREAMS, 1)
    return model


def deepseek4_4gb() -> Model:
    """A small one in bfloat16, which comes back bit for bit."""
    sizes = dict(hidden_size=2048, num_attention_heads=16, q_lora_rank=1024, o_groups=4)
    return deepseek4(7, moe_intermediate_size=1024, n_routed_experts=24, **sizes)


def deepseek4_1600b() -> Model:
    """DeepSeek-V4-Pro itself, with experts in FP4 and the other matrices in FP8."""
    sizes = dict(hidden_size=7168, num_attention_heads=128, q_lora_rank=1536, o_groups=16, index_topk=1024)
    routing = dict(moe_intermediate_size=3072, n_routed_experts=384, routed_scaling_factor=2.5)
    scheme = dict(quant_method="fp8", fmt="e4m3", scale_fmt="ue8m0", weight_block_size=[FP8_BLOCK] * 2)
    return deepseek4(61, quantization_config=scheme, expert_dtype="fp4", **sizes, **routing)
