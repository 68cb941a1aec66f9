"""Beyond the arrays themselves, a save or a restore takes at most the budget + 32 MiB, and keeps nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorferry
from benchmarks.resident import Growth, resident_mib
from support import processes
from support.conditions import devices_of_kind, each_device_kind, full
from support.forked import forked
from support.trees import abstract, mesh_of, sharding

OVERHEAD_MIB = 32


def random_tree(mib):
    values = np.random.default_rng(0).integers(0, 2**32, (mib * 32, 8192), np.uint32)
    columns = sharding(mesh_of(jax.device_count()), None, "x")
    return dict(w=jnp.copy(jax.device_put(values, columns)).block_until_ready())


def warm_up(path, like, memory):
    """Code that runs for the first time becomes resident too, and XLA compiles for each shape and device."""
    tensorferry.save(path, jax.tree.map(jnp.zeros_like, like), compress="zstd")
    tensorferry.restore(path, abstract(like), memory=memory)


@each_device_kind
@pytest.mark.parametrize(
    ("mib", "budget", "saves", "devices"),
    [(192, 64, 2, 4), full(192, 64, 2, 1), full(1024, 128, 20, 1)],
)
def test_an_array_larger_than_the_budget(tmp_path, device_kind, mib, budget, saves, devices):
    staging = budget // 2

    @forked
    def measure():
        with devices_of_kind(device_kind):
            tree = random_tree(mib)
            warm_up(tmp_path / "warm-up", tree, budget << 20)
            saving = Growth()
            tensorferry.save(tmp_path / "tree", tree, memory=budget << 20)
            assert saving.peak_mib() <= budget + OVERHEAD_MIB

            limits = dict(memory=budget << 20, staging_memory=staging << 20)
            with tensorferry.CheckpointManager(tmp_path / "run", max_to_keep=1, **limits) as run:
                saving = Growth()
                for step in range(saves):
                    run.save(step, tree)
                run.wait_until_finished()
                assert saving.peak_mib() <= budget + staging + OVERHEAD_MIB

                restoring = Growth()
                restored = jax.block_until_ready(run.restore(target=abstract(tree)))
                assert restoring.peak_mib() <= mib + budget + OVERHEAD_MIB
        assert np.array_equal(restored["w"], tree["w"])

    measure(devices=devices)


@forked
@each_device_kind
def test_memory_does_not_creep_over_50_saves(tmp_path, device_kind):
    tree, resident = random_tree(8), []
    advance = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf + 1, tree), donate_argnums=0)
    with devices_of_kind(device_kind), tensorferry.CheckpointManager(tmp_path, max_to_keep=1) as manager:
        for step in range(50):
            manager.save(step, tree := advance(tree))
            manager.wait_until_finished()
            resident.append(resident_mib())
    # The allocator keeps a tile for each thread that has had one, which is a few jumps and no creep.
    assert resident[-1] - resident[10] < OVERHEAD_MIB
    assert np.median(np.diff(resident[10:])) < 0.05


@forked
def test_a_restored_array_that_is_dropped_gives_its_memory_back(tmp_path):
    tensorferry.save(tmp_path / "tree", [np.full(2**20, i) for i in range(9)])
    *others, kept = tensorferry.restore(tmp_path / "tree")
    before = resident_mib()
    del others
    assert before - resident_mib() > 60
    assert (kept == 8).all()


@pytest.mark.parametrize("shape", [(2 * 25_000_009,), (2 * 5_003, 2 * 2_003), (3, 2 * 5_000_011)])
def test_a_shard_whose_length_has_no_handy_divisor(tmp_path, shape):
    @forked
    def measure():
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
        values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        sharding = jax.NamedSharding(mesh, jax.P(*[None] * int(np.argmax(shape)), "x"))
        tree = dict(w=jax.device_put(values, sharding).block_until_ready())
        saving = Growth()
        tensorferry.save(tmp_path / "tree", tree, memory="16MiB")
        assert saving.peak_mib() <= 16 + OVERHEAD_MIB
        assert np.array_equal(tensorferry.restore(tmp_path / "tree")["w"], values)

    measure(devices=2)


def warm_peak_mib(job):
    """Returns how far resident memory rises during the second run of `job`."""
    jax.block_until_ready(job())
    growth = Growth()
    result = jax.block_until_ready(job())
    return growth.peak_mib(), result


@pytest.mark.full
@forked
@pytest.mark.parametrize(
    ("stored", "wanted"), [("bfloat16", "float64"), ("int64", "int32"), ("int8", "int4")]
)
@pytest.mark.parametrize("is_on_device", [False, True])
def test_a_cast_that_numpy_makes(tmp_path, stored, wanted, is_on_device):
    shape = (128 * 2**20 // max(np.dtype(stored).itemsize, np.dtype(wanted).itemsize) // 4096, 4096)
    tensorferry.save(tmp_path / "tree", [np.full(shape, 3, stored)])
    target = [(jax.ShapeDtypeStruct if is_on_device else np.empty)(shape, wanted)]
    with jax.enable_x64():
        peak, (restored,) = warm_peak_mib(
            lambda: tensorferry.restore(tmp_path / "tree", target, memory="16MiB")
        )
    assert peak <= restored.nbytes / 2**20 + 16 + OVERHEAD_MIB
    assert restored.dtype == wanted
    assert (np.asarray(restored) == 3).all()


@forked
def test_an_integer_that_does_not_fit_is_found_in_the_last_window(tmp_path):
    values = np.zeros(2**20, np.int64)
    values[-1] = 2**31
    tensorferry.save(tmp_path / "tree", [values])
    with pytest.raises(tensorferry.MismatchError, match="values that int32 cannot hold"):
        tensorferry.restore(tmp_path / "tree", [np.empty(2**20, np.int32)], memory="4MiB")


@forked
@pytest.mark.parametrize("make", [np.empty, jax.ShapeDtypeStruct])
@pytest.mark.parametrize("shape", [(4096, 8192), (2, 2**24)])
def test_the_fingerprint_of_a_base(tmp_path, make, shape):
    tensorferry.save(tmp_path / "base", dict(params=dict(d=dict(kernel=np.ones(shape, "bfloat16")))))
    factors = dict(kernel_lora_a=np.ones((8, 2), "float32"), kernel_lora_b=np.ones((2, 8), "float32"))
    target = dict(params=dict(d=dict(kernel=make(shape, "bfloat16")) | factors))
    sources = dict(weights_path=tmp_path / "base", lora=dict(lora_rank=2, lora_alpha=2.0))
    peak, record = warm_peak_mib(lambda: tensorferry.load_state(target, **sources, memory="16MiB").lora)
    assert record["base"]["ordered_sums"]
    assert peak <= 64 + 16 + OVERHEAD_MIB


@forked
def test_a_slice_with_steps(tmp_path):
    values = np.arange(2**25, dtype=np.int32).reshape(8192, 4096)
    tensorferry.save(tmp_path / "tree", [values])
    peak, part = warm_peak_mib(lambda: tensorferry.open(tmp_path / "tree")[0][::100, ::-500])
    np.testing.assert_array_equal(part, values[::100, ::-500])
    assert peak <= OVERHEAD_MIB


@pytest.mark.full
@each_device_kind
def test_replicas_that_exchange_an_array_larger_than_the_budget(tmp_path, device_kind):
    tree = [np.ones((6144, 4096), np.float32), *np.ones((32, 512, 512), np.float32)]
    tensorferry.save(tmp_path / "tree", tree)

    def measure(index):
        target = [
            jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(mesh_of(2))) for leaf in tree
        ]
        with devices_of_kind(device_kind):
            return warm_peak_mib(lambda: tensorferry.restore(tmp_path / "tree", target, memory="32MiB"))[0]

    assert max(processes.run(2, measure)) <= 128 + 32 + OVERHEAD_MIB


@pytest.mark.full
def test_a_restore_of_100_000_leaves(tmp_path):
    def tree():
        return {
            f"layers_{i}": {f"expert_{j}": dict(kernel=np.ones(4, "f4")) for j in range(1000)}
            for i in range(100)
        }

    @forked
    def measure():
        growth = Growth()
        result = tree()
        result_mib, growth = growth.peak_mib(), Growth()
        tensorferry.restore(tmp_path / "tree", result, memory="32MiB")
        assert growth.peak_mib() <= result_mib + 32 + OVERHEAD_MIB + 100_000 / 512

    forked(lambda: tensorferry.save(tmp_path / "tree", tree()))()
    measure()


def test_device_copies_from_a_bucket(s3):
    tensorferry.save(s3 / "tree", [np.ones((6144, 8192), np.float32)], compress="none")

    @forked
    def measure():
        target = [jax.ShapeDtypeStruct((6144, 8192), np.float32, sharding=sharding(mesh_of(2), None, "x"))]
        with devices_of_kind("accelerator"):
            return warm_peak_mib(lambda: tensorferry.restore(s3 / "tree", target, memory="64MiB"))[0]

    assert measure(devices=2) <= 192 + 64 + OVERHEAD_MIB
