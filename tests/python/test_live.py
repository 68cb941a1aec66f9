"""A tree in memory converts to what saving it and converting that checkpoint gives."""

import gc
import hashlib
import json
import shutil
import signal
import threading
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import tensorferry
from benchmarks.resident import Growth, resident_mib
from support import lora_job, processes, stock_peft, training
from support.conditions import (
    assert_mentions,
    devices_of_kind,
    each_device_kind,
    files_limited_to,
    full,
    logged,
)
from support.families import FAMILIES, TOKENS, layouts_of
from support.forked import forked
from support.trees import mesh_of, sharding
from support.weights import digests, edited, flatten, nest, read_weights
from tensorferry import Error, MismatchError, _host_copies, _live, convert, hf_weights

NORM = "params/params/decoder/decoder_norm/scale"
EMBEDDING = "params/params/token_embedder/embedding"


def in_maxtext(model, folder, /, **options):
    """Returns a model as MaxText's tree of NumPy arrays."""
    convert(model, folder / "maxtext", **options)
    return tensorferry.restore(folder / "maxtext")


def on_devices(tree):
    """Cuts each array over all devices, on the last axis that allows it if its rank is even, or the first."""
    count = jax.device_count()

    def place(leaf):
        if not isinstance(leaf, np.ndarray):
            return leaf
        axes = [axis for axis, size in enumerate(leaf.shape) if size % count == 0]
        cut = (*[None] * axes[leaf.ndim % 2 - 1], "x") if axes else ()
        values = leaf.copy()
        return jax.make_array_from_callback(leaf.shape, sharding(mesh_of(count), *cut), values.__getitem__)

    return jax.tree.map(place, tree)


