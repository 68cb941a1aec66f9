"""The restore order of a training job, and what stops one before its first step."""

import functools
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import tensorferry
from support import flax_qwen3, stock_orbax, stock_transformers
from support.conditions import assert_mentions, damage
from support.families import TOKENS
from support.training import INITS, Job, adam, batches, each_framework, each_mesh, fresh, shapes, weights
from support.trees import bits, on_host
from support.weights import flatten, nest, write_weights
from support.worker import in_worker

KERNEL = "decoder/layers_1/mlp/wi_0/kernel"


@pytest.fixture
def qwen3(tiny):
    return tiny("qwen3")


@pytest.fixture
def reference_logits(qwen3):
    return stock_transformers.logits(qwen3, TOKENS)


def from_dotted_names(arrays):
    assert all(isinstance(array, np.ndarray) for array in arrays.values())
    return nest({name.replace(".", "/"): array for name, array in arrays.items()})


def in_safetensors(path, state):
    leaves = jax.tree.leaves_with_path(on_host(state))
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return write_weights(path, {name(path): leaf for path, leaf in leaves})


@in_worker
@each_mesh
@each_framework
def test_weights_alone_leave_the_optimizer_and_the_data_at_their_start(tmp_path, framework, devices):
    trained = Job("nnx", devices).run(tmp_path, until=2, item="items")
    job = Job(framework, devices).load(fresh(framework, devices), weights_path=tmp_path / "2/items")
    assert job.loaded.source == "weights"
    assert bits(weights(job.state)) == bits(weights(trained.state))
    assert bits(adam(job.state)) == bits(adam(fresh(framework, devices)))
    np.testing.assert_array_equal(next(job.data), next(batches()))
    assert job.train(1).losses != Job(framework, devices).skip_batches(1).train(1).losses


@in_worker
@each_mesh
@each_framework
def test_the_full_state_of_another_run_brings_its_data_iterator(tmp_path, framework, devices):
    Job(framework, devices).run(tmp_path, until=3, item="items")
    job = Job(framework, devices).load(state_path=tmp_path / "2/items")
    assert job.loaded.source == "state"
    job.assert_goes_on_as_if_uninterrupted(2)


@in_worker
@each_mesh
@each_framework
def test_the_full_state_that_orbax_wrote(tmp_path, framework, devices):
    stock_orbax.write(tmp_path / "state", Job(framework, devices).train(2).state)
    job = Job(framework, devices).skip_batches(2).load(state_path=tmp_path / "state")
    assert job.loaded.source == "state"
    job.assert_goes_on_as_if_uninterrupted(2)


@in_worker
@each_mesh
@each_framework
def test_the_full_state_from_safetensors_through_a_dotted_name(tmp_path, framework, devices):
    first = Job("linen", devices).train(2)
    file = in_safetensors(tmp_path / "state.safetensors", first.state)
    job = Job(framework, devices, dropout=False).skip_batches(2)
    job.load(state_path=file, conversion_fn=f"{__name__}.from_dotted_names")
    assert job.loaded.source == "state"
    job.assert_goes_on_like(first)
    assert framework == "nnx" or job.losses == first.losses[2:]


@in_worker
@each_mesh
def test_a_hugging_face_qwen3_is_loaded_into_nnx_and_trained(qwen3, reference_logits, devices):
    job = Job("nnx", devices).load(hf_path=qwen3, init=INITS["nnx"])
    assert job.loaded.source == "huggingface"
    assert_mentions(job.loaded.notes, "qwen3", "bfloat16", "float32")
    assert bits(adam(job.state)) == bits(adam(fresh("nnx", devices)))

    graph = nnx.graphdef(nnx.eval_shape(lambda: flax_qwen3.in_nnx(flax_qwen3.initializer(0), 0)))
    forward = jax.jit(lambda state: flax_qwen3.logits(nnx.merge(graph, state), np.array(TOKENS)))
    np.testing.assert_allclose(forward(job.state["model"]), reference_logits, atol=1e-4)
    losses = job.train(48).losses  # Three passes over the data.
    assert np.mean(losses[32:]) < np.mean(losses[:16]) - 0.2


