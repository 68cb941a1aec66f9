"""The tiny Qwen3 of `families.py` under MaxText's names, in Flax's NNX and in its Linen."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from support.families import FAMILIES

CONFIG = FAMILIES["qwen3"]
EMBED, MLP, LAYERS = CONFIG["hidden_size"], CONFIG["intermediate_size"], CONFIG["num_hidden_layers"]
HEADS, KV_HEADS, HEAD = CONFIG["num_attention_heads"], CONFIG["num_key_value_heads"], CONFIG["head_dim"]
VOCAB, EPSILON = CONFIG["vocab_size"], CONFIG["rms_norm_eps"]


def assemble(group, dense, norm, table, mlp, layers):
    """The model from either framework's parts. `group` is given a function, as Linen builds lazily."""

    def attention():
        heads = dict(query=HEADS, key=KV_HEADS, value=KV_HEADS)
        parts = {name: dense((EMBED,), (count, HEAD)) for name, count in heads.items()}
        return parts | dict(out=dense((HEADS, HEAD), (EMBED,)), query_norm=norm(HEAD), key_norm=norm(HEAD))

    def gated():
        return dict(wi_0=dense((EMBED,), (mlp,)), wi_1=dense((EMBED,), (mlp,)), wo=dense((mlp,), (EMBED,)))

    def layer():
        norms = {f"{when}_self_attention_layer_norm": norm(EMBED) for when in ("pre", "post")}
        return norms | dict(self_attention=group(attention), mlp=group(gated))

    def decoder():
        return {f"layers_{i}": group(layer) for i in range(layers)} | dict(decoder_norm=norm(EMBED))

    return group(lambda: dict(token_embedder=table(), decoder=group(decoder)))


def initializer(seed):
    """Draws with NumPy, as compiling JAX's generator for every weight takes seconds."""
    rng = np.random.default_rng(seed)
    return lambda key, shape, dtype: jnp.asarray(rng.normal(0, 0.15, shape), dtype)


def last_axes(shape):
    return tuple(range(-len(shape), 0))


class NnxGroup(nnx.Module):
    def __init__(self, parts):
        for name, part in parts().items():
            setattr(self, name, part)


class LinenGroup(linen.Module):
    parts: Callable

    def setup(self):
        for name, part in self.parts().items():
            setattr(self, name, part)


def in_nnx(draw, seed, mlp=MLP, layers=LAYERS):
    rngs = nnx.Rngs(params=0, dropout=seed)
    model = assemble(
        NnxGroup,
        lambda inputs, outputs: nnx.LinearGeneral(
            inputs, outputs, axis=last_axes(inputs), use_bias=False, kernel_init=draw, rngs=rngs
        ),
        lambda size: nnx.RMSNorm(size, epsilon=EPSILON, rngs=rngs),
        lambda: nnx.Embed(VOCAB, EMBED, embedding_init=draw, rngs=rngs),
        mlp,
        layers,
    )
    model.dropout = nnx.Dropout(0.2, rngs=rngs)
    return model


def in_linen(draw, mlp=MLP, layers=LAYERS):
    return assemble(
        LinenGroup,
        lambda inputs, outputs: linen.DenseGeneral(
            outputs, axis=last_axes(inputs), use_bias=False, kernel_init=draw
        ),
        lambda size: linen.RMSNorm(epsilon=EPSILON),
        lambda: linen.Embed(VOCAB, EMBED, embedding_init=draw),
        mlp,
        layers,
    )


def rotate(x):
    angles = np.arange(x.shape[1])[:, None, None] * CONFIG["rope_theta"] ** (-np.arange(0, HEAD, 2) / HEAD)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def logits(model, ids, drop=lambda x: x, layers=LAYERS):
    x = drop(model.token_embedder(ids))
    for i in range(layers):
        layer = getattr(model.decoder, f"layers_{i}")
        attention, mlp = layer.self_attention, layer.mlp
        h = layer.pre_self_attention_layer_norm(x)
        query = rotate(attention.query_norm(attention.query(h)))
        key = rotate(attention.key_norm(attention.key(h)))
        x += attention.out(jax.nn.dot_product_attention(query, key, attention.value(h), is_causal=True))
        h = layer.post_self_attention_layer_norm(x)
        x += mlp.wo(jax.nn.silu(mlp.wi_0(h)) * mlp.wi_1(h))
    return model.token_embedder.attend(model.decoder.decoder_norm(x))
