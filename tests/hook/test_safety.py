"""What the hook adds to Orbax, and what it leaves to it."""

import asyncio
import dataclasses
import os
import subprocess
import sys
import threading
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1
from orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler import BasePyTreeCheckpointHandler

import tensorferry
from support import cli, processes
from support.conditions import assert_mentions, bytes_read, damage, files_limited_to, warnings
from support.forked import forked
from support.orbax_jobs import abstract, assert_same, hooked, placed, state_at


def save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def restore(path, target=None):
    return ocp.StandardCheckpointer().restore(path, target)


def is_ours(item):
    return (item / "tensorferry.json").exists()


@pytest.mark.parametrize("how", ["flipped", "truncated", "deleted"])
@forked
def test_damage_is_found(tmp_path, how):
    with hooked():
        save(tmp_path / "state", state_at(1))
        damage(tmp_path / "state", how)
        with pytest.raises(tensorferry.DamagedError):
            restore(tmp_path / "state", abstract(state_at(0)))


@pytest.mark.parametrize("copies", ["0", "1"])
@forked
def test_arrays_may_change_once_save_returns(tmp_path, copies):
    os.environ["TENSORFERRY_FORCE_DEVICE_COPIES"] = copies
    go_on, finish = threading.Event(), tensorferry._core.ItemSave.finish
    held = mock.patch.object(tensorferry._core.ItemSave, "finish", lambda self: go_on.wait() and finish(self))
    with hooked(), held, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state := state_at(1))
        state["host"] += 1
        jax.block_until_ready(jax.jit(lambda w: w + 1, donate_argnums=0)(state["params"]["w"]))
        go_on.set()
    assert_same(restore(tmp_path / "state", abstract(state_at(0))), state_at(1))


def test_a_full_disk_in_one_process_commits_nothing(tmp_path):
    def job(index):
        limit = files_limited_to(100_000 if index == 1 else 1 << 40)
        with hooked(), limit, pytest.raises(tensorferry.Error, match="File too large"):
            save(tmp_path / "state", state_at(1))

    processes.run(2, job, heartbeat_seconds=10)
    assert not (tmp_path / "state").exists()
    assert not [file for file in tmp_path.rglob("d/*") if file.is_file()]


@forked
def test_a_cancelled_save_commits_nothing(tmp_path):
    go_on, finish = threading.Event(), tensorferry._core.ItemSave.finish
    held = mock.patch.object(tensorferry._core.ItemSave, "finish", lambda self: go_on.wait() and finish(self))
    with hooked(), held, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state_at(1))
        threading.Timer(0.2, go_on.set).start()
        checkpointer.cancel()
    assert not (tmp_path / "state").exists()


def test_replicas_divide_the_reading(tmp_path):
    values = np.random.default_rng(0).random((4096, 1024), np.float32)

    def job(_):
        with hooked():
            v1.save(tmp_path / "state", tree := dict(w=placed(values)))
            shares = []
            for load in (v1.load, lambda path, target: restore(path / "state", target)) * 2:
                with bytes_read() as read:
                    assert_same(load(tmp_path / "state", abstract(tree)), tree)
                shares.append(read() / values.nbytes)
        return shares[2:]

    assert all(0.45 < share < 0.6 for shares in processes.run(2, job) for share in shares)


def test_some_processes_save_on_their_own(tmp_path):
    def job(index):
        jax.devices()
        ocp.multihost.initialize_runtime_to_distributed_ids()
        if index == 0:
            return
        options = ocp.options.MultiprocessingOptions(primary_host=1, active_processes={1, 2})
        mesh = jax.sharding.Mesh(np.array(jax.devices()[1:]), "x")
        w = jax.make_array_from_callback((8,), jax.NamedSharding(mesh, jax.P("x")), np.arange(8).__getitem__)
        with hooked():
            handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
            checkpointer = ocp.Checkpointer(handler, multiprocessing_options=options)
            checkpointer.save(tmp_path / "state", dict(w=w, host=np.arange(3)))
            assert_same(checkpointer.restore(tmp_path / "state")["w"], w)

    processes.run(3, job)
    assert is_ours(tmp_path / "state")


def test_one_process_restores_on_its_own(tmp_path):
    def job(index):
        with hooked():
            save(tmp_path / "state", tree := dict(w=placed(np.arange(1 << 20, dtype=np.float32))))
            if index == 0:
                args, folder = (
                    ocp.args.StandardRestore(abstract(tree)),
                    ocp.utils.epath.Path(tmp_path / "state"),
                )
                assert_same(ocp.StandardCheckpointHandler().restore(folder, args=args), tree)
                options = ocp.options.MultiprocessingOptions(active_processes={0})
                checkpointer = ocp.Checkpointer(
                    ocp.StandardCheckpointHandler(), multiprocessing_options=options
                )
                assert_same(checkpointer.restore(folder, args=args), tree)

    processes.run(2, job)


