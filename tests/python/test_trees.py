"""save, restore and open give back what they were given, in the form that the target asks for."""

import collections
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import tensorferry
from support import arrays, stock_orbax
from support.conditions import (
    assert_mentions,
    damage,
    devices_of_kind,
    each_device_kind,
    files,
    logged,
)
from support.forked import forked
from support.trees import abstract, bits, mesh_of, sharding
from support.worker import in_worker

Pair = collections.namedtuple("Pair", "first second")
VALUES = arrays.values((8, 12, 16), np.float32)


@pytest.mark.parametrize("compress", ["none", "zstd"])
def test_every_dtype_comes_back_through_us_and_through_orbax(tmp_path, compress):
    tree = arrays.every_dtype()
    tensorferry.save(tmp_path / "tree", tree, compress=compress)
    assert bits(tensorferry.restore(tmp_path / "tree")) == bits(tree)
    assert bits(tensorferry.restore(str(tmp_path / "tree"), jax.tree.map(np.zeros_like, tree))) == bits(tree)
    assert bits(stock_orbax.restore(tmp_path / "tree")) == bits(tree)


@in_worker
@each_device_kind
def test_every_dtype_of_jax(tmp_path, device_kind):
    tree = jax.device_put(arrays.every_dtype())
    with devices_of_kind(device_kind):
        tensorferry.save(tmp_path / "tree", tree)
        assert bits(tensorferry.restore(tmp_path / "tree", abstract(tree))) == bits(tree)


def test_numpy_arrays_that_are_not_plain_blocks_of_memory(tmp_path):
    tree = dict(transposed=VALUES.T, strided=VALUES[::2, :, ::-3], big_endian=VALUES.astype(">f4"))
    tree |= dict(broadcast=np.broadcast_to(VALUES[0, 0], (5, 16)), empty=VALUES[:0], rank_0=np.array(2.5))
    tensorferry.save(tmp_path / "tree", tree)
    restored = tensorferry.restore(tmp_path / "tree")
    for name, array in tree.items():
        assert restored[name].shape == array.shape
        np.testing.assert_array_equal(restored[name], array)


def test_containers_and_leaves_take_their_types_from_the_target(tmp_path):
    def tree(number, text):
        scalars = dict(count=number, rate=number / 2, done=bool(number), numpy=np.float16(number))
        hollow = dict(none=None, dict={}, list=[])
        keyed = {10: number, 2: number + 1}
        return dict(pair=Pair(text, (number, [number])), keyed=keyed, scalars=scalars, hollow=hollow)

    saved = tree(2**10, "naïve / text")
    tensorferry.save(tmp_path / "tree", saved)
    restored = tensorferry.restore(tmp_path / "tree", tree(0, ""))
    assert restored == saved
    assert jax.tree.map(type, restored) == jax.tree.map(type, saved)

    plain = tensorferry.restore(tmp_path / "tree")
    assert plain["pair"] == dict(first="naïve / text", second=[1024, [1024]])
    assert plain["keyed"] == {"10": 1024, "2": 1025}
    assert plain["hollow"] == saved["hollow"]


def test_a_restore_leaves_its_target_alone(tmp_path):
    tensorferry.save(tmp_path / "tree", dict(w=VALUES))
    target = dict(w=np.zeros_like(VALUES))
    assert bits(tensorferry.restore(tmp_path / "tree", target)) == bits(dict(w=VALUES))
    assert not target["w"].any()


@in_worker
@each_device_kind
@pytest.mark.parametrize("axis_type", [AxisType.Auto.name, AxisType.Explicit.name])
def test_any_sharding_restores_into_any_other(tmp_path, device_kind, axis_type):
    line, square = (mesh_of(*shape, axis_type=AxisType[axis_type]) for shape in ((4,), (2, 2)))
    shardings = [sharding(line), sharding(line, "x"), sharding(line, None, None, "x")]
    shardings += [sharding(square, "y"), sharding(square, "y", None, "x"), sharding(square, None, ("x", "y"))]
    shardings += [jax.sharding.SingleDeviceSharding(jax.devices()[2])]
    with devices_of_kind(device_kind):
        tensorferry.save(tmp_path / "tree", [jax.device_put(VALUES, each) for each in shardings])
        for each in shardings:
            target = [jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=each)] * len(shardings)
            for array in tensorferry.restore(tmp_path / "tree", target):
                assert array.sharding == each
                for shard in array.addressable_shards:
                    np.testing.assert_array_equal(shard.data, VALUES[shard.index])


