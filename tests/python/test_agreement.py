"""Every command and every way to restore gives one answer, also for awkward trees."""

import random
import shutil

import jax
import numpy as np
import pytest

import tensorferry
from support import cli, processes
from support.conditions import damage
from support.saves import save_steps
from support.worker import in_worker
from tensorferry import CheckpointManager

KEYS = [
    "w",
    "a/b",
    "a",
    "b",
    "mu",
    "nu",
    "value",
    "params",
    "layers_0",
    "0",
    "é x",
    "model",
    "kernel",
    "lora",
]
SHAPES = [(), (0,), (3, 0), (1,), (5,), (2, 3), (7, 1, 2)]
DTYPES = [np.float32, np.int64, np.uint8, np.bool_, np.float16]


def random_tree(rng, depth=3):
    if depth == 0 or (depth < 3 and rng.random() < 0.4):
        values = np.random.default_rng(rng.randrange(2**32)).integers(1, 100, rng.choice(SHAPES))
        return np.asarray(values).astype(rng.choice(DTYPES))
    return {key: random_tree(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(1, 4))}


def model(value):
    layer = dict(mlp=dict(kernel=np.full((2, 2), value, np.float32)), mu=dict(kernel=np.float32([value])))
    return dict(decoder=dict(layers_0=layer, decoder_norm=dict(scale=np.float32([value, 1]))))


def awkward_state(seed):
    """Returns a tree, and the item that a manager is to save it as."""
    rng = random.Random(seed)
    state = random_tree(rng) | {
        "x/y": np.float32([1]),
        "x": {"y": np.float32([2])},
        "long": np.int64([2**60]),
    }
    if seed % 3 == 1:
        state |= dict(student=model(1), teacher=model(2))
    if seed % 2 == 1:
        return state | dict(optimizer_state=random_tree(rng) | dict(count=np.int32([seed]))), "model_params"
    return state, None


def assert_same(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, wanted)


def ways_to_restore(run, target):
    yield tensorferry.restore(run, target)
    yield CheckpointManager(run).restore(target=target)
    yield tensorferry.load_state(target, manager=CheckpointManager(run)).state
    yield tensorferry.load_state(target, state_path=run).state
    yield tensorferry.restore(run)
    yield CheckpointManager(run).restore()


@pytest.mark.parametrize("seed", range(12))
def test_an_awkward_tree_is_the_same_through_every_door(tmp_path, seed):
    (state, item), run = awkward_state(seed), tmp_path / "run"
    blank, last = jax.tree.map(np.zeros_like, state), dict(state)
    changed = "optimizer_state" if item else "long"
    last[changed] = state[changed] | dict(count=np.int32([-1])) if item else state["long"] + 1
    with CheckpointManager(run, item=item) as manager:
        manager.save(1, state)
        manager.save(2, last)
    for found in ways_to_restore(run, blank):
        assert_same(found, last)

    report = tensorferry.check(run)
    assert (report["ok"], report["tensors"]) == (True, len(jax.tree.leaves(state)))
    main = {key: value for key, value in state.items() if key != "optimizer_state"}
    assert len(tensorferry.inspect(run)["tensors"]) == len(jax.tree.leaves(main))
    assert len(tensorferry.diff(run / "1", run / "2", atol=0)["differing"]) == 1
    tensorferry.convert(run, tmp_path / "copy", to="orbax", step=1)
    assert tensorferry.diff(run, tmp_path / "copy", step=1)["equal"]
    assert_same(tensorferry.restore(tmp_path / "copy", blank), state)
    # One file cannot tell x/y from x and y.
    with pytest.raises(tensorferry.Error, match=r"x/y|a/b"):
        tensorferry.convert(run, tmp_path / "flat.safetensors")

    if item and seed % 4 == 1:
        shutil.rmtree(run / "2/optimizer_state")
    else:
        damage(run / "2" / ("optimizer_state" if item else "default") / "d", "truncated")
    assert not tensorferry.check(run)["ok"]
    for found in ways_to_restore(run, blank):
        assert_same(found, state)
    for restore in (lambda: tensorferry.restore(run, step=2), lambda: CheckpointManager(run).restore(2)):
        with pytest.raises(tensorferry.DamagedError):
            restore()


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
@pytest.mark.parametrize("flags", [(), ("--dtype", "float32")])
def test_a_tree_with_two_models_is_copied(tmp_path, to, flags):
    tensorferry.save(tmp_path / "both", dict(student=model(1), teacher=model(2)))
    cli.convert(tmp_path / "both", tmp_path / "copy", "--to", to, *flags)
    assert cli.digests(tmp_path / "copy") == cli.digests(tmp_path / "both")
    assert "it holds 2 models" in cli.error("convert", tmp_path / "both", tmp_path / "one", "--params-only")