def test_trees_that_differ_between_the_processes_go_to_stock_orbax(tmp_path):
    def job(index):
        tensorferry.orbax.install()
        with warnings() as said:
            save(tmp_path / "state", dict(w=placed(np.ones(4, np.float32), "x"), best=0 if index else 0.5))
        assert_mentions(said, "stock Orbax", "differ")
        return restore(tmp_path / "state")["best"]

    assert processes.run(2, job) == [0.5, 0.5]


@forked
def test_a_cast_that_numpy_would_wrap_goes_to_stock_orbax(tmp_path):
    tensorferry.orbax.install()
    args = ocp.args.PyTreeSave(dict(w=np.float32([70000.1])), dict(w=ocp.SaveArgs(dtype=np.dtype("int8"))))
    ocp.PyTreeCheckpointer().save(tmp_path / "state", args=args)
    assert restore(tmp_path / "state")["w"].tolist() == [127]


@forked
def test_a_restore_needs_neither_the_shardings_nor_leave_to_transfer(tmp_path):
    with hooked():
        save(tmp_path / "state", state := state_at(1))
        (tmp_path / "state/_sharding").unlink()
        with jax.transfer_guard("disallow"):
            restored = restore(tmp_path / "state", abstract(state))
    assert_same(restored, state)


@forked
def test_missing_chunks_are_zeros_only_if_that_is_asked_for(tmp_path):
    context = v1.Context()
    context.array.saving.use_ocdbt = False
    with context:
        v1.save(tmp_path / "state", dict(w=np.ones(3)))
    (tmp_path / "state/state/w/c/0").unlink()
    tensorferry.orbax.install()
    with pytest.raises(Exception, match="missing"):
        v1.load(tmp_path / "state")
    context = v1.Context()
    context.array.loading.raise_array_data_missing_error = False
    with context:
        assert v1.load(tmp_path / "state")["w"].tolist() == [0, 0, 0]


@dataclasses.dataclass
class Box:
    number: int


class BoxHandler(ocp.type_handlers.ScalarHandler):
    def typestr(self):
        return "Box"

    async def serialize(self, values, infos, args=None):
        return await super().serialize([each.number for each in values], infos, args)

    async def deserialize(self, infos, args=None):
        return [Box(number) for number in await super().deserialize(infos)]


@forked
def test_a_custom_leaf_goes_to_stock_orbax_with_one_notice(tmp_path):
    tensorferry.orbax.install()
    ocp.type_handlers.register_type_handler(Box, BoxHandler())
    with warnings() as said:
        for name in "ab":
            ocp.PyTreeCheckpointer().save(tmp_path / name, dict(box=Box(3), w=np.ones(2)))
            assert ocp.PyTreeCheckpointer().restore(tmp_path / name)["box"] == Box(3)
    (notice,) = said
    assert_mentions(notice, "stock Orbax", "BoxHandler")
    assert not is_ours(tmp_path / "a")


@forked
def test_pathways_goes_to_stock_orbax_with_one_notice(tmp_path):
    tensorferry.orbax.install()
    with warnings() as said, mock.patch.object(ocp.utils, "is_pathways_backend", lambda: True):
        save(tmp_path / "state", state_at(1))
        assert_same(restore(tmp_path / "state", abstract(state_at(0))), state_at(1))
    (notice,) = said
    assert_mentions(notice, "stock Orbax", "Pathways")


@forked
def test_an_argument_that_the_hook_does_not_know_reaches_orbax(tmp_path):
    seen, stock = [], BasePyTreeCheckpointHandler.async_save

    async def async_save(self, directory, args, novelty=None):
        seen.append(novelty)
        return await stock(self, directory, args)

    BasePyTreeCheckpointHandler.async_save = async_save
    tensorferry.orbax.install()
    args = sys.modules[BasePyTreeCheckpointHandler.__module__].BasePyTreeSaveArgs(dict(w=np.ones(2)))
    with warnings() as said:
        BasePyTreeCheckpointHandler().save(ocp.utils.epath.Path(tmp_path), args, novelty=5)
    assert seen == [5]
    assert_mentions(said, "stock Orbax", "novelty")