@in_worker
def test_the_order_of_the_sources(qwen3, tmp_path):
    Job("linen", 1).run(tmp_path / "run", until=1)
    shutil.copytree(tmp_path / "run", tmp_path / "weights")
    shutil.copytree(tmp_path / "run", tmp_path / "state")
    sources = dict(hf_path=qwen3, weights_path=tmp_path / "weights", state_path=tmp_path / "state")

    def load():
        with tensorferry.CheckpointManager(tmp_path / "run") as manager:
            return tensorferry.load_state(fresh("linen", 1), manager=manager, **sources)

    assert load().source == "run"
    shutil.rmtree(tmp_path / "run/1")
    for source, argument in zip(("huggingface", "weights", "state"), list(sources), strict=True):
        loaded = load()
        assert loaded.source == source
        assert_mentions(loaded.path, str(sources.pop(argument)))
    assert (load().source, bits(load().state)) == ("nothing", bits(fresh("linen", 1)))


@in_worker
def test_with_nothing_to_load_an_abstract_target_needs_init():
    with pytest.raises(tensorferry.Error, match="init"):
        tensorferry.load_state(shapes("nnx", 4))
    assert bits(Job("nnx", 4).load(init=INITS["nnx"]).state) == bits(fresh("nnx", 4))


@in_worker
@each_mesh
@each_framework
@pytest.mark.parametrize("source", ["manager", "weights_path", "state_path"])
@pytest.mark.parametrize("fault", ["shape", "missing"])
def test_a_checkpoint_that_does_not_fit_trains_no_step(tmp_path, framework, devices, source, fault):
    state = fresh("linen", 1)
    leaves = flatten(weights(state))
    kernel = leaves.pop(KERNEL)
    if fault == "shape":
        leaves[KERNEL] = kernel[:, :72]
    job = Job(framework, devices)
    with tensorferry.CheckpointManager(tmp_path) as manager:
        manager.save(1, state.replace(params=dict(params=nest(leaves))), iterator=job.skip_batches(1).data)
        manager.wait_until_finished()
        damage(tmp_path / "1", "flipped")  # This would show if any data were read before the refusal.
        job = Job(framework, devices)
        with pytest.raises(tensorferry.MismatchError) as refusal:
            job.load(job.state, **{source: manager if source == "manager" else tmp_path}).train(2)
    assert_mentions(refusal.value, "layers_1/mlp/wi_0/kernel", "float32[48, 80]")
    assert fault == "missing" or "float32[48, 72]" in str(refusal.value)
    assert job.losses == []
    np.testing.assert_array_equal(next(job.data), next(batches()))


@in_worker
@each_mesh
def test_safetensors_with_no_conversion_function_train_no_step(tmp_path, devices):
    file = in_safetensors(tmp_path / "state.safetensors", fresh("linen", 1))
    job = Job("nnx", devices)
    with pytest.raises(tensorferry.Error, match="conversion_fn"):
        job.load(state_path=file).train(1)
    assert job.losses == []


@pytest.mark.parametrize("name", ["no_such_module.convert", "json.no_such_function", "undotted", "math.pi"])
def test_a_conversion_function_is_imported_before_anything_is_read(tmp_path, name):
    with pytest.raises(ValueError, match="conversion_fn") as refusal:
        tensorferry.load_state(dict(w=0), state_path=tmp_path / "absent", conversion_fn=name)
    assert_mentions(refusal.value, "conversion_fn", name)


@pytest.mark.parametrize("argument", ["hf_path", "weights_path", "state_path"])
def test_a_path_that_is_not_there_is_no_fresh_start(tmp_path, argument):
    with pytest.raises(tensorferry.Error, match="absent"):
        tensorferry.load_state(dict(w=0), **{argument: tmp_path / "absent"})


@pytest.mark.parametrize(
    ("argument", "name"), [("config", "absent"), ("config", "."), ("config", "cut"), ("recipe", "absent")]
)
def test_a_bad_config_or_recipe_does_not_make_a_step_look_damaged(tmp_path, argument, name):
    (tmp_path / "cut").write_text("{")
    tree = dict(w=np.ones(2))
    with tensorferry.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, tree)
        manager.save(2, tree | dict(more=np.ones(2)))
    with tensorferry.CheckpointManager(tmp_path / "run") as manager:
        with pytest.raises(tensorferry.Error, match=r"is missing|not valid JSON") as raised:
            tensorferry.load_state(tree, manager=manager, partial=True, **{argument: tmp_path / name})
        assert raised.value.kind == "invalid"
        assert tensorferry.load_state(tree, manager=manager, partial=True).step == 2


def test_a_run_whose_every_step_is_damaged_is_no_fresh_start(tmp_path):
    tree = dict(w=np.ones(10_000))
    with tensorferry.CheckpointManager(tmp_path) as manager:
        manager.save(1, tree)
    damage(tmp_path / "1", "flipped")
    with tensorferry.CheckpointManager(tmp_path) as manager, pytest.raises(tensorferry.DamagedError):
        tensorferry.load_state(tree, manager=manager)
