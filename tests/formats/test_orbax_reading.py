"""tensorferry reads what stock Orbax writes."""

import collections
import json
import socket
from unittest import mock

import flax.serialization
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1
from orbax.checkpoint._src.serialization import tensorstore_utils

from support import cli, stock_orbax
from support.arrays import FORMS, every_dtype, small_tree, values
from support.forked import forked, start
from support.weights import BF16, digests, flatten

Moments = collections.namedtuple("Moments", "count mu nu")
ZARRS = pytest.mark.parametrize("zarr3", [False, True], ids=["zarr2", "zarr3"])


def expected(tree):
    """The digests of the arrays and numbers in any JAX tree."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        if not isinstance(leaf, str):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            arrays[name] = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
    return digests(arrays)


@forked
def saved(path, make_tree, **options):
    tree = make_tree()
    stock_orbax.write(path, tree, **options)
    return expected(tree)


def assert_read_as_saved(folder, make_tree, **options):
    wanted = saved(folder / "item", make_tree, **options)
    assert cli.digests(folder / "item") == wanted


def sharded_tree(on_host=False):
    plan = {
        "both_axes": (values((48, 64), np.float32), ("data", "model")),
        "swapped_axes": (values((48, 64), BF16), ("model", "data")),
        "columns": (values((24, 64), np.float32), (None, "model")),
        "joined_axes": (values((48, 5), np.int32), (("data", "model"),)),
        "stacked": (values((48, 3, 64), BF16), ("data", None, "model")),
        "replicated": (values((40, 64), np.float32), ()),
        "primes": (values((37, 3, 23), np.float32), ()),
        "scalar": (values((), np.int32), ()),
    }
    if on_host:
        return {name: array for name, (array, _) in plan.items()}
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("data", "model"))
    return {
        name: jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, PartitionSpec(*axes)), array.__getitem__
        )
        for name, (array, axes) in plan.items()
    }


@pytest.mark.parametrize("form", [form for form in FORMS if "planes" not in form])
def test_every_storage_form(tmp_path, form):
    ocdbt, zarr, compression = FORMS[form]
    options = dict(use_ocdbt=ocdbt, use_zarr3=zarr == 3, use_compression=compression == "zstd")
    assert_read_as_saved(tmp_path, small_tree, **options)


@ZARRS
def test_every_dtype(tmp_path, zarr3):
    assert_read_as_saved(tmp_path, every_dtype, use_zarr3=zarr3)


def test_the_unused_bits_of_an_int4_do_not_count(tmp_path):
    plain = values((5, 7), "int4")
    stock_orbax.save(tmp_path / "item", dict(w=plain.astype(np.int8).view(ml_dtypes.int4)))
    assert cli.digests(tmp_path / "item") == digests(dict(w=plain))


@ZARRS
@pytest.mark.parametrize("chunk_bytes", [None, 1600])
def test_shards_of_eight_devices(tmp_path, zarr3, chunk_bytes):
    save_args = {name: ocp.SaveArgs(chunk_byte_size=chunk_bytes) for name in sharded_tree(on_host=True)}
    assert_read_as_saved(tmp_path, sharded_tree, save_args=save_args, use_zarr3=zarr3, devices=8)


def test_two_writing_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def write(rank):
        jax.distributed.initialize(
            address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        stock_orbax.write(tmp_path / "item", sharded_tree(), use_zarr3=True)
        jax.distributed.shutdown()

    for wait in [start(write, rank, devices=4) for rank in (1, 0)]:
        wait()
    assert (tmp_path / "item/ocdbt.process_1").is_dir()
    assert cli.digests(tmp_path / "item") == digests(sharded_tree(on_host=True))


def test_leaves_that_are_not_arrays(tmp_path):
    def tree():
        vector = values((3,), np.float32)
        return dict(
            python=dict(int=-(1 << 40), float=0.1, bool=True),
            numpy=np.int16(3),
            text=dict(empty="", wide='größe "模型"\n'),
            empty=dict(none=None, dict={}, list=[], tuple=()),
            list=[vector + i for i in range(12)],
            namedtuple=Moments(3, vector, -vector),
            int_keys={0: vector, 10: 2 * vector},
            opt_state=optax.scale_by_adam().init(dict(w=jnp.ones((2, 3)))),
            keys=dict(typed=jax.random.key(1), rbg=jax.random.key(2, impl="rbg")),
        )

    assert_read_as_saved(tmp_path, tree)
    other = {leaf["name"]: leaf for leaf in cli.report("inspect", tmp_path / "item")["other"]}
    assert {name: leaf["kind"].lower() for name, leaf in other.items()} == {
        **{f"empty/{kind}": kind for kind in ("none", "dict", "list", "tuple")},
        **{f"text/{name}": "string" for name in ("empty", "wide")},
    }
    assert other["text/wide"]["value"] == 'größe "模型"\n'


def test_an_nnx_state(tmp_path):
    def state():
        rngs = nnx.Rngs(0)
        return nnx.state(nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)))

    assert_read_as_saved(tmp_path, state)


def test_a_list_at_the_root(tmp_path):
    assert_read_as_saved(tmp_path, lambda: [values((3,), np.float32), dict(w=values((2, 2), BF16))])


@pytest.mark.parametrize("ocdbt", [True, False], ids=["ocdbt", "files"])
def test_odd_keys(tmp_path, ocdbt):
    keys = [
        "model.layers.0.weight",
        "größe",
        "模型",
        "two words",
        "it's",
        "a,b",
        "0",
        "c",
        "w",
        "w-1",
        "w_scale",
    ]
    tree = {key: values((2, 1 + i), np.float32) for i, key in enumerate(keys)}
    tree["outer.dot"] = {"inner/slash": values((3,), np.int32)}
    assert_read_as_saved(tmp_path, lambda: tree, use_ocdbt=ocdbt, use_zarr3=True)
    paths = [tensor["path"] for tensor in cli.report("inspect", tmp_path / "item")["tensors"]]
    assert ["outer.dot", "inner/slash"] in paths


def test_a_b_tree_of_several_levels(tmp_path):
    add_options = tensorstore_utils._add_ocdbt_write_options

    def with_small_nodes(spec, **options):
        add_options(spec, **options)
        spec["config"]["max_decoded_node_bytes"] = 600

    with mock.patch.object(tensorstore_utils, "_add_ocdbt_write_options", with_small_nodes):
        assert_read_as_saved(tmp_path, lambda: {f"layer_{i}": np.arange(i, i + 3) for i in range(200)})


def test_a_manager_s_newest_finished_step_is_chosen(tmp_path):
    trees = {step: dict(w=np.arange(step)) for step in (9, 10, 200)}

    @forked
    def write():
        with ocp.CheckpointManager(
            tmp_path, options=ocp.CheckpointManagerOptions(step_prefix="step")
        ) as manager:
            for step, tree in trees.items():
                items = dict(state=ocp.args.StandardSave(tree), iter=ocp.args.JsonSave(dict(position=step)))
                manager.save(step, args=ocp.args.Composite(**items))

    write()
    (tmp_path / "step_200").rename(tmp_path / "step_200.orbax-checkpoint-tmp")
    report = cli.report("inspect", tmp_path)
    assert (report["format"], report["step"], report["item"]) == ("orbax", 10, "state")
    assert cli.digests(tmp_path) == digests(trees[10])
    assert cli.digests(tmp_path, "--step", 9) == digests(trees[9])
    assert "10" in cli.error("inspect", tmp_path, "--step", 11)


def test_a_run_of_the_v1_interface(tmp_path):
    @forked
    def write():
        with v1.training.Checkpointer(tmp_path / "run") as run:
            run.save_checkpointables(7, dict(items=sharded_tree(), config=dict(layers=3)))

    write(devices=8)
    assert cli.digests(tmp_path / "run") == digests(sharded_tree(on_host=True))


def test_a_bare_array(tmp_path):
    array = values((6, 5), np.float32)
    forked(lambda: v1.save(tmp_path / "step", jnp.asarray(array)))()
    assert cli.digests(tmp_path / "step") == digests({"": array})


def test_a_manifest_of_many_versions(tmp_path):
    tree = {f"part_{i}": dict(w=values((20, 16 + i), np.float32)) for i in range(18)}

    @forked
    def write():
        for name, part in tree.items():
            v1.partial.save(tmp_path / "step", {name: part})
        v1.partial.finalize(tmp_path / "step")

    write()
    assert cli.digests(tmp_path / "step") == digests(flatten(tree))


def test_the_entry_of_an_empty_dict_that_was_filled_later_is_passed_over(tmp_path):
    tree = dict(filled=dict(w=values((3,), np.float32)), empty={})
    item = stock_orbax.save(tmp_path / "item", tree)
    metadata = json.loads((item / "_METADATA").read_text())
    leaves = metadata["tree_metadata"]
    leaves["('filled',)"] = json.loads(json.dumps(leaves["('empty',)"]).replace("empty", "filled"))
    (item / "_METADATA").write_text(json.dumps(metadata))
    cli.convert(item, tmp_path / "copy", "--to", "orbax")
    for restored in map(stock_orbax.restore, (item, tmp_path / "copy")):
        assert (expected(restored), restored["empty"]) == (expected(tree), {})


def test_metrics_that_are_not_finite(tmp_path):
    tree, metrics = dict(w=np.arange(3)), dict(losses=[1.0, float("nan")], best=-float("inf"))
    forked(
        lambda: ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).save(
            tmp_path / "step", tree, custom_metadata=metrics
        )
    )()
    assert cli.digests(tmp_path / "step") == digests(tree)


def test_the_msgpack_form_of_old_releases(tmp_path):
    """Those need an old JAX, so Flax and TensorStore write the files, and stock Orbax vouches for them."""
    tree = dict(params=dict(bias=values((7,), BF16), kernel=values((40, 30), np.float32)), epoch=4, rate=0.25)

    @forked
    def write():
        kernel = tree["params"]["kernel"]
        spec = dict(driver="zarr", kvstore=f"file://{tmp_path}/params.kernel")
        spec["metadata"] = dict(chunks=[16, 30], compressor=dict(id="zstd", level=1))
        tensorstore.open(spec, create=True, dtype=kernel.dtype, shape=kernel.shape).result().write(
            kernel
        ).result()
        aggregate = tree | dict(params=tree["params"] | dict(kernel="PLACEHOLDER://params.kernel"))
        (tmp_path / "checkpoint").write_bytes(flax.serialization.msgpack_serialize(aggregate))
        assert expected(ocp.PyTreeCheckpointer().restore(tmp_path)) == expected(tree)
        return expected(tree)

    wanted = write()
    assert cli.digests(tmp_path) == wanted
