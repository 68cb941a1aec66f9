"""The hook gives what stock Orbax gives, whichever of the two has saved."""

import contextlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from orbax.checkpoint import v1
from orbax.checkpoint._src.metadata.pytree_metadata_options import PyTreeMetadataOptions

from support.forked import forked
from support.orbax_jobs import abstract, contents, hooked, placed, sharding, state_at

VALUES = np.arange(48, dtype=np.float32).reshape(8, 6) / 3


def pytree(**options):
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))


def save_all(folder):
    tree = dict(w=placed(VALUES, "x"), host=VALUES, count=placed(np.arange(4, dtype=np.int32)), n=3, name="a")
    pytree().save(folder / "plain", tree, custom_metadata=dict(of="step"))
    pytree(use_ocdbt=False, use_zarr3=True).save(folder / "files", tree)
    casts = jax.tree.map(lambda _: ocp.SaveArgs(), tree)
    for name, dtype in dict(w="bfloat16", host="float16", n="float64").items():
        casts[name] = ocp.SaveArgs(dtype=np.dtype(dtype))
    pytree().save(folder / "cast", args=ocp.args.PyTreeSave(tree, casts, custom_metadata=dict(of="tree")))
    pytree(pytree_metadata_options=PyTreeMetadataOptions(support_rich_types=True)).save(
        folder / "rich", state_at(1)
    )
    with ocp.StandardCheckpointer() as checkpointer:
        keys = jax.random.split(jax.random.key(1, impl="rbg"), 4)
        checkpointer.save(
            folder / "keys", {"keys": {1: keys}, "a/b": {"c.d": np.float32(2)}, "empty": {}, "flag": True}
        )
        checkpointer.save(folder / "nnx", nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0))))
    v1.save(folder / "v1", state_at(2) | dict(name="b"))
    v1.save(folder / "leaf", placed(VALUES, None, "x"))


def described(metadata):
    def of(leaf):
        return type(leaf).__name__, *(str(getattr(leaf, key, "")) for key in ("shape", "dtype", "sharding"))

    return jax.tree.map(of, metadata)


def restores(folder):
    """Each case is a function."""

    def array(spec=(), **fields):
        return ocp.ArrayRestoreArgs(sharding=sharding(*spec), **fields)

    def some(**args):
        item = dict.fromkeys(args, 0)
        return pytree().restore(folder / "plain", ocp.args.PyTreeRestore(item, args, partial_restore=True))

    def v1_load(target, **options):
        context = v1.Context()
        context.pytree.loading.partial_load = options.get("partial", False)
        context.array.loading.enable_padding_and_truncation = options.get("pads", False)
        with context:
            return v1.load(folder / "v1", target)

    def transformed():
        item, args = dict(moved=0), dict(moved=array())
        transforms = dict(moved=ocp.Transform(original_key="w"))
        return pytree().restore(folder / "plain", ocp.args.PyTreeRestore(item, args, transforms))

    def laid_out():
        w = some(w=ocp.ArrayRestoreArgs(sharding=Format(Layout((1, 0)), sharding())))["w"]
        return w, w.format.layout.major_to_minor

    standard = ocp.StandardCheckpointer()
    rich = pytree(pytree_metadata_options=PyTreeMetadataOptions(support_rich_types=True))
    w = jax.ShapeDtypeStruct((600, 512), jnp.bfloat16, sharding=sharding(None, "x"))
    return {
        **{
            name: lambda name=name: pytree().restore(folder / name)
            for name in ("plain", "files", "cast", "keys")
        },
        "metadata": lambda: described(pytree().metadata(folder / "cast").item_metadata.tree),
        "custom": lambda: [
            pytree().metadata(folder / "plain").custom_metadata,
            pytree().metadata(folder / "cast").item_metadata.custom_metadata,
        ],
        "rich": lambda: str(jax.tree.structure(rich.restore(folder / "rich"))),
        "resharded": lambda: some(w=array((None, "x"))),
        "mesh": lambda: some(w=ocp.ArrayRestoreArgs(mesh=sharding().mesh, mesh_axes=jax.P("x"))),
        "types": lambda: some(
            w=ocp.RestoreArgs(np.ndarray),
            host=array(("x",)),
            n=ocp.RestoreArgs(float),
            name=ocp.RestoreArgs(),
        ),
        "dtypes": lambda: some(
            w=array(dtype=jnp.float16), host=ocp.RestoreArgs(dtype=np.float64), count=array(dtype=np.float32)
        ),
        "scalar as array": lambda: some(n=array()),
        "padded": lambda: some(w=array(("x",), global_shape=(12, 4), strict=False)),
        "offloaded": lambda: some(
            w=ocp.ArrayRestoreArgs(sharding=sharding().with_memory_kind("pinned_host"))
        ),
        "layout": laid_out,
        "transformed": transformed,
        "nnx": lambda: standard.restore(folder / "nnx", nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(1)))),
        "v1": lambda: v1_load(None),
        "v1 target": lambda: v1_load(abstract(state_at(0)) | dict(name="")),
        "v1 partial": lambda: v1_load(dict(params=dict(w=w)), partial=True, pads=True),
        "v1 placeholder": lambda: str(v1_load(jax.tree.map(lambda _: ..., state_at(0)) | dict(name=""))),
        "v1 metadata": lambda: described(v1.metadata(folder / "v1").metadata),
        "v1 leaf": lambda: v1.load(folder / "leaf"),
    }


@forked
def saved(folder, is_hooked):
    with hooked() if is_hooked else contextlib.nullcontext():
        save_all(folder)
    return folder


@forked
def restored(folder, is_hooked):
    with hooked() if is_hooked else contextlib.nullcontext():
        return {name: contents(case()) for name, case in restores(folder).items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {each: saved(tmp_path_factory.mktemp("saved"), each, devices=2) for each in (False, True)}


@pytest.fixture(scope="module")
def expected(folders):
    return restored(folders[False], False, devices=2)


@pytest.mark.parametrize(("saves", "restores"), [(True, False), (False, True), (True, True)])
def test_restores_are_the_same(folders, expected, saves, restores):
    found = restored(folders[saves], restores, devices=2)
    assert [name for name in expected if found[name] != expected[name]] == []


def test_restores_are_the_same_with_device_copies(tmp_path, expected, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_FORCE_DEVICE_COPIES", "1")
    found = restored(saved(tmp_path, True, devices=2), True, devices=2)
    assert [name for name in expected if found[name] != expected[name]] == []


def test_the_trees_are_described_as_orbax_describes_them(folders):
    def read(file):
        fields = json.loads(file.read_text())
        for entry in fields["tree_metadata"].values():
            entry["value_metadata"].pop("write_shape", None)
        return fields | dict(value_metadata_tree="value_metadata_tree" in fields)

    files = [file.relative_to(folders[False]) for file in folders[False].rglob("_METADATA")]
    assert len(files) == 8
    for file in files:
        assert (folders[True] / file).with_name("tensorferry.json").exists()
        assert read(folders[True] / file) == read(folders[False] / file)
