"""Runs pass between tensorferry and stock Orbax in both directions, in MaxText's layout."""

import jax
import orbax.checkpoint as ocp
import pytest
from maxtext.common import train_state_nnx
from orbax.checkpoint import v1

import tensorferry
from support import stock_orbax
from support.training import Job, each_mesh, shapes
from support.trees import abstract, bits
from support.worker import in_worker

each_api = pytest.mark.parametrize("api", ["manager", "v1"])
ITEMS = dict(manager="default", v1="state")


def orbax_save(api, directory, step, state, keep=None):
    if api == "manager":
        with ocp.CheckpointManager(directory, options=ocp.CheckpointManagerOptions(max_to_keep=keep)) as run:
            assert run.save(step, args=ocp.args.StandardSave(state))
    else:
        policy = keep and v1.training.preservation_policies.LatestN(keep)
        with v1.training.Checkpointer(directory, preservation_policy=policy) as run:
            assert run.save(step, state)


def orbax_restore(api, directory, target):
    if api == "manager":
        with ocp.CheckpointManager(directory) as run:
            return run.restore(run.latest_step(), args=ocp.args.StandardRestore(target))
    with v1.training.Checkpointer(directory) as run:
        return run.load(None, target)


@in_worker
@each_api
@each_mesh
def test_we_continue_a_run_of_orbax(tmp_path, api, devices):
    orbax_save(api, tmp_path, 2, Job("linen", devices).train(2).state)
    Job("linen", devices).resume(tmp_path).skip_batches(2).assert_goes_on_as_if_uninterrupted(2)

    job = Job("linen", devices).resume(tmp_path).run(tmp_path, until=3, max_to_keep=1)
    assert [path.name for path in tmp_path.glob("[0-9]*")] == ["3"]
    assert bits(orbax_restore(api, tmp_path, job.target)) == bits(job.state)


@in_worker
@each_api
@each_mesh
@pytest.mark.parametrize("writer", ["linen", "nnx"])
def test_orbax_continues_our_run(tmp_path, api, devices, writer):
    first = Job(writer, devices).run(tmp_path, until=2, item=ITEMS[api])
    on_disk = train_state_nnx.to_checkpoint_dict(first.state) if writer == "nnx" else first.state
    restored = orbax_restore(api, tmp_path, abstract(on_disk))
    assert (bits(restored), abstract(restored)) == (bits(on_disk), abstract(on_disk))

    orbax_save(api, tmp_path, 3, restored, keep=1)
    assert [path.name for path in tmp_path.glob("[0-9]*")] == ["3"]
    Job(writer, devices).resume(tmp_path).skip_batches(2).assert_goes_on_as_if_uninterrupted(2)


@in_worker
def test_nnx_state_is_stored_as_maxtext_stores_it(tmp_path):
    state = Job("nnx", 4).run(tmp_path / "ours", until=1).state
    stock_orbax.write(tmp_path / "theirs", train_state_nnx.to_checkpoint_dict(state))
    ours, theirs = (stock_orbax.read(tmp_path / item) for item in ("ours/1/default", "theirs"))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert bits(ours) == bits(theirs)
    assert bits(tensorferry.restore(tmp_path / "theirs", shapes("nnx", 1))) == bits(state)


@in_worker
def test_orbax_needs_no_target_and_sees_the_metadata(tmp_path):
    tree = dict(key=jax.random.key(3), w=Job("linen", 4).state.params["params"]["token_embedder"])
    tensorferry.save(tmp_path / "tree", tree, metadata=dict(note="kept"))
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(tmp_path / "tree")
        assert checkpointer.metadata(tmp_path / "tree").custom_metadata == dict(note="kept")
    assert (bits(restored), restored["key"].dtype) == (bits(tree), tree["key"].dtype)