@pytest.mark.parametrize("name", ["mu", "nu", "optimizer"])
def test_a_module_with_an_optimizers_name_is_a_weight(tmp_path, name):
    weights = model(1)
    weights["decoder"]["layers_0"][name] = weights[name] = dict(kernel=np.float32([5]))
    moments = [dict(mu=dict(params=weights), nu=dict(params=weights))]
    tensorferry.save(tmp_path / "state", dict(params=dict(params=weights), opt_state=moments))
    cli.convert(tmp_path / "state", tmp_path / "out", "--params-only")
    assert_same(tensorferry.restore(tmp_path / "out")["params"]["params"], weights)
    target = dict(params=jax.tree.map(np.zeros_like, weights))
    assert_same(tensorferry.load_state(target, weights_path=tmp_path / "out").state["params"], weights)


def test_diff_takes_the_step_from_both_runs(tmp_path):
    save_steps(tmp_path / "a/checkpoints", [100, 200])
    save_steps(tmp_path / "b/checkpoints", [100, 300])
    report = tensorferry.diff(tmp_path / "a", tmp_path / "b/checkpoints", step=100)
    assert (report["equal"], "/100/" in report["a"], "/100/" in report["b"]) == (True, True, True)
    with pytest.raises(tensorferry.Error, match="no step 200"):
        tensorferry.diff(tmp_path / "a", save_steps(tmp_path / "c", [100]), step=200)


def restore_beside_damage(index, run):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P("x"))
    with CheckpointManager(run, ocdbt=False) as manager:
        for step in (1, 2):
            shard = np.full(4, step, np.float32)
            state = dict(w=jax.make_array_from_callback((8,), sharding, lambda _, shard=shard: shard))
            manager.save(step, state)
        manager.wait_until_finished()
        if index == 0:
            chunk = run / "2/default/w/c/1"
            chunk.write_bytes(bytes(len(chunk.read_bytes())))
        manager.restore(1, state)  # The processes meet here, after the damage is done.
    return np.asarray(tensorferry.restore(run, state)["w"].addressable_data(0)).tolist()


def test_all_processes_take_the_same_step_of_a_path(tmp_path):
    assert processes.run(2, restore_beside_damage, tmp_path / "run") == [[1] * 4] * 2


def tunix_state(value):
    return dict(w=np.full(3, value), optimizer_state=dict(mu=np.full(3, -value)))


def stock_run(folder, steps):
    """Saves each step's items with Orbax's own manager. A string is an item of JSON."""
    import orbax.checkpoint as ocp

    def argument(item):
        return ocp.args.JsonSave(dict(text=item)) if isinstance(item, str) else ocp.args.StandardSave(item)

    with ocp.CheckpointManager(folder) as manager:
        for step, items in steps.items():
            manager.save(step, args=ocp.args.Composite(**{name: argument(items[name]) for name in items}))
    return folder


@in_worker
@pytest.mark.parametrize("lost", ["model_params", "optimizer_state"])
@pytest.mark.parametrize("writer", ["tensorferry", "orbax"])
def test_a_lost_item_is_damage_to_all(tmp_path, writer, lost):
    if writer == "orbax":
        steps = {n: tunix_state(n) for n in (1, 2)}
        stock_run(
            tmp_path,
            {n: dict(optimizer_state=s.pop("optimizer_state"), model_params=s) for n, s in steps.items()},
        )
    else:
        with CheckpointManager(tmp_path, item="model_params") as manager:
            for step in (1, 2):
                manager.save(step, tunix_state(step))
    shutil.rmtree(tmp_path / "2" / lost)
    assert not tensorferry.check(tmp_path)["ok"]
    for restored in (
        tensorferry.restore(tmp_path, tunix_state(0), partial=True),
        tensorferry.restore(tmp_path, tunix_state(0), partial=True, item="model_params"),
        CheckpointManager(tmp_path, item="model_params").restore(None, tunix_state(0), partial=True),
    ):
        jax.tree.map(np.testing.assert_array_equal, restored, tunix_state(1))


