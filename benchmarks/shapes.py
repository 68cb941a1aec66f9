"""The config.json and the tensors of models at real sizes, as they are published. No values."""

import math
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]
Tensors = dict[str, tuple[str, Shape]]  # name -> (safetensors dtype, shape)

ITEM_BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1, "I8": 1, "F8_E8M0": 1, "I64": 8}
FP8_BLOCK = 128


@dataclass
class Model:
    config: dict[str, Any]
    tensors: Tensors

    def size(self, name: str) -> int:
        dtype, shape = self.tensors[name]
        return ITEM_BYTES[dtype] * math.prod(shape)

    def add(self, name: str, *shape: int, dtype: str = "BF16") -> None:
        self.tensors[name] = (dtype, shape)

    def add_linear(self, name: str, outputs: int, inputs: int) -> None:
        if self.config.get("quantization_config", {}).get("quant_method") == "fp8":
            self.add(f"{name}.weight", outputs, inputs, dtype="F8_E4M3")
            grid = (math.ceil(outputs / FP8_BLOCK), math.ceil(inputs / FP8_BLOCK))
            self.add(f"{name}.weight_scale_inv", *grid, dtype="F32")
        else:
            self.add(f"{name}.weight", outputs, inputs)
        if self.config.get("attention_bias"):
            self.add(f"{name}.bias", outputs)

    def add_mlp(self, name: str, width: int) -> None:
        hidden = self.config["hidden_size"]
        self.add_linear(f"{name}.gate_proj", width, hidden)
        self.add_linear(f"{name}.up_proj", width, hidden)
        self.add_linear(f"{name}.down_proj", hidden, width)

    def add_attention(self, layer: str) -> None:
        hidden, head = self.config["hidden_size"], self.config["head_dim"]
        queries, keys = (head * self.config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
        self.add_linear(f"{layer}.self_attn.q_proj", queries, hidden)
        self.add_linear(f"{layer}.self_attn.k_proj", keys, hidden)
        self.add_linear(f"{layer}.self_attn.v_proj", keys, hidden)
        self.add_linear(f"{layer}.self_attn.o_proj", hidden, queries)
        if self.config["model_type"].startswith("qwen3"):
            self.add(f"{layer}.self_attn.q_norm.weight", head)
            self.add(f"{layer}.self_attn.k_norm.weight", head)


def skeleton(
    model_type: str, hidden: int, mlp: int, layers: int, heads: int, **fields: Any
) -> tuple[Model, list[str]]:
    """A model with only the tensors that all families have, and the names of its layers."""
    config = dict(model_type=model_type, torch_dtype="bfloat16", hidden_act="silu", rms_norm_eps=1e-6)
    config |= dict(hidden_size=hidden, intermediate_size=mlp, num_hidden_layers=layers)
    config |= dict(num_attention_heads=heads, num_key_value_heads=8, head_dim=128, rope_theta=1_000_000)
    model = Model(config | dict(vocab_size=151_936, tie_word_embeddings=False) | fields, {})
    model.add("model.embed_tokens.weight", model.config["vocab_size"], hidden)
    model.add("model.norm.weight", hidden)
    if not model.config["tie_word_embeddings"]:
        model.add("lm_head.weight", model.config["vocab_size"], hidden)
    names = [f"model.layers.{i}" for i in range(layers)]
    for layer in names:
        model.add(f"{layer}.input_layernorm.weight", hidden)
        model.add(f"{layer}.post_attention_layernorm.weight", hidden)
    return model, names


def dense(model_type: str, hidden: int, mlp: int, layers: int, heads: int, **fields: Any) -> Model:
    """A Llama or a Qwen3."""
    model, names = skeleton(model_type, hidden, mlp, layers, heads, **fields)
    for layer in names:
        model.add_attention(layer)
        model.add_mlp(f"{layer}.mlp", mlp)
    return model


def qwen3_moe(
    layers: int, vocab: int = 151_936, hidden: int = 2048, width: int = 768, experts: int = 128
) -> Model:
    """By default Qwen3-30B-A3B with fewer layers. A stacked expert tensor takes 403 MB a layer."""
    routing = dict(
        num_experts=experts, num_experts_per_tok=8, moe_intermediate_size=width, norm_topk_prob=True
    )
    model, names = skeleton("qwen3_moe", hidden, 6144, layers, 32, vocab_size=vocab, **routing)
    for layer in names:
        model.add_attention(layer)
        model.add(f"{layer}.mlp.gate.weight", experts, hidden)
        for expert in range(experts):
            model.add_mlp(f"{layer}.mlp.experts.{expert}", width)
    return model


def gpt_oss_mxfp4(layers: int, vocab: int) -> Model:
    """gpt-oss-20b with fewer layers."""
    hidden, experts = 2880, 32
    fields: dict[str, Any] = dict(vocab_size=vocab, head_dim=64, attention_bias=True, sliding_window=128)
    fields |= dict(num_local_experts=experts, num_experts_per_tok=4, swiglu_limit=7.0, rope_theta=150_000)
    fields |= dict(layer_types=["sliding_attention", "full_attention"] * (layers // 2))
    fields |= yarn(32, truncate=False) | dict(quantization_config=dict(quant_method="mxfp4"))
    model, names = skeleton("gpt_oss", hidden, hidden, layers, 64, **fields)
    for layer in names:
        model.add_attention(layer)
        model.add(f"{layer}.self_attn.sinks", 64)
        model.add_linear(f"{layer}.mlp.router", experts, hidden)
        for part, outputs in (("gate_up_proj", 2 * hidden), ("down_proj", hidden)):
            name = f"{layer}.mlp.experts.{part}"
            model.add(f"{name}_blocks", experts, outputs, hidden // 32, 16, dtype="U8")
            model.add(f"{name}_scales", experts, outputs, hidden // 32, dtype="U8")
            model.add(f"{name}_bias", experts, outputs)
    return model


def deepseek3_fp8(
    hidden: int = 7168,
    mlp: int = 18_432,
    layers: int = 61,
    dense_layers: int = 3,
    heads: int = 128,
    experts: int = 256,
    width: int = 2048,
    vocab: int = 129_280,
) -> Model:
    """By default DeepSeek V3 itself, less its multi-token-prediction layer."""
    q_rank, kv_rank, nope, rope, value = 1536, 512, 128, 64, 128
    fields: dict[str, Any] = dict(vocab_size=vocab, num_key_value_heads=heads, rope_theta=10_000)
    fields |= dict(q_lora_rank=q_rank, kv_lora_rank=kv_rank, first_k_dense_replace=dense_layers)
    fields |= dict(qk_nope_head_dim=nope, qk_rope_head_dim=rope, v_head_dim=value, n_shared_experts=1)
    fields |= dict(n_routed_experts=experts, num_experts_per_tok=8, moe_intermediate_size=width)
    fields |= dict(n_group=8, topk_group=4, topk_method="noaux_tc", scoring_func="sigmoid")
    fields |= dict(norm_topk_prob=True, routed_scaling_factor=2.5, num_nextn_predict_layers=0)
    fields |= yarn(40, mscale=1.0, mscale_all_dim=1.0)
    fields["quantization_config"] = dict(quant_method="fp8", fmt="e4m3", weight_block_size=[FP8_BLOCK] * 2)
    model, names = skeleton("deepseek_v3", hidden, mlp, layers, heads, **fields)
    del model.config["head_dim"]
    for layer in names:
        model.add_linear(f"{layer}.self_attn.q_a_proj", q_rank, hidden)
        model.add(f"{layer}.self_attn.q_a_layernorm.weight", q_rank)
        model.add_linear(f"{layer}.self_attn.q_b_proj", heads * (nope + rope), q_rank)
        model.add_linear(f"{layer}.self_attn.kv_a_proj_with_mqa", kv_rank + rope, hidden)
        model.add(f"{layer}.self_attn.kv_a_layernorm.weight", kv_rank)
        model.add_linear(f"{layer}.self_attn.kv_b_proj", heads * (nope + value), kv_rank)
        model.add_linear(f"{layer}.self_attn.o_proj", hidden, heads * value)
    for layer in names[:dense_layers]:
        model.add_mlp(f"{layer}.mlp", mlp)
    for layer in names[dense_layers:]:
        model.add(f"{layer}.mlp.gate.weight", experts, hidden)
        model.add(f"{layer}.mlp.gate.e_score_correction_bias", experts, dtype="F32")
        model.add_mlp(f"{layer}.mlp.shared_experts", width)
        for expert in range(experts):
            model.add_mlp(f"{layer}.mlp.experts.{expert}", width)
    return model


def yarn(factor: int, **fields: Any) -> dict[str, Any]:
    scaling = dict(rope_type="yarn", factor=factor, original_max_position_embeddings=4096)
    scaling |= dict(beta_fast=32, beta_slow=1)
    return dict(max_position_embeddings=4096 * factor, rope_scaling=scaling | fields)


def small_tensors(count: int) -> Model:
    """No model at all: that many tensors of 1 KiB."""
    return Model({}, {f"blocks.{i // 10}.part_{i % 10}.weight": ("BF16", (16, 32)) for i in range(count)})
