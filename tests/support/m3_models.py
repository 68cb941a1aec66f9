"""Tiny models of Qwen3.8-Flash-Next, GLM-5.3 and Kimi K3, and how stock MaxText converts and runs them."""

import functools
import json
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from maxtext.checkpoint_conversion.utils.hf_shape import KIMI_K3_HF_WEIGHTS_TO_SHAPE
from maxtext.configs import pyconfig

from support import stock_converter, stock_maxtext, stock_transformers
from support.families import TOKENS, cycle, decoder, nested, qwen_tower
from support.forked import forked
from support.weights import BF16, read_config, read_weights, write_model, write_weights


def flash_next(**fields):
    text = decoder("qwen4_exp_text", 48, 6, 2, 0, 8, head_dim=32, rms_norm_eps=1e-6)
    del text["intermediate_size"]
    text |= dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=20, hc_count=3, hc_lowrank=14)
    text |= dict(shared_expert_intermediate_size=26, output_gate_type="sigmoid", mtp_num_hidden_layers=1)
    text |= dict(linear_num_key_heads=3, linear_key_head_dim=10)
    text |= dict(linear_num_value_heads=6, linear_value_head_dim=12)
    text |= dict(indexer_n_heads=22, indexer_kv_heads=1, indexer_head_dim=16)
    text |= dict(indexer_budget=8, indexer_compress_ratio=2, layer_types=cycle(8, 4, "linear_attention"))
    text |= dict(ple_layer_ids=[2], ple_embed_dim=36, heads_per_ngram=2, ngram_vocab_size_base=50, seed=77)
    text |= dict(make_ngram_vocab_size_divisible_by=12, split_ngram_parts=3)
    text["rope_parameters"] = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25)
    text["rope_parameters"] |= dict(mrope_interleaved=True, mrope_section=[2, 1, 1])
    return text | fields


def glm5_3(**fields):
    """MaxText has no arguments for the sizes of its linear attention, so they are the published ones."""
    text = decoder("glm5_next_text", 32, 4, 4, 44, 6, mlp_layer_types=["dense", *5 * ["sparse"]])
    text |= dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=18, n_shared_experts=2)
    text |= dict(n_group=3, topk_group=2, swiglu_limit=1.5, hc_mult=3, hc_sinkhorn_iters=4)
    text |= dict(q_lora_rank=28, kv_lora_rank=20, qk_nope_head_dim=10, v_head_dim=14)
    text |= dict(index_n_heads=22, index_head_dim=12, index_topk=8, index_kpool=4, num_nextn_predict_layers=1)
    tower = dict(depth=1, hidden_size=16, num_heads=2, intermediate_size=8, out_hidden_size=32, patch_size=2)
    return nested("glm5_next", text | fields, vision_config=tower | dict(projection_intermediate_size=8))


def kimi_k3(**fields):
    text = decoder("kimi_linear", 48, 4, 4, 72, 13, hidden_act="situ", attn_res_block_size=3)
    text |= dict(activation_situ_beta=4.0, activation_situ_linear_beta=25.0, first_k_dense_replace=1)
    text |= dict(q_lora_rank=28, kv_lora_rank=20, qk_nope_head_dim=10, qk_rope_head_dim=6, v_head_dim=14)
    text |= dict(mla_use_nope=True, mla_use_output_gate=True, latent_moe_use_norm=True)
    text |= dict(num_experts=5, num_experts_per_token=2, num_shared_experts=2, moe_intermediate_size=18)
    linear = dict(num_heads=4, head_dim=16, short_conv_kernel_size=3, full_attn_layers=[4, 8, 12, 13])
    linear |= dict(gate_lower_bound=-5.0, use_full_rank_gate=True)
    text |= dict(routed_expert_hidden_size=24, linear_attn_config=linear)
    return nested("kimi_k3", text | fields, architectures=["KimiK3ForConditionalGeneration"])


CONFIGS = {
    "qwen3.8-flash-next": nested("qwen4_exp", flash_next(), vision_config=qwen_tower()),
    "glm5.3-flash": glm5_3(),
    "kimi-k3": kimi_k3(),
}


def random_weights(shapes, config):
    rng = np.random.default_rng(list(json.dumps(config).encode()))
    hidden = config.get("text_config", config)["hidden_size"]
    return {
        name: rng.normal(
            *stock_transformers.distribution(name, shape, config["model_type"], hidden), shape
        ).astype(np.float32 if name.endswith(("A_log", "dt_bias", "correction_bias")) else BF16)
        for name, shape in shapes.items()
    }


