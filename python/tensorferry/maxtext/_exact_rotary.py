"""Gives MaxText's attention the rotary frequencies of our forward pass, in its own ordering."""

import json
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from maxtext.common.common_types import AttentionType
from maxtext.layers import embeddings

from tensorferry import _core
from tensorferry._errors import Error
from tensorferry._patch import replace
from tensorferry.maxtext._plan import setting

Rope = Mapping[str, Any]  # the fields of config.json's rope_parameters

NEEDED = dict(
    linear=("factor",),
    llama3=("factor", "original_max_position_embeddings"),
    yarn=("factor", "original_max_position_embeddings"),
    dynamic=("original_max_position_embeddings",),
)


class Rotary(nnx.Module):  # type: ignore[misc]
    """Turns the first entries of each head. It has no variables, so checkpoints keep their shape."""

    def __init__(self, frequencies: list[float], gain: float, turns_pairs: bool, dtype: Any) -> None:
        self.frequencies = tuple(frequencies)
        self.gain = gain
        self.turns_pairs = turns_pairs
        self.dtype = dtype

    def __call__(self, inputs: Any, position: Any) -> Any:
        if position.ndim == 3:  # Text has one position on all the axes of a multimodal embedding.
            position = position[..., 0]
        angles = position.astype(jnp.float32)[:, :, None, None] * jnp.asarray(self.frequencies, jnp.float32)
        cos, sin = self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)
        turned, kept = jnp.split(inputs.astype(jnp.float32), [2 * len(self.frequencies)], axis=-1)
        if self.turns_pairs:
            pairs = turned.reshape(*turned.shape[:-1], -1, 2)
            first, second = pairs[..., 0], pairs[..., 1]
        else:
            first, second = jnp.split(turned, 2, axis=-1)
        # Pairs come out as halves. Queries and keys do so alike, which leaves their products as they are.
        parts = [first * cos - second * sin, second * cos + first * sin, kept]
        return jnp.concatenate(parts, axis=-1).astype(self.dtype)


def install() -> None:
    replace("maxtext.layers.attentions.Attention", init_rotary_embedding)


def init_rotary_embedding(self: Any, proceed: Any) -> Any:
    """`local_rope` holds for sliding layers, and `rope` for all others. Without one, MaxText's own holds."""
    own = proceed()
    if self.attention_type == AttentionType.FULL:  # That is an encoder's.
        return own
    rope, local_rope = setting(self.config, "rope"), setting(self.config, "local_rope")
    if self.attention_type == AttentionType.LOCAL_SLIDING and local_rope:
        return _rotary("tensorferry.local_rope", local_rope, self, own)
    return _rotary("tensorferry.rope", rope, self, own) if rope else own


def _rotary(name: str, rope: Rope, attention: Any, own: Any) -> Rotary:
    config, kind = attention.config, rope["rope_type"]
    if lacking := [field for field in NEEDED.get(kind, ()) if field not in rope]:
        raise Error(f"{name}.rope_type={kind} needs {name}.{lacking[0]}")
    length = rope.get("original_max_position_embeddings", config.max_target_length)
    if kind == "dynamic" and config.max_target_length > length:
        raise Error(
            f"past {length} tokens the frequencies of {name}.rope_type=dynamic depend on the input's length, "
            f"which the launcher does not follow, and max_target_length is {config.max_target_length}",
            fix=f"run with max_target_length={length} or less",
        )
    if attention.use_mrope and config.use_multimodal:
        raise Error(f"{name} gives a token one position, and use_mrope gives three to those of an image")
    is_yarn = isinstance(own, embeddings.YarnRotaryEmbedding)
    frequencies, gain = _core.rotary_frequencies(
        json.dumps(rope),
        getattr(attention, "qk_rope_head_dim", attention.head_dim),
        _theta(name, rope, attention),
        rope.get("partial_rotary_factor", 1),
        length,
        rope.get("truncate", True),
    )
    turns_pairs = own.interleave if is_yarn else isinstance(own, embeddings.LLaMARotaryEmbedding)
    return Rotary(frequencies, gain, turns_pairs, attention.dtype)


def _theta(name: str, rope: Rope, attention: Any) -> float:
    """The base is MaxText's flag, which is a whole number. `rope_theta` can only add the fraction."""
    whole = attention.rope_max_timescale
    if (
        attention.attention_type == AttentionType.LOCAL_SLIDING
        and attention.config.local_rope_max_timescale > 0
    ):
        whole = attention.config.local_rope_max_timescale
    theta = float(rope.get("rope_theta", whole))
    if abs(theta - whole) > 0.5:
        raise Error(
            f"{name}.rope_theta is {theta}, but MaxText's flags give those layers a rotary base of {whole}",
            fix=f"change both, or set {name}.rope_theta=null",
        )
    return theta
