"""Starting, saving and resuming a job that trains an adapter with qwix."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import qwix
from flax import nnx

import tensorferry
from support import processes, stock_orbax
from support.conditions import assert_mentions, damage, full
from support.lora_job import LoraJob, NnxModel, Setup, named, target_of, traced_init
from support.trees import bits, mesh_of, on_host, sharded_on
from support.weights import edited, flatten, nest
from support.worker import in_worker

PLAIN = Setup()
NF4 = Setup(devices=4, qtype="nf4", tile=2)
WO = "decoder/layers_1/mlp/wo/kernel"


@pytest.fixture
def qwen3(tiny):
    return tiny("qwen3")


def run(setup, folder, until, **sources):
    with tensorferry.CheckpointManager(folder) as manager:
        return LoraJob(setup, manager=manager, **sources).train(until, manager)


def base_weights(qwen3):
    shapes = nnx.to_pure_dict(nnx.state(nnx.eval_shape(lambda: NnxModel(0)), nnx.Param))
    return flatten(on_host(tensorferry.restore(qwen3, shapes)))


def error_of(function, *args, **kwargs):
    with pytest.raises(tensorferry.Error) as caught:
        function(*args, **kwargs)
    return caught.value


@in_worker
@pytest.mark.parametrize(
    "setup",
    [
        full(PLAIN),
        NF4,
        Setup("linen", qtype=ml_dtypes.int4),
        full(Setup("linen", devices=4)),
    ],
    ids=str,
)
def test_a_resumed_adapter_goes_on_as_if_uninterrupted(tmp_path, qwen3, setup):
    fresh = LoraJob(setup, hf_path=qwen3)
    assert fresh.loaded.source == "huggingface"
    initial = named(traced_init(setup)())
    assert list(bits(fresh.weights(factors=True)).values()) == [
        digest for name, digest in bits(initial).items() if "_lora_" in name and "opt" not in name
    ]
    base = bits(fresh.weights(factors=False))
    whole = fresh.train(4)

    run(setup, tmp_path, 2, hf_path=qwen3)
    resumed = run(setup, tmp_path, 4, hf_path=qwen3)
    assert (resumed.loaded.source, resumed.loaded.step) == ("run", 2)
    assert resumed.losses == whole.losses[2:]
    assert bits(resumed.state) == bits(whole.state)
    assert bits(resumed.weights(factors=False)) == base

    stored = flatten(stock_orbax.read(tmp_path / "4/default"))
    assert f"{WO}_lora_a/value" in stored
    assert not [name for name in stored if re.search("kernel(/|$)|scale|embedding", name)]


@in_worker
def test_the_record_is_maxtexts_and_names_the_base(tmp_path, qwen3):
    run(NF4, tmp_path, 1, hf_path=qwen3)
    with tensorferry.CheckpointManager(tmp_path) as manager:
        record = manager.metadata(1)["lora"]
    base = record.pop("base")
    assert record == dict(
        enable_lora=True,
        lora_rank=4,
        lora_alpha=8.0,
        lora_module_path=NF4.rule.module_path,
        lora_weight_qtype="nf4",
        lora_tile_size=2,
    )
    assert base["path"] == str(qwen3)
    total = 0
    for name, weight in base_weights(qwen3).items():
        for value in weight.astype(ml_dtypes.bfloat16).view(np.uint16).flat if "/wo/" in name else ():
            mixed = int(value) * 0x9E3779B1 % 2**32
            total += (mixed ^ mixed >> 15) * 0x85EBCA6B
    assert base["sums"]["wo/kernel"] == f"{total % 2**32:08x}"


@in_worker
def test_the_same_base_is_known_in_another_format_layout_and_sharding(tmp_path, qwen3):
    tensorferry.convert(qwen3, tmp_path / "scanned")
    run(PLAIN, tmp_path / "run", 1, hf_path=qwen3)
    job = run(NF4, tmp_path / "run", 1, weights_path=tmp_path / "scanned", allow_changed=["quantization"])
    assert_mentions(job.loaded.notes, "as allowed", "not quantized", "'nf4' in tiles of 2")


@in_worker
def test_another_base_alpha_or_quantization_is_refused_unless_allowed(tmp_path, qwen3):
    def change_one_value(weights):
        name = "model.layers.1.mlp.down_proj.weight"
        weights[name] = weights[name].copy()
        weights[name][17, 23] *= 2

    sibling = edited(qwen3, tmp_path / "sibling", change_one_value)
    folder = tmp_path / "run"
    trained = run(PLAIN, folder, 1, hf_path=qwen3)
    error = error_of(run, PLAIN, folder, 2, hf_path=sibling)
    assert_mentions(error, str(qwen3), str(sibling), ": wo/kernel differ", "allow_changed=['base']")
    assert_mentions(error_of(run, PLAIN, folder, 2), "other weights", "read from no checkpoint")
    stronger = dict(hf_path=qwen3, lora=dataclasses.replace(PLAIN.rule, alpha=64))
    assert_mentions(error_of(run, PLAIN, folder, 2, **stronger, allow_changed=["base"]), "8.0", "64.0")
    assert_mentions(error_of(run, NF4, folder, 2, hf_path=qwen3), "allow_changed=['quantization']")
    with pytest.raises(ValueError, match=r"alpha.*'rank'"):
        run(PLAIN, folder, 2, allow_changed=["rank"])
    assert_mentions(error_of(run, PLAIN, folder, 2, lora=dataclasses.replace(PLAIN.rule, rank=5)), "rank 5")
    assert [step.name for step in folder.iterdir()] == ["1"]

    job = run(PLAIN, folder, 1, **stronger | dict(hf_path=sibling), allow_changed=["alpha", "base"])
    assert bits(job.weights(factors=True)) == bits(trained.weights(factors=True))
    assert (job.loaded.lora["lora_alpha"], job.loaded.lora["base"]["path"]) == (64, str(sibling))


@in_worker
@pytest.mark.parametrize("setup", [PLAIN, NF4], ids=str)
def test_a_missing_or_misshapen_base_weight_is_an_error(tmp_path, qwen3, setup):
    weights = base_weights(qwen3)
    stock_orbax.write(tmp_path / "misshapen", nest(weights | {WO: weights[WO][:-1]}))
    del weights[WO]
    stock_orbax.write(tmp_path / "missing", nest(weights))
    assert_mentions(error_of(LoraJob, setup, weights_path=tmp_path / "missing"), WO, "[80, 48]")
    assert_mentions(error_of(LoraJob, setup, weights_path=tmp_path / "misshapen"), WO, "[79, 48]", "[80, 48]")


@in_worker
def test_adapter_path_brings_the_factors_alone_and_state_path_all(tmp_path, qwen3):
    trained = run(PLAIN, tmp_path, 2, hf_path=qwen3)
    job = LoraJob(PLAIN, hf_path=qwen3, adapter_path=tmp_path / "2")
    assert (job.loaded.source, job.loaded.step) == ("adapter", None)
    assert bits(job.state["model"]["decoder"]) == bits(trained.state["model"]["decoder"])
    assert bits(job.state["optimizer"]) == bits(traced_init(PLAIN)()["optimizer"])
    job = LoraJob(PLAIN, hf_path=qwen3, state_path=tmp_path / "2")
    assert (job.loaded.source, job.loaded.step) == ("state", 2)
    assert bits(job.state) == bits(trained.state)
    assert_mentions(error_of(LoraJob, PLAIN, adapter_path=qwen3), "holds no adapter", "weights_path")


@in_worker
def test_an_adapter_with_no_record_needs_its_base_and_says_what_is_unchecked(tmp_path, qwen3):
    trained = LoraJob(PLAIN, hf_path=qwen3).train(1)
    stock_orbax.write(tmp_path / "bare", nnx.filter_state(trained.state["model"], nnx.LoRAParam))
    assert_mentions(error_of(LoraJob, PLAIN, adapter_path=tmp_path / "bare"), "no base is given")
    job = LoraJob(PLAIN, hf_path=qwen3, adapter_path=tmp_path / "bare")
    assert bits(job.weights(factors=True)) == bits(trained.weights(factors=True))
    assert_mentions(job.loaded.notes, "records no alpha or base")


@in_worker
def test_a_damaged_adapter_step_gives_way_to_the_one_before(tmp_path, qwen3):
    losses = run(PLAIN, tmp_path, 2, hf_path=qwen3).losses
    damage(tmp_path / "2", "flipped")
    assert run(PLAIN, tmp_path, 2, hf_path=qwen3).losses == losses[1:]


def test_a_weight_that_is_trained_beside_the_adapter_is_saved_with_it(tmp_path):
    def state(value, head):
        layer = dict(kernel=np.full((3, 2), 1.0), kernel_lora_a=np.full((3, 1), value))
        trained = dict(layer=dict(kernel_lora_a=np.full((3, 1), value)), head=dict(kernel=np.full(2, head)))
        return dict(params=trained | dict(layer=layer), opt_state=dict(mu=trained))

    rule = qwix.LoraRule(rank=1, alpha=2)
    record = tensorferry.load_state(state(0.0, 0.0), lora=rule).lora
    tensorferry.save(tmp_path / "adapter", state(5.0, 6.0), lora=record)
    assert "params/layer/kernel" not in flatten(tensorferry.open(tmp_path / "adapter"))
    loaded = tensorferry.load_state(state(0.0, 0.0), state_path=tmp_path / "adapter", lora=rule)
    assert bits(loaded.state) == bits(state(5.0, 6.0))


def adapted(*targets):
    factors = dict(kernel_lora_a=np.ones((3, 1)), kernel_lora_b=np.ones((1, 2)))
    return {name: dict(kernel=np.ones((3, 2))) | (factors if name in targets else {}) for name in "qkv"}


@pytest.mark.parametrize("source", ["adapter_path", "state_path"])
@pytest.mark.parametrize("targets", ["q", "qkv", "v"])
def test_an_adapter_with_other_targets_is_refused_as_that(tmp_path, source, targets):
    rule = qwix.LoraRule(rank=1, alpha=2)
    record = tensorferry.load_state(adapted(*"qk"), lora=rule).lora
    tensorferry.save(tmp_path / "adapter", adapted(*"qk"), lora=record)
    error = error_of(tensorferry.load_state, adapted(*targets), lora=rule, **{source: tmp_path / "adapter"})
    assert_mentions(error, "on other modules", "lora_module_path")


def test_a_calibration_that_is_not_the_default_is_recorded_and_checked(tmp_path):
    array = dict(qvalue=np.ones((3, 2), np.int8), scale=np.ones((1, 2), np.float32))
    state = dict(kernel=dict(array=array), kernel_lora_a=np.ones((3, 1)))
    usual = qwix.LoraRule(rank=1, alpha=2, weight_qtype="int8")
    rule = dataclasses.replace(usual, weight_calibration_method="absmax,0.8")
    record = tensorferry.load_state(state, lora=rule).lora
    assert record["weight_calibration_method"] == "absmax,0.8"
    tensorferry.save(tmp_path / "adapter", state, lora=record)
    error = error_of(tensorferry.load_state, state, adapter_path=tmp_path / "adapter", lora=usual)
    assert_mentions(error, "'int8' by 'absmax,0.8'", "allow_changed=['quantization']")


@in_worker
@pytest.mark.parametrize("dtype", ["float32", full("bfloat16")])
@pytest.mark.parametrize("qtype", ["int8", "int4", "nf4", "float8_e4m3fn"])
def test_the_base_is_quantized_to_the_bits_of_eager_qwix(tmp_path, qtype, dtype):
    # As MaxText stacks `out`: heads, layers, head size, embedding.
    weight = np.random.default_rng(0).normal(0, 0.1, (3, 2, 16, 48)).astype(np.float32)
    tensorferry.save(tmp_path / "base", dict(out=dict(kernel=weight)))
    for tiles in ({}, {2: 8}):
        eager = qwix.quantize(jnp.asarray(weight, dtype), qtype, channelwise_axes=(1, 3), tiled_axes=tiles)
        expected = dict(array=dict(qvalue=eager.qvalue, scale=eager.scale))
        target = dict(out=dict(kernel=sharded_on(mesh_of(4), expected), kernel_lora_a=np.ones((48, 2, 4))))
        loaded = tensorferry.load_state(target, weights_path=tmp_path / "base")
        assert bits(loaded.state["out"]["kernel"]) == bits(expected)


@in_worker
def test_a_whole_state_with_nf4_arrays_saves_and_restores(tmp_path, qwen3):
    trained = LoraJob(NF4, hf_path=qwen3).train(1)
    with tensorferry.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, trained.state)
        assert bits(manager.restore(1, target_of(NF4))) == bits(trained.state)
        assert bits(LoraJob(NF4, manager=manager).state) == bits(trained.state)
    as_base = LoraJob(NF4, weights_path=tmp_path / "run")
    assert bits(as_base.state["model"]["decoder"]) == bits(trained.state["model"]["decoder"])

    array = qwix.quantize(jnp.linspace(-1, 1, 64).reshape(8, 8), "nf4", channelwise_axes=(1,))
    tensorferry.save(tmp_path / "array", dict(w=array))
    restored = tensorferry.restore(tmp_path / "array", jax.eval_shape(lambda: dict(w=array)))["w"]
    np.testing.assert_array_equal(qwix.dequantize(restored), qwix.dequantize(array))
    np.testing.assert_array_equal(
        stock_orbax.read(tmp_path / "array")["w"]["qvalue"], array.qvalue.astype(int)
    )


def quantize_in_two_processes(index, folder):
    like = dict(qvalue=np.empty((48, 6), np.int8), scale=np.empty((1, 6), np.float32))
    shapes = sharded_on(
        mesh_of(2), dict(kernel=dict(array=like), kernel_lora_a=np.empty((48, 2), np.float32))
    )
    init = lambda: jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), shapes)  # noqa: E731
    keywords = dict(init=init, weights_path=folder / "base", lora=qwix.LoraRule(rank=2, alpha=2))
    loaded = tensorferry.load_state(shapes, **keywords)
    tensorferry.save(folder / "adapter", loaded.state, lora=loaded.lora)
    again = tensorferry.load_state(shapes, adapter_path=folder / "adapter", **keywords)
    return again.lora["base"]["sums"], np.asarray(again.state["kernel"]["array"]["scale"])


def test_several_processes_agree_on_the_base(tmp_path):
    weight = np.random.default_rng(0).normal(size=(48, 6)).astype(np.float32)
    tensorferry.save(tmp_path / "base", dict(kernel=weight))
    alone = dict(kernel=weight, kernel_lora_a=np.ones((48, 2)))
    record = tensorferry.load_state(alone, lora=qwix.LoraRule(rank=2, alpha=2)).lora
    for sums, scale in processes.run(2, quantize_in_two_processes, tmp_path):
        assert sums == record["base"]["sums"]
        np.testing.assert_array_equal(scale[0], np.abs(weight).max(0) / np.float32(127.5))
