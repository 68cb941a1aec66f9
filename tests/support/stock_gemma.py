"""The gemma library, as the maker of checkpoints and the judge of converted ones."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

from support.families import TOKENS
from support.forked import forked
from support.weights import read_config

# The library imports these for its data pipelines, dashboards and chats. They take gigabytes, need older
# releases of other oracles, and change what MaxText does, so they are not installed.
UNUSED = {"dialog", "mediapy", "tensorboard", "tensorflow", "tensorflow_datasets"}


class Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        is_unused = name.partition(".")[0] in UNUSED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_unused else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], Tensor=type("Tensor", (), {}))

    def exec_module(self, module):
        pass


@contextlib.contextmanager
def placeholders():
    sys.meta_path.insert(0, finder := Placeholders())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if name.partition(".")[0] in UNUSED]:
            del sys.modules[name]


def library():
    """Imports `gm`. Only forked children call it, so that no other test meets a placeholder."""
    with placeholders():
        from gemma import gm

        _ = gm.nn.Transformer, gm.nn.LoRA, gm.ckpts.load_params  # Each is imported when it is first named.
    return gm


def model_for(folder, rank=None):
    """The library's model with the sizes of a Hugging Face folder. With a rank it has its own LoRA."""
    gm = library()
    from gemma.gm.nn import _gemma
    from gemma.gm.nn.vision import _vision_utils

    outer = read_config(folder)
    text, tower = outer.get("text_config", outer), outer.get("vision_config")
    encoder = tower and gm.nn.SigLiPFromPatches(
        siglip_encoder=_vision_utils.ViTModel(
            patch_size=(tower["patch_size"],) * 2,
            width=tower["hidden_size"],
            depth=tower["num_hidden_layers"],
            mlp_dim=tower["intermediate_size"],
            num_heads=tower["num_attention_heads"],
        ),
        image_height=tower["image_size"],
        image_width=tower["image_size"],
        num_mm_tokens_per_image_prepool=outer["mm_tokens_per_image"],
    )
    config = gm.nn.config.TransformerConfig(
        num_embed=text["vocab_size"],
        embed_dim=text["hidden_size"],
        hidden_dim=text["intermediate_size"],
        num_heads=text["num_attention_heads"],
        num_kv_heads=text["num_key_value_heads"],
        head_dim=text["head_dim"],
        attention_types=gm.nn.config.make_attention_layers_types(
            _gemma.GEMMA3_ATTENTION_PATTERN, num_layers=text["num_hidden_layers"]
        ),
        sliding_window_size=text["sliding_window"],
        global_base_frequency=text["rope_theta"],
        global_scale_factor=text["rope_scaling"]["factor"],
        final_logit_softcap=None,
        use_post_attn_norm=True,
        use_post_ffw_norm=True,
        use_qk_norm=True,
        transpose_gating_einsum=True,
        vision_encoder=encoder,
    )
    model = gm.nn.Transformer(config=config, dtype=jnp.float32)
    return gm.nn.LoRA(rank=rank, model=model, dtype=jnp.float32) if rank else model


def abstract_params(model):
    return jax.eval_shape(lambda: model.init(jax.random.key(0), tokens=jnp.asarray(TOKENS)))["params"]


def random_params(model):
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda like: jnp.asarray(rng.normal(0, 0.15, like.shape), jnp.float32), abstract_params(model)
    )


def logits_of(model, params):
    return np.asarray(jax.jit(model.apply)({"params": params}, tokens=jnp.asarray(TOKENS)).logits)


def forms_of(params):
    """The library's own rearrangements of nested `params`."""
    from gemma.gm.ckpts import _checkpoint

    flat, stacked = _checkpoint._nested_to_flat(params), _checkpoint._nested_to_stacked(params, 6)
    return dict(nested=params, flat=flat, stacked=stacked)


def save_training_state(params, run):
    """Saves the fields of Kauldron's TrainState in the item that its Checkpointer has."""
    state = dict(step=np.asarray(5), params=params, collections={}, opt_state=optax.adam(0.1).init(params))
    with ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(step_prefix="ckpt")) as manager:
        manager.save(5, args=ocp.args.StandardSave(state))


@forked
def make_checkpoints(folder, out, rank=None):
    """Saves a random model in each form, in folders of their names, and returns its logits."""
    model = model_for(folder, rank)
    params, gm = random_params(model), library()
    forms = dict(nested=params) if rank else forms_of(params)
    if rank:
        forms["base"], forms["adapter"] = gm.peft.split_params(params)
        forms["stacked"] = forms_of(forms["base"])["stacked"]
    for name, tree in forms.items():
        gm.ckpts.save_params(tree, out / name, wait_until_finished=True)
    save_training_state(params, out / "kauldron")
    save_training_state(dict(policy=params, anchor=jax.tree.map(np.zeros_like, params)), out / "anchored")
    return logits_of(model, params)


@forked
def logits(folder, checkpoint, adapter=None, rank=None):
    """The logits of the weights that the library's own loader reads."""
    gm, model = library(), model_for(folder, rank)
    params = gm.ckpts.load_params(checkpoint, params=random_params(model_for(folder)))
    if adapter:
        params = gm.peft.merge_params(params, gm.ckpts.load_params(adapter))
    return logits_of(model, params)
