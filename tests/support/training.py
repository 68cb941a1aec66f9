"""A training job as a user writes it: a Flax model, AdamW, Grain, and a step that donates its state."""

import functools
from dataclasses import dataclass

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import tensorferry
from support import flax_qwen3
from support.conditions import full
from support.trees import abstract, bits, mesh_of, placed, sharded_on

ADAMW = optax.adamw(optax.linear_schedule(1e-2, 1e-3, 20))
ROWS = np.random.default_rng(0).integers(0, flax_qwen3.VOCAB, (64, 9), np.int32)

each_mesh = pytest.mark.parametrize("devices", [4, full(1)])
each_framework = pytest.mark.parametrize("framework", ["nnx", "linen"])


def batches(part=0, parts=1):
    rows = grain.MapDataset.source(ROWS[part::parts]).shuffle(seed=0).repeat().batch(4)
    return iter(rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


def cross_entropy(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def nnx_objects(seed=0, **sizes):
    model = flax_qwen3.in_nnx(flax_qwen3.initializer(seed), seed, **sizes)
    return dict(model=model, optimizer=nnx.Optimizer(model, ADAMW, wrt=nnx.Param))


def nnx_init(seed=0, **sizes):
    return nnx.state(nnx_objects(seed, **sizes))


@functools.cache
def nnx_graph():
    return nnx.graphdef(nnx.eval_shape(nnx_objects))


def nnx_step(state, batch, dropout):
    def loss_of(model):
        def drop(x):
            return jnp.where(dropout, model.dropout(x), x)

        return cross_entropy(flax_qwen3.logits(model, batch[:, :-1], drop), batch)

    objects = nnx.merge(nnx_graph(), state, copy=True)
    loss, gradients = nnx.value_and_grad(loss_of)(objects["model"])
    objects["optimizer"].update(objects["model"], gradients)
    return nnx.state(objects), loss


def linen_init(seed=0, layers=flax_qwen3.LAYERS, **sizes):
    model = flax_qwen3.in_linen(flax_qwen3.initializer(seed), layers=layers, **sizes)
    variables = model.init(jax.random.key(0), ROWS[:1], layers=layers, method=flax_qwen3.logits)
    return TrainState.create(apply_fn=None, params=variables, tx=ADAMW).replace(step=jnp.int32(0))


def linen_step(state, batch, dropout):
    """Linen keeps no random state, so this model goes without dropout."""
    model = flax_qwen3.in_linen(flax_qwen3.initializer(0))

    def loss_of(variables):
        return cross_entropy(model.apply(variables, batch[:, :-1], method=flax_qwen3.logits), batch)

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


INITS, STEPS = dict(nnx=nnx_init, linen=linen_init), dict(nnx=nnx_step, linen=linen_step)


@functools.cache
def initial_values(framework, seed):
    return jax.jit(functools.partial(INITS[framework], seed))()


@functools.cache
def shapes(framework, devices, **sizes):
    """The abstract state, with its shardings."""
    return sharded_on(mesh_of(devices), jax.eval_shape(functools.partial(INITS[framework], **sizes)))


def fresh(framework, devices, seed=0):
    return placed(initial_values(framework, seed), shapes(framework, devices))


@functools.cache
def compiled_step(framework, devices):
    shardings = jax.tree.map(lambda leaf: leaf.sharding, shapes(framework, devices))
    return jax.jit(STEPS[framework], donate_argnums=0, out_shardings=(shardings, None))


def weights(state):
    """The weights of either framework's state, as nested dicts."""
    if isinstance(state, TrainState):
        return state.params["params"]
    return nnx.to_pure_dict(nnx.filter_state(state["model"], nnx.Param))


def adam(state):
    """The step and Adam's moments, in one form for both frameworks."""
    if isinstance(state, TrainState):
        moments = state.opt_state[0]
        return dict(step=int(state.step), mu=moments.mu["params"], nu=moments.nu["params"])
    optimizer = nnx.to_pure_dict(state["optimizer"])
    moments = optimizer["opt_state"][0]
    return dict(step=int(optimizer["step"]), mu=moments["mu"], nu=moments["nu"])


@dataclass
class Job:
    """Checkpoint n holds the state after n steps."""

    framework: str
    devices: int
    dropout: bool = True

    def __post_init__(self):
        self.data, self.losses = batches(), []
        self.target = shapes(self.framework, self.devices)
        self.state = fresh(self.framework, self.devices)

    def load(self, target=None, **sources):
        self.state = None
        self.loaded = tensorferry.load_state(target or self.target, iterator=self.data, **sources)
        self.state = self.loaded.state
        assert abstract(self.state) == self.target
        return self

    def train(self, until, manager=None):
        step = compiled_step(self.framework, self.devices)
        for number in range(adam(self.state)["step"] + 1, until + 1):
            self.state, loss = step(self.state, next(self.data), self.dropout)
            self.losses.append(float(loss))
            if manager:
                manager.save(number, self.state, iterator=self.data)
        return self

    def run(self, directory, until, **options):
        with tensorferry.CheckpointManager(directory, **options) as manager:
            return self.train(until, manager)

    def resume(self, directory, **options):
        with tensorferry.CheckpointManager(directory, **options) as manager:
            return self.load(manager=manager)

    def skip_batches(self, count):
        for _ in range(count):
            next(self.data)
        return self

    def assert_goes_on_like(self, other):
        """For a job of either framework. The two compile to programs that round differently."""
        assert bits(weights(self.state)) == bits(weights(other.state))
        assert bits(adam(self.state)) == bits(adam(other.state))
        until = adam(self.state)["step"] + 2
        assert self.train(until).losses == pytest.approx(other.train(until).losses[-2:], rel=1e-6)
        np.testing.assert_array_equal(next(self.data), next(other.data))

    def assert_goes_on_as_if_uninterrupted(self, step):
        whole = Job(self.framework, self.devices, self.dropout).train(step + 2)
        assert self.train(step + 2).losses == whole.losses[step:]
        np.testing.assert_array_equal(next(self.data), next(whole.data))
        assert bits(weights(self.state)) == bits(weights(whole.state))
