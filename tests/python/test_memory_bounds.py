"""Beyond the arrays themselves, a save or a restore takes at most the budget + 32 MiB, and keeps nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorferry
from benchmarks.resident import Growth, resident_mib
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
    @forked
    def measure():
        with devices_of_kind(device_kind):
            tree = random_tree(mib)
            warm_up(tmp_path / "warm-up", tree, budget << 20)
            with tensorferry.CheckpointManager(tmp_path / "run", max_to_keep=1, memory=budget << 20) as run:
                saving = Growth()
                for step in range(saves):
                    run.save(step, tree)
                run.wait_until_finished()
                assert saving.peak_mib() <= budget + OVERHEAD_MIB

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
