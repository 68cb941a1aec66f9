"""A save has the form that its path and its tree call for."""

import logging

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import tensorferry
from support.forked import forked
from support.weights import BF16, digests, read_weights


@forked
def continue_with_stock_orbax(run):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    model.seen = nnx.Cache(np.arange(3.0, dtype="f4"))
    state = nnx.state(model)
    with tensorferry.CheckpointManager(run) as ours:
        ours.save(1, state)
    with ocp.CheckpointManager(run) as stock:
        restored = stock.restore(1, args=ocp.args.StandardRestore(nnx.state(model)))
    return [
        {name: np.asarray(each) for name, each in nnx.to_pure_dict(tree).items()}
        for tree in (state, restored)
    ]


def test_stock_orbax_continues_a_plain_nnx_run(tmp_path):
    saved, restored = continue_with_stock_orbax(tmp_path / "run")
    assert digests(restored) == digests(saved)


@forked
def save_after_a_linen_step(run):
    with tensorferry.CheckpointManager(run) as manager:
        manager.save(1, dict(params=dict(params=dict(kernel=np.ones((2, 3), "f4"), bias=np.ones(3, "f4")))))
    with tensorferry.CheckpointManager(run) as manager:
        manager.save(2, manager.restore(1, nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))))


def test_a_run_in_the_linen_layout_keeps_it(tmp_path):
    save_after_a_linen_step(tmp_path / "run")
    assert tensorferry.diff(tmp_path / "run/1", tmp_path / "run/2")["equal"]


def test_a_safetensors_path_gets_that_format(tmp_path):
    file, tree = (
        tmp_path / "x.safetensors",
        dict(a=dict(w=np.arange(6, dtype=BF16).reshape(2, 3)), b=np.ones(2)),
    )
    tensorferry.save(file, tree)
    assert digests(read_weights(file)) == digests({"a/w": tree["a"]["w"], "b": tree["b"]})
    np.testing.assert_array_equal(tensorferry.restore(file, tree)["a"]["w"], tree["a"]["w"])
    with pytest.raises(tensorferry.Error, match="overwrite=True"):
        tensorferry.save(file, tree)
    for keywords in (
        dict(tree=dict(name="text")),
        dict(tree=tree, metadata=dict(loss=1)),
        dict(tree=tree, zarr=2),
    ):
        with pytest.raises(tensorferry.Error, match="safetensors"):
            tensorferry.save(file, overwrite=True, **keywords)
    tensorferry.save(file, dict(c=np.ones(1)), overwrite=True)
    assert read_weights(file).keys() == {"c"}


def test_routine_adaptations_are_one_line_of_info(tmp_path, caplog):
    tensorferry.save(tmp_path / "tree", dict(w=np.float32([0.1, 1e6])))
    with caplog.at_level(logging.INFO, "tensorferry"):
        tensorferry.restore(tmp_path / "tree", dict(w=np.zeros(2, BF16)))
    (record,) = caplog.records
    assert record.levelname == "INFO"
    assert "cast from float32 to bfloat16" in record.message
    assert "2 values rounded" in record.message
    with pytest.raises(tensorferry.MismatchError, match="w has 1 value that the target's dtype cannot hold"):
        tensorferry.restore(tmp_path / "tree", dict(w=np.zeros(2, np.float16)))