def contents(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def assert_like_saved(tree, folder, **options):
    """Returns the report."""
    tensorferry.save(folder / "saved", tree)
    expected = convert(folder / "saved", folder / "expected", **options)
    report = convert(tree, folder / "live", **options)
    assert contents(folder / "live") == contents(folder / "expected")
    for key in ("to", "family", "tensors", "bytes", "dtype", "rounded", "warnings", "files"):
        assert report[key] == expected[key]
    assert sorted(map(str, report["left_out"])) == sorted(map(str, expected["left_out"]))
    if report["to"] == "hf":
        options.pop("tokenizer", None)
        assert digests(dict(hf_weights(tree, **options))) == digests(read_weights(folder / "expected"))
    return report


@pytest.mark.parametrize(
    "family",
    [name if name in ("qwen3", "gemma3", "deepseek3") else full(name) for name in FAMILIES],
)
def test_every_family_in_both_layouts(tiny, tmp_path, family):
    for layout in layouts_of(family):
        tree = in_maxtext(tiny(family), tmp_path / layout, layout=layout, allow="inexact")
        assert_like_saved(tree, tmp_path / layout, config=tiny(family))


@training.each_framework
def test_a_training_state_on_devices(tiny, tmp_path, framework):
    model = tiny("qwen3")

    @forked
    def check():
        state = training.fresh(framework, 4)
        for kind in ("cpu", "accelerator"):
            with devices_of_kind(kind):
                report = assert_like_saved(state, tmp_path / kind, config=model, dtype="bfloat16")
            assert report["rounded"]
            assert "optimizer state" in {each["reason"] for each in report["left_out"]}

    check(devices=4)


def test_a_module_gives_its_weights_without_its_caches(tiny, tmp_path):
    model = tiny("qwen3")

    @forked
    def check():
        module = lora_job.NnxModel(0)
        assert_like_saved(module, tmp_path, config=model)
        module.decoder.keys = nnx.Cache(jnp.zeros(3))
        assert digests(dict(hf_weights(module, config=model))) == digests(read_weights(tmp_path / "live"))

    check()


def test_lora_factors_are_merged_or_exported(tiny, tmp_path):
    model = tiny("qwen3")

    @forked
    def check():
        job = lora_job.LoraJob(lora_job.Setup(), hf_path=model)
        state = jax.tree.map_with_path(lambda path, x: x + 0.1 if lora_job.is_factor(path) else x, job.state)
        with pytest.raises(Error, match="alpha"):
            hf_weights(state, config=model)
        with pytest.raises(Error, match="has no adapter"):
            hf_weights(
                nnx.split_state(state["model"], nnx.LoRAParam, ...)[1], config=model, lora=job.setup.rule
            )
        assert_like_saved(state, tmp_path, config=model, lora_alpha=8)
        merged = digests(read_weights(tmp_path / "live"))
        assert sum(merged[name] != each for name, each in digests(read_weights(model)).items()) >= 6
        with devices_of_kind("accelerator"):
            for lora in (job.setup.rule, job.loaded.lora):
                assert digests(dict(hf_weights(state, config=model, lora=lora))) == merged
        tensorferry.save(tmp_path / "adapter", state, lora=job.loaded.lora)
        convert(tmp_path / "adapter", tmp_path / "expected-peft", config=model)
        convert(state, tmp_path / "peft", to="peft", config=model, lora=job.loaded.lora)
        assert digests(read_weights(tmp_path / "peft")) == digests(read_weights(tmp_path / "expected-peft"))
        configs = [
            (tmp_path / name / "adapter_config.json").read_text() for name in ("peft", "expected-peft")
        ]
        assert configs[0] == configs[1]

    check()


def test_a_base_that_the_tree_lacks_is_read_from_where_its_record_says(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen3"), tmp_path / "base")

    @forked
    def check():
        job = lora_job.LoraJob(lora_job.Setup(qtype="nf4", tile=16), hf_path=model)
        state = jax.tree.map_with_path(lambda path, x: x + 0.1 if lora_job.is_factor(path) else x, job.state)
        record, factors = job.loaded.lora, nnx.filter_state(state["model"], nnx.LoRAParam)
        tensorferry.save(tmp_path / "adapter", state, lora=record)
        convert(tmp_path / "adapter", tmp_path / "expected", to="hf")
        convert(state, tmp_path / "live", lora=record)
        assert contents(tmp_path / "live") == contents(tmp_path / "expected")
        with devices_of_kind("accelerator"):
            for tree in (state, factors):
                assert digests(dict(hf_weights(tree, lora=record))) == digests(
                    read_weights(tmp_path / "live")
                )
        with pytest.raises(Error, match="base"):
            convert(state, model, lora=record, overwrite=True)
        with pytest.raises(Error, match="from load_state"):
            hf_weights(state, lora=job.setup.rule, config=model)
        tuned = jax.tree.map_with_path(lambda path, x: x * 2 if "decoder_norm" in str(path) else x, state)
        with pytest.raises(MismatchError, match="decoder_norm"):
            hf_weights(tuned, lora=record)

    check()
    assert contents(model) == contents(tiny("qwen3"))


def test_an_adapter_on_disk_is_merged_into_the_tree(tiny, tmp_path):
    stock_peft.make_adapter(tiny("qwen3"), tmp_path / "lora", TOKENS)
    tree = in_maxtext(tiny("qwen3"), tmp_path)
    assert_like_saved(tree, tmp_path, config=tiny("qwen3"), adapter=tmp_path / "lora")


def test_the_other_targets_and_keywords(tiny, tmp_path):
    model = tiny("qwen3")
    tree = in_maxtext(model, tmp_path)
    assert_like_saved(tree, tmp_path / "flat", to="safetensors")
    convert(tree, tmp_path / "unscanned", layout="unscanned", config=model)
    convert(read_weights(model), tmp_path / "imported", config=model)
    convert(tree, tmp_path / "copy", to="orbax")
    for name in ("unscanned", "imported", "copy"):
        assert tensorferry.diff(tmp_path / name, model)["equal"]

    assert convert(tree, tmp_path / "hf", config=model, dry_run=True)["source"] == "the tree in memory"
    assert not (tmp_path / "hf").exists()
    convert(tree, tmp_path / "hf", config=model, dtype="float16")
    with pytest.raises(Error, match="exists"):
        convert(tree, tmp_path / "hf", config=model)
    with pytest.raises(Error, match="config"):
        convert(tree, tmp_path / "hf", config=tmp_path / "hf", overwrite=True)
    convert(tree, tmp_path / "hf", config=model, overwrite=True)
    assert digests(read_weights(tmp_path / "hf")) == digests(read_weights(model))


def test_a_bucket_as_the_destination(tiny, tmp_path, s3):
    convert(in_maxtext(tiny("qwen3"), tmp_path), s3 / "hf", config=tiny("qwen3"))
    assert digests(read_weights(s3.download("hf", tmp_path / "hf"))) == digests(read_weights(tiny("qwen3")))


def test_the_checks_of_a_conversion(tiny, tmp_path):
    model, out = tiny("qwen3"), tmp_path / "out"
    leaves = flatten(in_maxtext(model, tmp_path))
    surplus = nest(leaves | {"params/params/decoder/value_head/kernel": np.ones(4, np.float32)})
    nan = nest(leaves | {NORM: np.full_like(leaves[NORM], np.nan)})
    huge = nest(leaves | {NORM: np.full_like(leaves[NORM], 1e6)})
    for call in (lambda *a, **k: convert(*a, out, **k), lambda *a, **k: list(hf_weights(*a, **k))):
        with pytest.raises(Error, match=r"cannot convert the tree in memory: it has no config\.json"):
            call(nest(leaves))
        with pytest.raises(MismatchError, match="value_head"):
            call(surplus, config=model)
        with pytest.raises(Error, match=r"model\.norm\.weight holds NaN"):
            call(nan, config=model)
        with pytest.raises(Error, match=r"model\.norm\.weight holds Inf as float16"):
            call(huge, config=model, dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["maxtext"]
    assert np.isnan(dict(hf_weights(nan, config=model, allow="nan"))["model.norm.weight"]).all()
    with logged() as said:
        assert (
            dict(hf_weights(surplus, config=model, drop="*value_head*")).keys() == read_weights(model).keys()
        )
    assert_mentions(said, "left out")


@pytest.mark.parametrize("name", ["llama3-8b", "llama3.1-8b"])
def test_the_rotary_ordering_is_measured_or_asked_for(tiny, tmp_path, name):
    model = tiny("llama2")
    tree, expected = in_maxtext(model, tmp_path, model=name), digests(read_weights(model))
    (alone := tmp_path / "alone.json").write_text((model / "config.json").read_text())
    assert digests(dict(hf_weights(tree, config=model))) == expected
    assert digests(dict(hf_weights(tree, config=alone, model=name))) == expected
    with pytest.raises(Error, match="pass --model"):
        hf_weights(tree, config=alone)


def test_what_cannot_apply_is_refused(tiny, tmp_path):
    tree = dict(w=np.ones(3))
    for name, value in dict(step=0, item="a", resume=True, ray="auto").items():
        with pytest.raises(ValueError, match=f"{name} does not apply to a tree in memory"):
            convert(tree, tmp_path / "out", **{name: value})
    with pytest.raises(ValueError, match="processes is for a tree"):
        convert(tiny("qwen3"), tmp_path / "out", processes=[0])
    for source in (None, 7, b"path", np.ones(3)):
        with pytest.raises(TypeError, match="tree of arrays"):
            convert(source, tmp_path / "out")
    with pytest.raises(TypeError, match="tree of arrays"):
        hf_weights(str(tiny("qwen3")))
    with pytest.raises(Error, match="no leaves"):
        convert({}, tmp_path / "out")
    with pytest.raises(ValueError, match="dtype"):
        hf_weights(tree, dtype="int8")
    with pytest.raises(TypeError, match="ocdbt"):
        convert(tree, tmp_path / "out", ocdbt=False)
    assert not list(tmp_path.iterdir())


def test_weights_are_the_callers_own_and_the_generator_keeps_nothing(tiny, tmp_path):
    model = tiny("qwen3")
    leaves = {name: np.array(leaf) for name, leaf in flatten(in_maxtext(model, tmp_path)).items()}
    weights = list(hf_weights(nest(leaves), config=model))
    assert all(array.flags.writeable and array.flags.c_contiguous for _, array in weights)
    for leaf in leaves.values():
        leaf[...] = 0
    assert digests(dict(weights)) == digests(read_weights(model))

    for taken in (0, 2):
        embedding = leaves[EMBEDDING].copy()
        threads, alive = threading.active_count(), weakref.ref(embedding)
        stream = hf_weights(nest(leaves | {EMBEDDING: embedding}), config=model)
        del embedding
        for _ in range(taken):
            next(stream)
        assert alive() is not None
        del stream
        gc.collect()
        assert alive() is None
        assert threading.active_count() == threads


@each_device_kind
def test_donated_arrays(tiny, tmp_path, device_kind):
    model = tiny("qwen3")
    values = in_maxtext(model, tmp_path)["params"]

    @forked
    def check():
        step = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
        with devices_of_kind(device_kind):
            tree = step(step(on_devices(values)))
            stream = hf_weights(tree, config=model)
            taken = [next(stream)]
            after = jax.block_until_ready(step(tree))
            # On the CPU, XLA copies an array that NumPy has a view of, so the old values are still there.
            if device_kind == "cpu":
                assert digests(dict([*taken, *stream])) == digests(read_weights(model))
            else:
                with pytest.raises(Error, match=r"params/decoder/.* donated while it was being read"):
                    list(stream)
            assert len(list(hf_weights(after, config=model))) == len(read_weights(model))
            step(after)
            with pytest.raises(Error, match=r"params/decoder/.* was deleted, or donated"):
                convert(after, tmp_path / "out", config=model)
            with pytest.raises(Error, match=r"outside jax\.jit"):
                jax.jit(lambda tree: hf_weights(tree, config=model))(values)

    check(devices=2)


def test_offloaded_and_strided_arrays_under_a_mesh(tiny, tmp_path):
    model = tiny("qwen3")
    values = in_maxtext(model, tmp_path)["params"]

    @forked
    def check():
        placed = on_devices(values)
        offloaded = jax.tree.map(
            lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), placed
        )
        with devices_of_kind("accelerator"), jax.set_mesh(mesh_of(2)):
            for tree in (placed, offloaded, jax.tree.map(np.asfortranarray, values)):
                assert digests(dict(hf_weights(tree, config=model))) == digests(read_weights(model))

    check(devices=2)


@each_device_kind
def test_memory_is_bounded_and_each_byte_leaves_its_device_once(midsize, tmp_path, device_kind):
    convert(midsize, tmp_path / "maxtext")
    expected = digests(read_weights(midsize))

    @forked
    def check():
        tree = on_devices(tensorferry.restore(tmp_path / "maxtext"))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(tree["params"]))
        largest_mib = max(2 * np.prod(shape) for _, shape, _ in expected.values()) / 2**20
        copied, start = [], _host_copies.HostCopies.start

        def counting(self, shard, origin, shape):
            copied.append(np.prod(shape) * shard.dtype.itemsize)
            return start(self, shard, origin, shape)

        with devices_of_kind(device_kind), mock.patch.object(_host_copies.HostCopies, "start", counting):
            growth = Growth()
            convert(tree, tmp_path / "hf", config=midsize, memory="64MiB")
            assert growth.peak_mib() <= 64 + 32
            growth, before = Growth(), resident_mib()
            for name, array in hf_weights(tree, config=midsize, memory="64MiB"):
                assert hashlib.sha256(array.view(np.uint8)).hexdigest() == expected[name][2]
            assert growth.peak_mib() <= 64 + 32 + 2 * largest_mib
            assert resident_mib() - before <= 32
        assert sum(copied) == pytest.approx(2 * size * (device_kind == "accelerator"), rel=0.1)

    check(devices=2)
    assert digests(read_weights(tmp_path / "hf")) == expected


def test_ctrl_c_and_a_full_disk_leave_nothing(midsize, tmp_path):
    convert(midsize, tmp_path / "maxtext")

    @forked
    def check():
        tree = on_devices(tensorferry.restore(tmp_path / "maxtext"))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        calls, start = [], _host_copies.HostCopies.start

        def pressing(*arguments):
            calls.append(None)
            if len(calls) == 2:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if len(calls) >= 2:
                threading.Event().wait(0.1)
            return start(*arguments)

        with devices_of_kind("accelerator"):
            for call in (
                lambda: convert(tree, tmp_path / "hf", config=midsize, memory="64MiB"),
                lambda: list(hf_weights(tree, config=midsize, memory="64MiB")),
            ):
                calls.clear()
                with (
                    mock.patch.object(_host_copies.HostCopies, "start", pressing),
                    pytest.raises(KeyboardInterrupt),
                ):
                    call()
                assert len(calls) < 50
            with files_limited_to(1 << 20), pytest.raises(Error) as raised:
                convert(tree, tmp_path / "hf", config=midsize)
        assert "resume" not in str(raised.value)

    check()
    assert [path.name for path in tmp_path.iterdir()] == ["maxtext"]


@pytest.mark.parametrize(("count", "device_kind"), [(2, "accelerator"), full(2, "cpu"), full(4, "cpu")])
def test_processes_convert_one_tree_together(tiny, tmp_path, count, device_kind):
    model = tiny("llama2")
    values = in_maxtext(model, tmp_path, model="llama3.1-8b")
    expected = digests(read_weights(model))

    def job(index):
        leaves = flatten(on_devices(values))
        # A NumPy array counts as the first process has it.
        leaves[NORM] = flatten(values)[NORM] * (index == 0)
        with devices_of_kind(device_kind):
            report = convert(nest(leaves), tmp_path / "hf", config=model, threads=1 + index)
            weights = list(hf_weights(nest(leaves), config=model, memory=(64 << index) << 20))
        assert digests(dict(weights)) == expected
        if index == count - 1:
            convert(values, tmp_path / "alone", config=model, processes=[index])
            assert digests(dict(hf_weights(values, config=model))) == expected
        return json.dumps(report), [name for name, _ in weights]

    results = processes.run(count, job, devices=2)
    assert results == [results[0]] * count
    for name in ("hf", "alone"):
        assert digests(read_weights(tmp_path / name)) == expected


def test_an_error_in_one_process_is_raised_in_all(tiny, tmp_path):
    model, out = tiny("qwen3"), tmp_path / "out"
    values = in_maxtext(model, tmp_path)
    nan = in_maxtext(
        edited(model, tmp_path / "nan", lambda weights: weights["model.norm.weight"].fill(np.nan)),
        tmp_path / "nan",
    )

    def job(index):
        tree, with_nan = on_devices(values), on_devices(nan)

        def fails(words, call, kind=Error):
            with pytest.raises(kind, match=words):
                call()

        dtype = (None, "int8")[index]
        fails("dtype", lambda: convert(tree, out, config=model, dtype=dtype), (Error, ValueError))
        fails("differ in the destination", lambda: convert(tree, out / str(index), config=model))
        fails("dtypes", lambda: hf_weights(tree, config=model, dtype=(None, "float16")[index]))
        fails("absent", lambda: hf_weights(tree, config=(model, tmp_path / "absent")[index]))
        fails("do not hold the same", lambda: convert(tree | {str(index): 1}, out, config=model))
        fails("holds NaN", lambda: convert(with_nan, out, config=model))
        fails("holds NaN", lambda: list(hf_weights(with_nan, config=model)))
        lost = mock.patch.object(_host_copies.HostCopies, "start", side_effect=OSError("the device is lost"))
        with devices_of_kind(("cpu", "accelerator")[index]), lost:
            fails("the device is lost", lambda: convert(tree, out, config=model), (Error, OSError))
        with mock.patch.object(
            jax, "device_put", (jax.device_put, mock.Mock(side_effect=OSError("full")))[index]
        ):
            fails("full", lambda: convert(tree, out, config=model), (Error, OSError))
        assert index > 0 or sorted(path.name for path in tmp_path.iterdir()) == ["maxtext", "nan"]

        stream = hf_weights(tree, config=model)
        next(stream)
        if index == 1:
            stream.close()
        else:
            fails("process 1 was interrupted", lambda: list(stream))
        for _ in hf_weights(tree, config=model):
            break
        convert(tree, out, config=model)

    processes.run(2, job, heartbeat_seconds=40)
    assert digests(read_weights(out)) == digests(read_weights(model))


@pytest.mark.full
def test_processes_stay_within_their_memory_and_exchange_each_byte_once(midsize, tmp_path):
    convert(midsize, tmp_path / "maxtext")
    expected = digests(read_weights(midsize))

    def job(index):
        tree = on_devices(tensorferry.restore(tmp_path / "maxtext"))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(tree["params"]))
        # XLA's compiler takes memory when it first runs.
        convert(tree, tmp_path / "hf", config=midsize, memory="128MiB")
        exchanged, prepare = [], _live.prepare_combining

        def counting(members, block):
            exchanged.append(len(block))
            return prepare(members, block)

        with mock.patch.object(_live, "prepare_combining", counting):
            growth = Growth()
            convert(tree, tmp_path / "hf", config=midsize, memory="128MiB", overwrite=True)
            for name, array in hf_weights(tree, config=midsize, memory="128MiB"):
                assert hashlib.sha256(array.view(np.uint8)).hexdigest() == expected[name][2]
        assert growth.peak_mib() <= 128 + 32
        assert sum(exchanged) == pytest.approx(2 * size, rel=0.1)

    processes.run(2, job, devices=2)
    assert digests(read_weights(tmp_path / "hf")) == expected
