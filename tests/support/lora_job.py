"""A job that trains an adapter with qwix, as a user writes it."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
from flax import linen, nnx

import tensorferry
from support import flax_qwen3
from support.training import ADAMW, ROWS, batches, cross_entropy
from support.trees import abstract, mesh_of, sharded_on

PATTERN = "decoder/layers/mlp/(wi_0|wo)"


class NnxModel(nnx.Module):
    def __init__(self, seed):
        parts = flax_qwen3.in_nnx(flax_qwen3.initializer(seed), 0)
        self.token_embedder, self.decoder, self.dropout = parts.token_embedder, parts.decoder, parts.dropout

    def __call__(self, ids):
        return flax_qwen3.logits(self, ids, self.dropout)


class LinenModel(flax_qwen3.LinenGroup):
    def __call__(self, ids):
        return flax_qwen3.logits(self, ids)


def is_factor(path):
    return "_lora_" in jax.tree_util.keystr(path)


def named(tree, keep=lambda path: True):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if keep(path)}


@dataclass(frozen=True)
class Setup:
    framework: str = "nnx"
    devices: int = 1
    qtype: object = None
    tile: int | None = None
    alpha: float = 8.0
    rank: int = 4
    seed: int = 0

    @property
    def rule(self):
        targets = tensorferry.lora_targets(nnx.eval_shape(lambda: NnxModel(0)), PATTERN)
        quantization = dict(weight_qtype=self.qtype, tile_size=self.tile)
        draw = flax_qwen3.initializer(7)
        return qwix.LoraRule(
            module_path=targets, rank=self.rank, alpha=self.alpha, lora_a_initializer=draw, **quantization
        )

    def objects(self):
        provider = qwix.LoraProvider([self.rule])
        model = qwix.apply_lora_to_model(NnxModel(self.seed), provider, ROWS[:1], rngs=nnx.Rngs(0))
        return dict(model=model, optimizer=nnx.Optimizer(model, ADAMW, wrt=nnx.LoRAParam))

    def linen_model(self):
        model = LinenModel(flax_qwen3.in_linen(flax_qwen3.initializer(self.seed)).parts)
        return qwix.apply_lora_to_model(model, qwix.LoraProvider([self.rule]))

    def init(self):
        if self.framework == "nnx":
            return nnx.state(self.objects())
        variables = linen.unbox(self.linen_model().init(jax.random.key(0), ROWS[:1]))
        return dict(params=variables, opt_state=ADAMW.init(factors_of(variables)), step=jnp.int32(0))

    def step(self, state, batch):
        if self.framework == "nnx":
            objects = nnx.merge(nnx.graphdef(nnx.eval_shape(self.objects)), state, copy=True)
            differentiate = nnx.value_and_grad(
                lambda model: cross_entropy(model(batch[:, :-1]), batch),
                argnums=nnx.DiffState(0, nnx.LoRAParam),
            )
            loss, gradients = differentiate(objects["model"])
            objects["optimizer"].update(objects["model"], gradients)
            return nnx.state(objects), loss

        def whole(factors):
            return jax.tree.map(
                lambda new, old: old if new is None else new,
                factors,
                state["params"],
                is_leaf=lambda x: x is None,
            )

        def loss_of(factors):
            return cross_entropy(self.linen_model().apply(whole(factors), batch[:, :-1]), batch)

        factors = factors_of(state["params"])
        loss, gradients = jax.value_and_grad(loss_of)(factors)
        updates, moments = ADAMW.update(gradients, state["opt_state"], factors)
        variables = whole(optax.apply_updates(factors, updates))
        return dict(params=variables, opt_state=moments, step=state["step"] + 1), loss


def factors_of(variables):
    def factor(path, leaf):
        return leaf if is_factor(path) else None

    return jax.tree.map_with_path(factor, variables, is_leaf=lambda node: hasattr(node, "how"))


@functools.cache
def traced_init(setup):
    jax.config.update("jax_disable_most_optimizations", True)
    return jax.jit(setup.init)


@functools.cache
def target_of(setup):
    return sharded_on(mesh_of(setup.devices), jax.eval_shape(traced_init(setup)))


@functools.cache
def compiled_step(setup):
    shardings = jax.tree.map(lambda leaf: leaf.sharding, target_of(setup))
    return jax.jit(setup.step, donate_argnums=0, out_shardings=(shardings, None))


class LoraJob:
    def __init__(self, setup, **sources):
        self.setup, self.data, self.losses = setup, batches(), []
        keywords = dict(init=traced_init(setup), lora=setup.rule, iterator=self.data)
        self.loaded = tensorferry.load_state(target_of(setup), **keywords | sources)
        self.state = self.loaded.state
        assert abstract(self.state) == target_of(setup)

    def train(self, until, manager=None):
        for number in range((self.loaded.step or 0) + 1, until + 1):
            self.state, loss = compiled_step(self.setup)(self.state, np.asarray(next(self.data)))
            self.losses.append(float(loss))
            if manager:
                manager.save(number, self.state, iterator=self.data, lora=self.loaded.lora)
        return self

    def weights(self, factors):
        """The model's factors, or all its other weights."""
        if self.setup.framework == "linen":
            weights = self.state["params"]
        else:
            weights = nnx.filter_state(self.state["model"], nnx.Param)
        return named(weights, lambda path: is_factor(path) == factors)
