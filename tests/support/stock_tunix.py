"""Tunix's own models, as the makers of checkpoints and the judges of converted ones."""

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma3 import params as gemma3_params
from tunix.models.gemma3 import vision
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params as llama3_params
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params
from tunix.sft.checkpoint_manager import CheckpointManager

from support.families import TOKENS
from support.forked import forked
from support.weights import read_config

EVERY_MATRIX = r"layers/.*(_proj|_einsum)"


def classes_for(folder):
    """Tunix's model class, its config and its module of loaders, for the model in a Hugging Face folder."""
    outer = read_config(folder)
    config = outer.get("text_config", outer)
    sizes = dict(num_layers=config["num_hidden_layers"], embed_dim=config["hidden_size"])
    sizes |= dict(hidden_dim=config.get("moe_intermediate_size", config["intermediate_size"]))
    sizes |= dict(num_heads=config["num_attention_heads"], num_kv_heads=config["num_key_value_heads"])
    sizes |= dict(head_dim=config["head_dim"])
    if config["model_type"] == "gemma3_text":
        sizes |= dict(num_embed=config["vocab_size"], sliding_window_size=config["sliding_window"])
        sizes |= dict(global_base_frequency=config["rope_theta"], param_dtype=jnp.float32)
        sizes |= dict(global_scale_factor=config["rope_scaling"]["factor"])
        if tower := outer.get("vision_config"):
            sizes["vision_config"] = vision.SigLIPConfig(
                image_height=tower["image_size"],
                image_width=tower["image_size"],
                patch_size=(tower["patch_size"],) * 2,
                width=tower["hidden_size"],
                depth=tower["num_hidden_layers"],
                mlp_dim=tower["intermediate_size"],
                num_heads=tower["num_attention_heads"],
            )
        return gemma3.Gemma3, gemma3.ModelConfig(**sizes), gemma3_params
    sizes |= dict(vocab_size=config["vocab_size"], rope_theta=config["rope_theta"])
    sizes |= dict(norm_eps=config["rms_norm_eps"])
    tied = config["tie_word_embeddings"]
    if config["model_type"] == "llama":
        return llama3.Llama3, llama3.ModelConfig(**sizes, weight_tying=tied), llama3_params
    sizes |= {key: config.get(key) for key in ("num_experts", "num_experts_per_tok")}
    sizes |= dict(dtype=jnp.float32, param_dtype=jnp.float32, use_tied_embedding=tied)
    return qwen3.Qwen3, qwen3.ModelConfig(**sizes), qwen3_params


def randomize(model, kind=nnx.Param, deviation=0.15):
    """Seeds every weight of that kind, the norms too."""
    rng = np.random.default_rng(0)

    def draw(path, like):
        name = jax.tree_util.keystr(path)
        mean = 1 if "norm" in name and "scale" not in name else 0
        return jnp.asarray(rng.normal(mean, deviation, like.shape), jnp.float32)

    nnx.update(model, jax.tree.map_with_path(draw, nnx.state(model, kind)))
    return model


def random_model(folder):
    model, config, _ = classes_for(folder)
    return randomize(nnx.eval_shape(lambda: model(config, rngs=nnx.Rngs(0))))


def loaded_model(folder):
    """The model as Tunix's own loader reads it from a Hugging Face folder."""
    _, config, loaders = classes_for(folder)
    return loaders.create_model_from_safe_tensors(str(folder), config, dtype=jnp.float32)


def inputs():
    tokens = jnp.asarray(TOKENS)
    count = tokens.shape[1]
    return tokens, jnp.arange(count)[None], None, jnp.tril(jnp.ones((1, count, count), bool))


def with_lora(model, rule):
    provider = qwix.LoraProvider([rule])
    return qwix.apply_lora_to_model(model, provider, *inputs(), rngs=nnx.Rngs(1))


def lora_rule(**fields):
    return qwix.LoraRule(**dict(module_path=EVERY_MATRIX, rank=3, alpha=6.0) | fields)


def logits_of(model):
    return np.asarray(nnx.jit(lambda model, *args: model(*args)[0])(model, *inputs()))


def arrays_of(model):
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(model, nnx.Param)))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf) for path, leaf in leaves}


def save(model, run, **options):
    manager = CheckpointManager(str(run))
    manager.save(3, model, force=True, **options)
    manager.close()


@forked
def make_checkpoint(folder, run):
    """Saves a random model of the sizes of `folder`, and returns its logits."""
    model = random_model(folder)
    save(model, run)
    return logits_of(model)


@forked
def make_adapter(folder, runs, **rule):
    """Saves the model of `folder` as `base`, with random factors as `both`, and those alone as `adapter`."""
    model = loaded_model(folder)
    save(model, runs / "base")
    model = randomize(with_lora(model, lora_rule(**rule)), nnx.LoRAParam, 0.1)
    save(model, runs / "adapter", save_only_lora_params=True)
    if rule.get("weight_qtype") != "nf4":  # Orbax cannot store it.
        save(model, runs / "both")
    return logits_of(model)


@forked
def restored_arrays(folder, run):
    """The weights that Tunix's manager restores from `run`, and those that its loader makes of `folder`."""
    model = random_model(folder)
    CheckpointManager(str(run)).maybe_restore(model)
    return arrays_of(model), arrays_of(loaded_model(folder))


@forked
def logits_with_adapter(folder, run, **rule):
    model = with_lora(loaded_model(folder), lora_rule(**rule))
    CheckpointManager(str(run)).maybe_restore(model, restore_only_lora_params=True)
    return logits_of(model)


@forked
def arrays_from_gemma_checkpoint(folder, checkpoint):
    """The weights that Tunix's loaders make of a checkpoint of the gemma library, and of `folder`."""
    _, config, _ = classes_for(folder)
    model = gemma3_params.create_model_from_checkpoint(str(checkpoint), config, dtype=jnp.float32)
    return arrays_of(model), arrays_of(loaded_model(folder))