@in_worker
def test_replicas_are_written_once(tmp_path):
    values = arrays.values((512, 512), np.float32)
    tensorferry.save(tmp_path / "tree", dict(w=jax.device_put(values, sharding(mesh_of(4)))))
    assert sum(files(tmp_path).values()) < 1.1 * values.nbytes


@in_worker
@each_device_kind
def test_typed_random_keys_keep_their_generator(tmp_path, device_kind):
    def keys(seed):
        many = jax.device_put(jax.random.split(jax.random.key(seed), 4), sharding(mesh_of(4), "x"))
        return dict(many=many, rbg=jax.random.key(seed, impl="unsafe_rbg"), raw=jax.random.PRNGKey(seed))

    with devices_of_kind(device_kind):
        tensorferry.save(tmp_path / "tree", keys(1))
        for target in (keys(2), abstract(keys(2))):
            restored = tensorferry.restore(tmp_path / "tree", target)
            assert abstract(restored) == abstract(keys(1))
            assert bits(restored) == bits(keys(1))


class Network(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.blocks = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(11)])
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.blocks[10](x)))


@in_worker
@pytest.mark.parametrize("through", ["save", "manager"])
@pytest.mark.parametrize("target_is", ["concrete", "abstract"])
def test_nnx_objects_go_on_with_the_next_dropout_mask(tmp_path, through, target_is):
    def objects(seed):
        model = Network(seed)
        return dict(model=model, optimizer=nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param))

    saved, x = objects(0), VALUES[0, :, :4]
    for _ in range(3):
        saved["optimizer"].update(saved["model"], nnx.grad(lambda model: model(x).var())(saved["model"]))
    target = objects(1) if target_is == "concrete" else nnx.eval_shape(lambda: objects(1))
    if through == "save":
        tensorferry.save(tmp_path / "tree", saved)
        assert "value" in stock_orbax.read(tmp_path / "tree")["model"]["blocks"]["10"]["kernel"]
        restored = tensorferry.restore(tmp_path / "tree", target)
    else:
        with tensorferry.CheckpointManager(tmp_path) as manager:
            manager.save(3, saved)
            restored = manager.restore(3, target)
    assert bits(nnx.state(restored)) == bits(nnx.state(saved))
    np.testing.assert_array_equal(restored["model"](x), saved["model"](x))
    if target_is == "concrete":
        assert bits(nnx.state(target)) == bits(nnx.state(objects(1)))


def decoder(seed):
    cache, sown = nnx.Cache(jnp.full(3, seed)), nnx.Intermediate(jnp.full(2, seed))
    return nnx.Dict(
        decoder=nnx.Dict(decoder_norm=nnx.Dict(scale=nnx.Param(jnp.full(2, seed)))), cache=cache, sown=sown
    )


@in_worker
def test_a_run_leaves_a_maxtext_models_caches_and_intermediates_out(tmp_path):
    with tensorferry.CheckpointManager(tmp_path / "run") as manager, logged() as notes:
        manager.save(1, decoder(1))
        restored = manager.restore(1, nnx.eval_shape(lambda: decoder(2)), init=lambda: decoder(3))
        assert [restored.decoder.decoder_norm.scale[0], restored.cache[0], restored.sown[0]] == [1, 3, 3]
        assert_mentions(notes, "caches and intermediates", "(2)")
        assert list(stock_orbax.read(tmp_path / "run/1/default")) == ["params"]
        manager.save(2, nnx.state(decoder(4), nnx.Cache))  # On its own, a cache is what is meant.
        assert manager.restore(2, nnx.state(decoder(5), nnx.Cache))["cache"][0] == 4
    tensorferry.save(tmp_path / "all", decoder(6))
    assert tensorferry.restore(tmp_path / "all", decoder(7)).cache[0] == 6