@in_worker
def test_a_step_of_two_models_is_checked_compared_and_copied_whole(tmp_path):
    actor = dict(w=np.ones(3))
    run = stock_run(tmp_path / "run", {1: dict(actor=actor, critic=dict(w=np.ones(3)), notes="text")})
    other = stock_run(tmp_path / "other", {1: dict(actor=actor, critic=dict(w=np.zeros(3)), notes="text")})
    assert tensorferry.check(run)["tensors"] == 2
    assert [each["name"] for each in tensorferry.diff(run, other)["differing"]] == ["critic/w"]
    tensorferry.convert(run, tmp_path / "copy", to="orbax")
    report = tensorferry.diff(run, tmp_path / "copy")
    assert (report["equal"], report["compared"]) == (True, 2)
    with pytest.raises(tensorferry.Error, match="several items"):
        tensorferry.restore(run)
    (run / "1/notes/metadata").write_text('{"text": "te')
    assert not tensorferry.check(run)["ok"]


def test_a_manager_reads_no_other_item_than_it_was_given(tmp_path):
    with CheckpointManager(tmp_path, item="actor") as manager:
        manager.save(1, dict(w=np.ones(3)))
    with pytest.raises(tensorferry.Error, match="has no item critic"):
        CheckpointManager(tmp_path, item="critic").restore()


def test_an_optimizers_leaf_is_never_a_weight(tmp_path):
    one, nine = np.ones(2), np.full(2, 9.0)
    tensorferry.save(tmp_path, dict(params=dict(a=one), optimizer=dict(a=nine, b=nine)))
    with pytest.raises(tensorferry.MismatchError):
        tensorferry.restore(tmp_path, dict(params=dict(a=nine, b=one)))
    np.testing.assert_array_equal(tensorferry.restore(tmp_path, dict(a=nine))["a"], one)


def layers(value, scanned):
    def layer(*shape):
        return dict(mlp=dict(wo=dict(kernel=np.full(shape, value, np.float32))))

    decoder = dict(layers=layer(3, 2, 4)) if scanned else {f"layers_{n}": layer(3, 4) for n in range(2)}
    return dict(decoder=decoder, token_embedder=dict(embedding=np.ones((5, 4), np.float32)))


def test_diff_sees_all_that_two_states_hold_beside_their_weights(tmp_path):
    for name, scanned, count in (("a", True, 1), ("b", False, 999)):
        optimizer = [dict(trace=layers(2, scanned)), dict(count=count)]
        with CheckpointManager(tmp_path / name, item="model_params") as manager:
            manager.save(1, layers(1, scanned) | dict(optimizer_state=optimizer))
        state = dict(params=dict(params=layers(1, scanned)), ema=dict(w=np.full(2, count)))
        tensorferry.save(tmp_path / f"averaged-{name}", state)
    for prefix, differing in (("", "optimizer_state/1/count"), ("averaged-", "ema/w")):
        report = tensorferry.diff(tmp_path / f"{prefix}a", tmp_path / f"{prefix}b")
        assert [each["name"] for each in report["differing"]] == [differing]


def test_a_slash_in_a_key_survives_safetensors(tmp_path):
    tree = {"a/b": np.arange(3)}
    tensorferry.save(tmp_path / "tree", tree)
    tensorferry.convert(tmp_path / "tree", file := tmp_path / "tree.safetensors")
    assert tensorferry.diff(tmp_path / "tree", file)["equal"]
    np.testing.assert_array_equal(tensorferry.restore(file, {"a/b": np.zeros(3, int)})["a/b"], tree["a/b"])
    with pytest.raises(tensorferry.Error, match="no steps"):
        tensorferry.diff(file, file, step=7)


def test_all_that_a_conversion_function_returns_is_restored(tmp_path):
    def state(value):
        return dict(params=dict(w=np.full(2, value)), ema=dict(w=np.full(2, 2 * value)), step=500 * value)

    tensorferry.save(tmp_path / "tree", state(0))
    tensorferry.convert(tmp_path / "tree", file := tmp_path / "tree.safetensors")
    loaded = tensorferry.load_state(state(0), state_path=file, conversion_fn=lambda _: state(1))
    jax.tree.map(np.testing.assert_array_equal, loaded.state, state(1))


def test_a_counter_is_not_rounded_into_a_float(tmp_path):
    tensorferry.save(tmp_path, dict(count=2**53 + 1))
    with pytest.raises(tensorferry.MismatchError, match="count"):
        tensorferry.restore(tmp_path, dict(count=np.float64(0)))