@forked
def test_an_orbax_that_the_hook_does_not_fit_works_as_it_is(tmp_path):
    stock = BasePyTreeCheckpointHandler.async_save
    BasePyTreeCheckpointHandler.async_save = lambda self, folder, args: stock(self, folder, args)
    with warnings() as said:
        tensorferry.orbax.install()
        save(tmp_path / "state", state_at(1))
        assert_same(restore(tmp_path / "state", abstract(state_at(0))), state_at(1))
    (notice,) = said
    assert_mentions(notice, "saving to stock Orbax", "directory")


@forked
def test_what_orbax_would_save_over_each_other_is_refused(tmp_path):
    with hooked(), pytest.raises(tensorferry.Error, match="share the stored name"):
        save(tmp_path / "state", {"a.b": np.zeros(2), "a": {"b": np.ones(2)}})
    assert not (tmp_path / "state").exists()


@forked
def test_mistakes_raise_orbaxs_own_errors(tmp_path):
    tensorferry.orbax.install()
    with pytest.raises(ValueError, match="zero size"):
        save(tmp_path / "empty", dict(w=np.ones(0)))
    os.chdir(tmp_path)
    with pytest.raises(ValueError, match="absolute"):
        save("relative", dict(w=np.ones(2)))
    save(tmp_path / "state", dict(w=placed(np.ones(4, np.float32))))
    with pytest.raises(ValueError, match="not compatible with the stored shape"):
        restore(tmp_path / "state", dict(w=placed(np.ones(6, np.float32))))
    handler, folder = ocp.PyTreeCheckpointHandler(), ocp.utils.epath.Path(tmp_path / "state")
    with pytest.raises(tensorferry.Error, match="already holds a tree"):
        asyncio.run(handler.async_save(folder, dict(w=np.ones(2))))[0].result()
    assert restore(folder)["w"].shape == (4,)


@forked
def test_a_handler_makes_its_folder(tmp_path):
    handler, folder = ocp.StandardCheckpointHandler(), ocp.utils.epath.Path(tmp_path / "new/state")
    with hooked():
        handler.save(folder, args=ocp.args.StandardSave(dict(w=np.arange(3))))
        handler.finalize(folder)
        assert handler.restore(folder)["w"].tolist() == [0, 1, 2]
    assert is_ours(folder)


@forked
def test_our_commands_and_manager_take_a_hooked_run(tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="trial")
    with hooked(), ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        for step in (0, 1):
            manager.save(step, args=ocp.args.StandardSave(state_at(step)), custom_metadata=dict(loss=2))
    with tensorferry.CheckpointManager(tmp_path / "run", max_to_keep=1) as manager:
        assert manager.metadata(1) == dict(loss=2)
        assert_same(manager.restore(target=abstract(state_at(0))), state_at(1))
        manager.save(2, state_at(2))
    assert [step.name for step in (tmp_path / "run").iterdir()] == ["trial_2"]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "alone", state_at(1), custom_metadata=dict(loss=3))
    cli.convert(tmp_path / "alone", tmp_path / "copy", "--to", "orbax")
    assert '"loss": 3' in next((tmp_path / "copy").rglob("_CHECKPOINT_METADATA")).read_text().replace(
        '":3', '": 3'
    )


SCRIPT = """
import os, sys
assert "jax" not in sys.modules and os.path.isabs(__file__)
import atexit
atexit.register(lambda: print(sys.modules["__main__"].beside.__name__))
os.environ["JAX_ENABLE_X64"] = "1"
import beside, jax, orbax.checkpoint as ocp
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(os.path.abspath(sys.argv[1]), dict(w=jax.numpy.arange(3)))
print(__name__, sys.argv[1:], checkpointer.restore(os.path.abspath(sys.argv[1]))["w"].dtype)
sys.exit(7)
"""


def python(*words, cwd):
    environment = os.environ | dict(PYTHONPATH=str(cli.ROOT / "build/python"))
    command = [sys.executable, "-m", "tensorferry.orbax", *words]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("how", [["code/train.py"], ["-m", "train"]], ids=["script", "module"])
def test_a_program_runs_as_it_is(tmp_path, how):
    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text(SCRIPT)
    (code / "beside.py").touch()
    folder = code if "-m" in how else tmp_path
    done = python(*how, "state", "--help", cwd=folder)
    assert (done.returncode, done.stdout) == (7, "__main__ ['state', '--help'] int64\nbeside\n"), done.stderr
    assert "Skipping merge" not in done.stderr
    assert is_ours(folder / "state")


@pytest.mark.parametrize("words", [[], ["-m"], ["absent.py"], ["-x"]])
def test_a_bad_command_line_is_explained(tmp_path, words):
    done = python(*words, cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith("error: ")
