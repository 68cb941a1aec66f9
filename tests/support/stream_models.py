"""Tiny models with prediction layers, shared indexers or several residual streams, as they are published."""

import json
import re

import numpy as np

from support import stock_transformers
from support.families import FAMILIES, decoder, indexed, nested, yarn
from support.weights import BF16, read_config, read_weights, write_model

# It reaches past the 128 tokens that DeepSeek V4 pools into one key.
LONG_PROMPT = [[(7 + 29 * i + i * i // 7) % 96 + 3 for i in range(160)]]
PUBLISHED_IN_FLOAT32 = re.compile(r"hc_|sink|\.ape|gate\.bias")


def deepseek4(**fields):
    config = decoder("deepseek_v4", 48, 6, 1, 0, 5, head_dim=16, qk_rope_head_dim=4, rms_norm_eps=1e-6)
    del config["intermediate_size"]
    config |= dict(q_lora_rank=20, o_groups=2, o_lora_rank=10, sliding_window=7, hc_mult=3, swiglu_limit=1.5)
    config |= dict(moe_intermediate_size=18, n_routed_experts=5, num_experts_per_tok=2, num_hash_layers=1)
    config |= dict(index_n_heads=22, index_head_dim=12, index_topk=7, compress_ratios=[0, 128, 4, 128, 4, 0])
    config |= dict(rope_theta=1e3, compress_rope_theta=5e3, hc_sinkhorn_iters=3, routed_scaling_factor=2.0)
    return config | yarn(64, 16.0, type="yarn") | dict(num_nextn_predict_layers=1) | fields


def hy4(**fields):
    config = indexed("hy_v4", n_group=1, topk_group=1, rope_scaling=None, rms_norm_eps=1e-5)
    del config["first_k_dense_replace"]
    config |= dict(num_hidden_layers=6, indexer_types=["full", *2 * ["full", "shared"], "full"])
    return config | dict(hc_mult=3, swiglu_limit=1.5) | fields


def deepseek4_1():
    config = deepseek4(model_type="deepseek_v41_text", num_hidden_layers=9, num_nextn_predict_layers=0)
    del config["num_hash_layers"]
    config |= dict(compress_ratios=[0, 0, 2, 2, 2, 2, 1, 1, 1], kv_source_layer_ids=[2, 4, 6])
    config |= dict(index_source_layer_ids=[2, 4, 6, 7, 8], candidate_source_layer_id=6)
    config |= dict(
        candidate_topk_blocks=4, candidate_block_size=3, engram_layer_ids=[1], engram_vocab_size=50
    )
    config |= dict(engram_max_ngram_size=3, engram_n_heads=2, engram_head_dim=6, engram_pad_token_id=2)
    rows = 53 + 59 + 61 + 67  # Each head has the next prime.
    config |= dict(engram_num_embeddings=[rows], engram_compressed_vocab_size=112)
    return nested("deepseek_v41", config, architectures=["DeepseekV41ForCausalLM"])


PREDICTING = dict(num_nextn_predict_layers=1)
CONFIGS = {
    "deepseek3": FAMILIES["deepseek3"] | PREDICTING | dict(num_hidden_layers=3),
    "deepseek3.2": FAMILIES["deepseek3.2"] | PREDICTING,
    "glm5.1": FAMILIES["glm5.1"] | PREDICTING,
    "glm5.2": FAMILIES["glm5.1"] | PREDICTING | dict(num_hidden_layers=5, index_topk_pattern="FFSFSF"),
    "deepseek4": deepseek4(),
    "hy4": hy4(),
    "deepseek4.1": deepseek4_1(),
}
MODEL_NAMES = {
    "deepseek3": "deepseek3-671b",
    "deepseek3.2": "deepseek3.2-671b",
    "glm5.1": "glm5.1-744b",
    "glm5.2": "glm5.2-744b",
    "deepseek4": "deepseek4-284b",
    "hy4": "hy4-preview",
    "deepseek4.1": "deepseek4.1-flash-mini",  # MaxText expects the files of the large one to be quantized.
}
# What turns the names of save_pretrained into the published ones.
PUBLISHED = dict(
    deepseek_v4=[
        (r"^model\.", ""),
        ("embed_tokens", "embed"),
        (r"hc_head\.hc_", "hc_head_"),
        (r"attn\.norm", "attn.kv_norm"),
    ],
    hy_v4=[
        (r"hc_pre\.hc_head\.", "hc_head."),
        (r"hc_pre\.(\w+_layer)", r"\1.hc_pre"),
        (r"(mlp|experts)\.linear_gate", r"\1.gate_proj"),
    ],
)


def random_weights(shapes, rng):
    return {
        name: rng.normal(*((1, 0.25) if len(shape) == 1 else (0, shape[-1] ** -0.5)), shape).astype(BF16)
        for name, shape in shapes.items()
    }


def add_prediction(weights, config, rng):
    """Turns the last layer into a prediction layer."""
    hidden, last = config["hidden_size"], f"model.layers.{config['num_hidden_layers']}."
    shapes = {"enorm.weight": (hidden,), "hnorm.weight": (hidden,)}
    if config["model_type"] == "deepseek_v4":
        for name in [name for name in weights if f"model.{name}".startswith(last)]:
            weights[f"mtp.0.{name.split('.', 2)[2]}"] = weights.pop(name)
        shapes |= {
            "norm.weight": (hidden,),
            "e_proj.weight": (hidden, hidden),
            "h_proj.weight": (hidden, hidden),
        }
        shapes |= {name: weights[name].shape for name in weights if name.startswith("hc_head")}
        last = "mtp.0."
    else:
        shapes |= {"shared_head.norm.weight": (hidden,), "eh_proj.weight": (hidden, 2 * hidden)}
    weights |= {last + name: array for name, array in random_weights(shapes, rng).items()}
    if config["model_type"] in ("deepseek_v3", "deepseek_v32"):
        weights[f"{last}embed_tokens.weight"] = weights["model.embed_tokens.weight"]
        weights[f"{last}shared_head.head.weight"] = weights["lm_head.weight"]


def from_transformers(folder, config, rng):
    predictions = config["num_nextn_predict_layers"]
    deeper = config | dict(num_hidden_layers=config["num_hidden_layers"] + predictions)
    weights = {}
    for name, array in read_weights(stock_transformers.make_model(folder, deeper)).items():
        for old, new in PUBLISHED.get(config["model_type"], ()):
            name = re.sub(old, new, name)
        weights[name] = array
    if predictions:
        add_prediction(weights, config, rng)
    if "index_topk_pattern" in config:
        config = config | dict(index_topk_pattern=config["index_topk_pattern"][: config["num_hidden_layers"]])
    return config | dict(architectures=read_config(folder)["architectures"]), weights


def deepseek4_1_shapes(config):
    """The sizes are those of deepseek4_1()."""
    shapes = {"embed.weight": (112, 48), "head.weight": (112, 48), "norm.weight": (48,)}
    for i, ratio in enumerate(config["compress_ratios"]):
        linear = {"attn.wq_a": (20, 48), "attn.wq_b": (96, 20), "attn.wkv": (16, 48), "attn.wo_a": (20, 48)}
        linear |= {"attn.wo_b": (48, 20), "attn.q_norm": (20,), "attn.kv_norm": (16,), "ffn.gate": (5, 48)}
        linear |= {"attn_norm": (48,), "ffn_norm": (48,)}
        bare = {"attn.attn_sink": (6,), "ffn.gate.bias": (5,)}
        for block in ("attn", "ffn"):
            bare |= {f"hc_{block}_fn": (15, 144), f"hc_{block}_base": (15,), f"hc_{block}_scale": (3,)}
        for mlp in ("shared_experts", *(f"experts.{expert}" for expert in range(5))):
            linear |= {f"ffn.{mlp}.w1": (18, 48), f"ffn.{mlp}.w2": (48, 18), f"ffn.{mlp}.w3": (18, 48)}
        if i in config["kv_source_layer_ids"]:
            linear |= {"attn.compressor.wkv": (16, 48), "attn.compressor.norm": (16,)}
            linear |= {"attn.indexer.wk": (12, 16), "attn.indexer.k_norm": (12,)}
            linear |= {"attn.compressor.wgate": (16, 48)} if ratio > 1 else {}
        if i in config["index_source_layer_ids"]:
            linear |= {"attn.indexer.wq_b": (22 * 12, 20), "attn.indexer.weights_proj": (22, 48)}
        if i in config["engram_layer_ids"]:
            linear |= {"engram.embed": (config["engram_num_embeddings"][0], 6), "engram.wkv": (4 * 48, 24)}
            bare |= {"engram.q_weight": (3, 48), "engram.k_weight": (3, 48)}
        shapes |= {f"layers.{i}.{name}.weight": shape for name, shape in linear.items()}
        shapes |= {f"layers.{i}.{name}": shape for name, shape in bare.items()}
    return shapes


def make_model(folder, config):
    """Writes a random model to folder/hf, and returns that."""
    rng = np.random.default_rng(0)
    if config["model_type"] == "deepseek_v41":
        weights = random_weights(deepseek4_1_shapes(config["text_config"]), rng)
    else:
        config, weights = from_transformers(folder / "saved", config, rng)
    for name, array in weights.items():
        if name.endswith("tid2eid"):
            order = rng.random((len(array), config["n_routed_experts"])).argsort()
            weights[name] = order[:, : array.shape[1]]
        elif PUBLISHED_IN_FLOAT32.search(name):
            weights[name] = (array.astype("f8") * rng.normal(1, 0.01, array.shape)).astype("f4")
        elif "weights_proj" in name and config["model_type"] == "deepseek_v4":
            weights[name] = array.astype(BF16)
    model = write_model(folder / "hf", config, weights)
    if config["model_type"] == "deepseek_v41":  # MaxText hashes n-grams of the tokens' texts.
        words = dict(type="WordLevel", vocab={f"w{i}": i for i in range(112)}, unk_token="w0")
        (model / "tokenizer.json").write_text(json.dumps(dict(version="1.0", added_tokens=[], model=words)))
        (model / "tokenizer_config.json").write_text(
            json.dumps(dict(tokenizer_class="PreTrainedTokenizerFast"))
        )
    return model