def test_open_reads_slices(tmp_path):
    large = arrays.values((1500, 3, 1100), np.float32)  # Several tiles on two axes.
    tensorferry.save(tmp_path / "tree", dict(nested=[dict(w=large)], step=7))
    tree = tensorferry.open(tmp_path / "tree")
    lazy = tree["nested"][0]["w"]
    assert (lazy.shape, lazy.dtype, np.asarray(tree["step"])) == (large.shape, large.dtype, 7)
    np.testing.assert_array_equal(np.asarray(lazy), large, strict=True)
    for index in (5, -1, np.s_[700:900, 1], np.s_[..., 500:], np.s_[::7, :, ::-3], np.s_[9:9], (1, 2, 3)):
        np.testing.assert_array_equal(lazy[index], large[index], strict=True)
    for index in (1500, True, None, [1, 2]):
        with pytest.raises(IndexError):
            lazy[index]


WITHOUT_JAX = """
import sys
sys.modules.update(jax=None, flax=None)
import numpy, tensorferry
lazy = tensorferry.open(sys.argv[1])["w"]
with tensorferry.CheckpointManager(sys.argv[2]) as manager:
    manager.save(1, dict(w=numpy.asarray(lazy)))
    print(manager.restore()["w"].tolist())
"""


def test_eight_devices_write_and_one_two_and_no_jax_read(tmp_path):
    values = np.arange(16, dtype=np.int32)

    @forked
    def save():
        tensorferry.save(tmp_path / "tree", dict(w=jax.device_put(values, sharding(mesh_of(8), "x"))))

    @forked
    def restore():
        target = jax.device_put(jnp.zeros_like(values), sharding(mesh_of(jax.device_count()), "x"))
        return tensorferry.restore(tmp_path / "tree", dict(w=target))["w"].tolist()

    save(devices=8)
    assert restore(devices=1) == restore(devices=2) == values.tolist()
    environment = os.environ | dict(PYTHONPATH=str(Path(tensorferry.__file__).parents[1]))
    command = [sys.executable, "-c", WITHOUT_JAX, tmp_path / "tree", tmp_path / "run"]
    assert subprocess.check_output(command, env=environment, text=True) == f"{values.tolist()}\n"


def test_only_overwrite_replaces_a_checkpoint(tmp_path):
    tensorferry.save(tmp_path / "tree", dict(step=1))
    with pytest.raises(tensorferry.Error, match="overwrite"):
        tensorferry.save(tmp_path / "tree", dict(step=2))
    assert tensorferry.restore(tmp_path / "tree") == dict(step=1)
    tensorferry.save(tmp_path / "tree", dict(step=2), overwrite=True)
    assert tensorferry.restore(tmp_path / "tree") == dict(step=2)


@pytest.mark.parametrize(
    ("tree", "options", "named"),
    [
        (dict(odd=dict(leaf=object())), {}, "odd/leaf"),
        (dict(odd=np.array(["text"], object)), {}, "odd"),
        (dict(huge=2**70), {}, "huge"),
        ({"a.b": VALUES, "a": dict(b=VALUES)}, {}, "a.b"),
        (dict(w=jax.ShapeDtypeStruct((2,), np.float32)), {}, "w"),
        (dict(w=VALUES), dict(compress="zip"), "zip"),
        (dict(w=VALUES), dict(memory="plenty"), "plenty"),
    ],
    ids=["object", "object-array", "huge-integer", "one-name-twice", "abstract", "compress", "memory"],
)
def test_what_cannot_be_saved_is_named_and_leaves_nothing(tmp_path, tree, options, named):
    with pytest.raises(ValueError if options else tensorferry.Error) as refusal:
        tensorferry.save(tmp_path / "tree", tree, **options)
    assert_mentions(refusal.value, named)
    assert list(tmp_path.iterdir()) == []


@in_worker
def test_a_donated_array_is_named(tmp_path):
    array = jnp.ones(4)
    array.delete()
    with pytest.raises(tensorferry.Error, match="spent"):
        tensorferry.save(tmp_path / "tree", dict(spent=array))


@pytest.mark.parametrize("how", ["flipped", "truncated", "deleted"])
def test_damage_is_an_error_that_names_the_tensor(tmp_path, how):
    tensorferry.save(tmp_path / "tree", dict(kernel=arrays.values((256, 256), np.float32)))
    damage(tmp_path / "tree", how)
    with pytest.raises(tensorferry.DamagedError, match=None if how == "deleted" else "kernel"):
        tensorferry.restore(tmp_path / "tree")
