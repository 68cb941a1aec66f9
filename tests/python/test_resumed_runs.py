"""A run that stops and resumes goes on as if it had not stopped."""

import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import tensorferry
from support.conditions import assert_mentions, devices_of_kind, each_device_kind, full
from support.training import Job, each_framework, each_mesh
from support.trees import bits
from support.worker import in_worker


@in_worker
@each_mesh
@each_framework
@each_device_kind
def test_save_and_resume(tmp_path, framework, devices, device_kind):
    with devices_of_kind(device_kind):
        first = Job(framework, devices).run(tmp_path, until=3)
        second = Job(framework, devices).resume(tmp_path)
    assert (second.loaded.source, second.loaded.step, list(second.loaded.notes)) == ("run", 3, [])
    assert bits(second.state) == bits(first.state)
    second.assert_goes_on_as_if_uninterrupted(3)


@in_worker
@each_mesh
@pytest.mark.parametrize(("writer", "reader"), [("linen", "nnx"), ("nnx", "linen")])
def test_each_framework_resumes_the_other(tmp_path, writer, reader, devices):
    first = Job(writer, devices, dropout=False).run(tmp_path / "there", until=3)
    second = Job(reader, devices, dropout=False).resume(tmp_path / "there")
    assert_mentions(second.loaded.notes, "dropout")  # Its random state is made up, or left out.
    with tensorferry.CheckpointManager(tmp_path / "back") as manager:
        manager.save(3, second.state, iterator=second.data)
    second.assert_goes_on_like(first)
    Job(writer, devices, dropout=False).resume(tmp_path / "back").assert_goes_on_as_if_uninterrupted(3)


OPTIMIZERS = dict(
    sgd=optax.sgd(0.1),
    momentum=optax.sgd(0.1, momentum=0.9),
    clipped=optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)),
    adafactor=optax.adafactor(0.1),
    injected=optax.inject_hyperparams(optax.adam)(0.1),
    accumulated=optax.MultiSteps(optax.adam(0.1), 2),
)


@in_worker
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_of_other_optimizers_crosses_between_the_frameworks(tmp_path, name):
    def in_nnx():
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        return nnx.state(dict(model=model, optimizer=nnx.Optimizer(model, OPTIMIZERS[name], wrt=nnx.Param)))

    def in_linen():
        variables = dict(params=nnx.to_pure_dict(in_nnx()["model"]))
        return TrainState.create(apply_fn=None, params=variables, tx=OPTIMIZERS[name])

    leaves, structure = jax.tree.flatten(jax.eval_shape(in_nnx))
    saved = structure.unflatten(np.full(leaf.shape, i + 1, leaf.dtype) for i, leaf in enumerate(leaves))
    with tensorferry.CheckpointManager(tmp_path) as manager:
        manager.save(1, saved)
        crossed = manager.restore(1, jax.eval_shape(in_linen))
        assert sorted(int(leaf.max()) for leaf in jax.tree.leaves(crossed)) == list(range(1, len(leaves) + 1))
        manager.save(2, crossed)
        assert bits(manager.restore(2, jax.eval_shape(in_nnx))) == bits(saved)


@in_worker
@pytest.mark.parametrize(
    ("framework", "before", "after"), [("linen", 4, 1), ("linen", 1, 4), full("nnx", 4, 1), full("nnx", 1, 4)]
)
def test_resume_on_another_mesh(tmp_path, framework, before, after):
    first = Job(framework, before).run(tmp_path, until=2)
    second = Job(framework, after).resume(tmp_path)
    assert bits(second.state) == bits(first.state)
    assert second.train(3).losses == pytest.approx(first.train(3).losses[2:], rel=1e-5)


@in_worker
@each_mesh
@each_framework
def test_two_tiers_resume_from_the_local_one_until_it_is_wiped(tmp_path, framework, devices):
    run, local = tmp_path / "run", tmp_path / "local"
    tiers = dict(save_interval_steps=10, local_directory=local, local_save_interval_steps=2)
    Job(framework, devices).run(run, until=12, **tiers)
    assert sorted(path.name for path in run.iterdir()) == ["10"]
    Job(framework, devices).resume(run, **tiers).assert_goes_on_as_if_uninterrupted(12)
    shutil.rmtree(local)
    Job(framework, devices).resume(run, **tiers).assert_goes_on_as_if_uninterrupted(10)
