"""Training loops as Orbax's users write them, with no word of tensorferry. Run them in forked children."""

import contextlib
import os
from typing import NamedTuple

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import v1
from orbax.checkpoint._src.path import gcs_utils

import tensorferry
from support.conditions import warnings


class Moments(NamedTuple):
    count: object
    mu: object


def sharding(*spec):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P(*spec))


def placed(values, *spec):
    return jax.make_array_from_callback(values.shape, sharding(*spec), values.__getitem__)


def state_at(step):
    values = np.arange(512 * 1024, dtype=np.float32).reshape(512, 1024) + step
    return dict(
        params=dict(w=placed(values, "x"), b=placed(values.astype(jnp.bfloat16))),
        optimizer=(Moments(placed(np.int32(step)), [placed(-values, None, "x")]), ()),
        key=jax.random.wrap_key_data(placed(np.array([7, abs(step)], np.uint32))),
        host=np.full((3, 5), step, np.int64),
        step=step,
        rate=step / 4,
        nothing=None,
    )


def abstract(tree):
    def of(leaf):
        is_jax = isinstance(leaf, jax.Array)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) if is_jax else leaf

    return jax.tree.map(of, tree)


def contents(tree):
    """What two trees have in common if they are the same in this process, types and shardings included."""

    def of(leaf):
        if not isinstance(leaf, jax.Array):
            return (
                type(leaf).__name__,
                str(np.asarray(leaf).dtype),
                np.shape(leaf),
                np.asarray(leaf).tobytes(),
            )
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        shards = (jax.random.key_data(leaf) if is_key else leaf).addressable_shards
        parts = sorted((each.device.id, str(each.index), np.asarray(each.data).tobytes()) for each in shards)
        return str(leaf.dtype), leaf.shape, leaf.sharding.memory_kind, parts

    leaves, structure = jax.tree.flatten(tree)
    return str(structure), list(map(of, leaves))


def assert_same(found, expected):
    is_same = contents(found) == contents(expected)
    assert is_same, f"{found} is not {expected}"


def v0_step(run, step):
    """Resumes from the step before, and saves this one."""
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(run, options=options) as manager:
        assert manager.latest_step() == (step - 1 or None)
        if step > 1:
            targets = ocp.args.Composite(
                state=ocp.args.StandardRestore(abstract(state_at(0))),
                ema=ocp.args.PyTreeRestore(),
                data=ocp.args.JsonRestore(),
            )
            restored = manager.restore(step - 1, args=targets)
            assert_same(restored.state, state_at(step - 1))
            assert_same(restored.ema, dict(state_at(-step + 1)["params"], name="ema"))
            assert restored.data == dict(position=step - 1)
            assert manager.metadata(step - 1).custom_metadata == dict(step=step - 1)
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state_at(step)),
            ema=ocp.args.PyTreeSave(dict(state_at(-step)["params"], name="ema")),
            data=ocp.args.JsonSave(dict(position=step)),
        )
        manager.save(step, args=items, custom_metadata=dict(step=step))


def v1_step(run, step):
    policy = v1.training.preservation_policies.LatestN(2)
    with v1.training.Checkpointer(run, preservation_policy=policy) as checkpointer:
        assert (checkpointer.latest and checkpointer.latest.step) == (step - 1 or None)
        if step > 1:
            targets = dict(state=abstract(state_at(0)), ema=None, data=None)
            restored = checkpointer.load_checkpointables(step - 1, targets)
            assert_same(restored["state"], state_at(step - 1))
            assert_same(restored["ema"], dict(state_at(-step + 1)["params"], name="ema"))
            assert restored["data"] == dict(position=step - 1)
        ema = dict(state_at(-step)["params"], name="ema")
        items = dict(state=state_at(step), ema=ema, data=dict(position=step))
        checkpointer.save_checkpointables_async(step, items).result()


@contextlib.contextmanager
def hooked(**options):
    """Installs the hook, and requires that nothing in the block is left to stock Orbax."""
    tensorferry.orbax.install(**options)
    with warnings() as said:
        yield said
    assert not [each for each in said if "stock Orbax" in each]


def use_the_emulator():
    """Leads Orbax's three clients of Cloud Storage to STORAGE_EMULATOR_HOST, with no credentials."""
    os.environ.update(
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GOOGLE_AUTH_TOKEN_FOR_TESTING="none",
        TENSORSTORE_GCS_BACKEND="gcs",
        TENSORSTORE_GCS_HTTP_URL=os.environ["STORAGE_EMULATOR_HOST"],
    )
    for protocol in ("gs", "gcs"):
        fsspec.config.conf[protocol] = dict(token="anon", cache_timeout=0)
    gcs_utils._get_storage_control_client = lambda: None