def prediction_shapes(weights, text):
    """transformers saves no prediction layer. It is a layer with full attention, and a few tensors more."""
    embed = text["hidden_size"]

    def like(module):
        return {name.split(module)[1]: array.shape for name, array in weights.items() if module in name}

    layer = {name: shape for name, shape in like("layers.3.").items() if not name.startswith("hc_")}
    if text["model_type"] == "glm5_next_text":
        layer |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), (embed,))
        layer["eh_proj.weight"] = (embed, 2 * embed)
        return {f"model.language_model.layers.{text['num_hidden_layers']}.{n}": layer[n] for n in layer}
    shapes = {f"layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {f"hyper_connection_mixer.{n}": shape for n, shape in like("hyper_connection_mixer.").items()}
    shapes |= {"fc_embedding.weight": (embed, embed), "fc_hidden.weight": (embed, embed)}
    shapes["pre_fc_norm_embedding.weight"] = (embed,)
    shapes["pre_fc_norm_hidden.weight"] = (text["hc_count"] * embed,)
    return {f"mtp.{name}": shape for name, shape in shapes.items()}


def fuse_experts(weights, experts):
    """Qwen publishes its experts fused, and transformers saves them one by one."""
    for stem in [name.removesuffix("0.up_proj.weight") for name in weights if ".0.up_proj" in name]:
        gate, up, down = (
            np.stack([weights.pop(f"{stem}{i}.{part}_proj.weight") for i in range(experts)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{stem}gate_up_proj": np.concatenate([gate, up], axis=1), f"{stem}down_proj": down}


def make_model(folder, config):
    text = config.get("text_config", config)
    if text["model_type"] == "kimi_linear":
        weights = random_weights(KIMI_K3_HF_WEIGHTS_TO_SHAPE(config), config)
        for name in (name for name in weights if name.endswith("A_log")):
            weights[name][text["linear_attn_config"]["num_heads"] :] = 0
        return write_model(folder, config, weights)
    with tempfile.TemporaryDirectory() as temporary:
        saved = stock_transformers.make_model(Path(temporary) / "hf", config)
        config, weights = read_config(saved), read_weights(saved)
        if text["model_type"] == "qwen4_exp_text":
            fuse_experts(weights, text["num_experts"])
        if text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers"):
            weights |= random_weights(prediction_shapes(weights, text), config)
        return write_model(folder, config, weights)


def use_portable_kernel():
    """GLM-5.3's delta attention is a TPU kernel, and no argument of MaxText's chooses its twin for a CPU."""
    from maxtext.m3.configs.glm5_3_flash_config import Glm5Config

    Glm5Config.from_maxtext_config = functools.partial(
        Glm5Config.from_maxtext_config, kda_implementation="xla"
    )
    return Glm5Config


@forked
def maxtext_logits(args, ids):
    use_portable_kernel()
    config, model = stock_maxtext.load(args)
    ids = jnp.asarray(ids, np.int32)
    inputs = dict(
        decoder_positions=jnp.indices(ids.shape, np.int32)[1], decoder_segment_ids=jnp.ones_like(ids)
    )
    with linen.logical_axis_rules(config.logical_axis_rules):
        return np.asarray(nnx.jit(lambda model: model(ids, **inputs, enable_dropout=False))(model))


@forked
def stock_conversion(name, model, out, args):
    """Returns the item that MaxText's own converter writes, in the layout and with the sizes of `args`."""
    config, weights = read_config(model), read_weights(model)
    with tempfile.TemporaryDirectory() as temporary:
        staging = Path(temporary) / "hf"
        if name != "glm5.3-flash":
            stock_converter.convert_by_mapping(name, config, weights, staging, out, args)
            return out / "0/items"
        from maxtext.m3.models.glm5_3_flash import glm5_ckpt

        glm5_ckpt.glm5_config.MTP_LAYER_INDEX = config["text_config"]["num_hidden_layers"]
        flags = pyconfig.initialize(stock_maxtext.command_line(args))
        write_model(staging, config, weights)
        index = dict(weight_map=dict.fromkeys(weights, "model.safetensors"))
        (staging / "model.safetensors.index.json").write_text(json.dumps(index))
        sizes = use_portable_kernel().from_maxtext_config(flags)
        options = dict(ignore_mtp_layer=False, slice_to_config_layers=False, num_workers=1)
        glm5_ckpt.convert_hf_checkpoint_to_orbax(
            str(staging), str(out), sizes, **options, max_inflight_bytes=2**30
        )
        return out


def without_predictions(model, folder):
    """transformers overlooks GLM-5.3's prediction layer only as number 45."""
    config = read_config(model)
    marks = ("mtp.", f"model.language_model.layers.{config['text_config']['num_hidden_layers']}.")
    weights = {name: array for name, array in read_weights(model).items() if not name.startswith(marks)}
    return write_model(folder, config, weights)


def reference_logits(model):
    with tempfile.TemporaryDirectory() as temporary:
        return stock_transformers.logits(without_predictions(model, Path(temporary) / "hf"), TOKENS)


def write_adapter(folder, factors, **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(dict(peft_type="LORA", **config)))
    write_weights(folder / "adapter_model.safetensors", factors)
    return folder
