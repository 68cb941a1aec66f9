"""convert --average against the mean in float64."""

import json
import os
import shutil

import ml_dtypes
import numpy as np
import pytest

import tensorferry
from support import cli, stock_orbax, stock_peft, stock_transformers
from support.conditions import assert_mentions
from support.families import TOKENS
from support.forked import forked
from support.preempted import resumed_share, stopped
from support.saves import contents, save_steps, value_at
from support.weights import BF16, edited, flatten, read_weights

STEPS = (10, 20, 30)


def mean_of(arrays):
    return np.mean([np.float64(array) for array in arrays], axis=0)


def assert_rounded_once(found, exact, slack=0.0):
    """`slack` is the error of folding a constant in float32."""
    limits = ml_dtypes.finfo(found.dtype)
    place = np.exp2(np.floor(np.log2(np.maximum(np.abs(exact), float(limits.tiny)))) - limits.nmant)
    assert np.all(np.abs(np.float64(found) - exact) <= 0.5001 * place + slack)


def drifted(model, folder, seed):
    def drift(weights):
        rng = np.random.default_rng(seed)
        for name, array in weights.items():
            weights[name] = (np.float32(array) + rng.normal(0, 0.02, array.shape)).astype(array.dtype)

    return edited(model, folder, drift)


def imported_run(model, folder, *flags_of_steps):
    """A run whose steps are conversions of the models that this returns too."""
    (folder / "run").mkdir()
    models = [drifted(model, folder / f"hf-{step}", step) for step in STEPS]
    for step, each, flags in zip(STEPS, models, flags_of_steps or [()] * 3, strict=True):
        cli.convert(each, folder / "imported", *flags)
        (folder / "imported/0").rename(folder / f"run/{step}")
        shutil.rmtree(folder / "imported")
    return folder / "run", [read_weights(each) for each in models]


def saved_run(run, trees, **options):
    with tensorferry.CheckpointManager(run, **options) as manager:
        for step, tree in trees.items():
            manager.save(step, tree)
    return run


def random_array(seed, shape, dtype=BF16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


@pytest.mark.parametrize("dtype", [None, "float32", "float16"])
@pytest.mark.parametrize("family", ["qwen3-moe", "llama3.1", "gemma2"])
def test_an_export_is_rounded_once(tiny, tmp_path, family, dtype):
    run, models = imported_run(tiny(family), tmp_path)
    report = tensorferry.convert(run, tmp_path / "out", average=[30, 10, 20], dtype=dtype)
    assert report["averaged"] == list(STEPS)
    found = read_weights(tmp_path / "out")
    assert found.keys() == models[0].keys()
    for name, array in found.items():
        assert array.dtype.name == (dtype or "bfloat16")
        slack = 0 if family == "qwen3-moe" else 3e-7
        assert_rounded_once(array, mean_of(model[name] for model in models), slack)


def test_constants_that_are_folded_into_bfloat16_cost_no_second_rounding(tiny, tmp_path):
    run, _ = imported_run(tiny("gemma2"), tmp_path, *[("--dtype", "bfloat16")] * 3)
    for step in STEPS:
        cli.convert(run, tmp_path / f"exact-{step}", "--step", step, "--dtype", "float32")
    models = [read_weights(tmp_path / f"exact-{step}") for step in STEPS]
    assert (
        "the mean of the steps 10, 20, 30"
        in cli.run("convert", run, tmp_path / "out", "--average", "last:3").stdout
    )
    for name, array in read_weights(tmp_path / "out").items():
        assert_rounded_once(array, mean_of(model[name] for model in models), 3e-7)
    assert np.isfinite(stock_transformers.logits(tmp_path / "out", TOKENS)).all()


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "NVFP4A16"])
def test_a_scheme_quantizes_the_mean_as_it_would_be_exported(tiny, tmp_path, scheme):
    run, _ = imported_run(tiny("qwen3", head_dim=16), tmp_path)
    cli.convert(run, tmp_path / "mean", "--average", "last:3")
    cli.convert(tmp_path / "mean", tmp_path / "apart", "--scheme", scheme)
    cli.convert(run, tmp_path / "together", "--average", "last:3", "--scheme", scheme)
    assert cli.digests(tmp_path / "together") == cli.digests(tmp_path / "apart")


def test_steps_of_other_layouts_and_dtypes(tiny, tmp_path):
    flags = ("--layout", "unscanned"), ("--dtype", "float32", "--compress", "zstd"), ()
    run, models = imported_run(tiny("deepseek3"), tmp_path, *flags)
    report = cli.convert(run, tmp_path / "out", "--average", "last:3")
    assert report["scratch_bytes"] > 0
    for name, array in read_weights(tmp_path / "out").items():
        assert_rounded_once(array, mean_of(model[name] for model in models))


@forked
def save_in_chunks(item, array, chunk_bytes, **options):
    import orbax.checkpoint as ocp

    stock_orbax.write(item, dict(w=array), dict(w=ocp.SaveArgs(chunk_byte_size=chunk_bytes)), **options)


@pytest.mark.parametrize("memory", ["8MiB", "256MiB"])
def test_steps_of_other_chunks_and_codecs(tmp_path, memory):
    arrays = [random_array(seed, (1501, 1403)) for seed in range(6)]
    run = saved_run(tmp_path / "run", {0: dict(w=arrays[0])})
    forms = [(None, {}), (None, dict(use_compression=False)), (300_000, {}), (None, {}), (None, {})]
    for step, (chunk_bytes, options) in enumerate(forms, 1):
        save_in_chunks(run / f"{step}/items", arrays[step], chunk_bytes, use_zarr3=True, **options)
    cli.convert(run, tmp_path / "out.safetensors", "--average", "last:6", "--memory", memory)
    assert_rounded_once(read_weights(tmp_path / "out.safetensors")["w"], mean_of(arrays))


def test_many_compressed_steps_keep_to_the_memory_bound(tmp_path):
    array = random_array(0, (3, 1024, 2048))
    save_in_chunks(tmp_path / "run/0/items", array, 4 << 20, use_zarr3=True)
    for step in range(1, 32):
        shutil.copytree(tmp_path / "run/0", tmp_path / f"run/{step}", copy_function=os.link)
    words = "convert", tmp_path / "run", tmp_path / "out.safetensors", "--average", "last:32"
    assert cli.peak_mib(*words, "--memory", "64MiB", "--threads", 4) <= 64 + 32
    assert read_weights(tmp_path / "out.safetensors")["w"].tobytes() == array.tobytes()


def state(step, **params):
    weights = dict(w=random_array(step, (5, 3), np.float32), wide=random_array(step, 4, np.float64), **params)
    moments = dict(count=np.int32(step), mu=weights)
    return dict(params=weights, opt_state=moments, step=np.int32(step), rate=0.1 * step, name=f"at {step}")


def test_counters_are_the_newest_step_s_and_the_optimizer_is_left_out(tmp_path):
    table = np.arange(6, dtype=np.int32).reshape(2, 3)
    trees = {step: state(step, table=table) for step in (1, 2, 3, 4)}
    run = saved_run(tmp_path / "run", trees)
    report = cli.convert(run, tmp_path / "out", "--to", "orbax", "--average", "last:2", "--step", 3)
    assert report["averaged"] == [2, 3]
    assert {leaf["name"] for leaf in report["left_out"]} == set(
        flatten(dict(opt_state=trees[3]["opt_state"]))
    )
    found = stock_orbax.restore(tmp_path / "out")
    assert (found["step"], found["rate"], found["name"]) == (3, trees[3]["rate"], "at 3")
    assert np.array_equal(found["params"]["table"], table)
    for name in ("w", "wide"):
        assert_rounded_once(found["params"][name], mean_of(trees[step]["params"][name] for step in (2, 3)))


def test_weights_are_paired_across_wrappings(tmp_path):
    linen, nnx = dict(params=dict(params=dict(w=np.float32([1, 2])))), dict(params=dict(w=np.float32([2, 4])))
    cli.convert(
        saved_run(tmp_path / "run", {1: linen, 2: nnx}), tmp_path / "out.safetensors", "--average", "1,2"
    )
    assert read_weights(tmp_path / "out.safetensors")["params/w"].tolist() == [1.5, 3]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (dict(codes=np.ones((2, 2), np.int8)), ("params/codes", "int8 has no mean")),
        (dict(codes=np.zeros((2, 3), np.int8)), ("tensors differ", "codes")),
        (dict(codes=np.zeros((2, 2), np.int8), head=np.ones(2, BF16)), ("tensors differ", "head")),
    ],
)
def test_steps_whose_tensors_have_no_mean(tmp_path, other, words):
    run = saved_run(tmp_path / "run", {1: state(1, **other), 2: state(2, codes=np.zeros((2, 2), np.int8))})
    flags = "--to", "orbax", "--average", "1,2"
    assert_mentions(cli.refusal(run, tmp_path / "out", *flags), "steps 1 and 2", *words)


def test_steps_of_different_models(tiny, tmp_path):
    (tmp_path / "run").mkdir()
    for step, theta in ((1, 1e4), (2, 1e6)):
        cli.convert(edited(tiny("qwen3"), tmp_path / f"hf-{step}", rope_theta=theta), tmp_path / f"{step}")
        (tmp_path / f"{step}/0").rename(tmp_path / f"run/{step}")
    words = tmp_path / "run", tmp_path / "out", "--average", "last:2"
    assert_mentions(cli.refusal(*words), "different models", "config.json")
    cli.convert(*words, "--allow", "mismatch")
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 1e6


def test_the_choice_of_steps(tmp_path):
    run = save_steps(tmp_path / "run", [1, 2, 6])
    shutil.copytree(run / "6", run / "9.orbax-checkpoint-tmp")
    out = tmp_path / "out"

    def refused(source, *flags):
        return cli.refusal(source, out, "--to", "orbax", "--average", *flags)

    assert_mentions(refused(run, "last:4"), "4 finished steps", "1, 2, 6")
    assert "no step 9" in refused(run, "6,9")
    assert "twice" in refused(run, "1,2,1")
    assert "--step 1" in refused(run, "1,2", "--step", 1)
    assert "one checkpoint" in refused(run / "2", "last:1")
    assert "does not exist" in refused(tmp_path / "absent", "last:1")
    for malformed in ("last:0", "last", "1,,2", "first:2", "-1"):
        with pytest.raises(ValueError, match="average"):
            tensorferry.convert(run, out, average=malformed)
    with pytest.raises(ValueError, match="not a run"):
        tensorferry.convert(dict(w=np.ones(2)), out, average="last:2")
    report = cli.convert(run, out, "--to", "orbax", "--average", "last:3", "--step", "latest")
    assert (report["averaged"], value_at(out)) == ([1, 2, 6], 3)
    assert "unfinished" in " ".join(report["notes"])


@pytest.mark.parametrize("compress", ["none", "planes"])
def test_a_flipped_bit_in_an_earlier_step_stops_it(tmp_path, compress):
    trees = {step: dict(w=random_array(step, (600, 500))) for step in STEPS}
    run = saved_run(tmp_path / "run", trees, compress=compress)
    file = max(
        (path for path in (run / "10").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert file.name in cli.refusal(run, tmp_path / "out", "--to", "orbax", "--average", "last:3")


def test_no_step_is_replaced(tmp_path):
    run = save_steps(tmp_path / "run", [1, 2, 3])
    (run / "1").rename(tmp_path / "elsewhere")
    (run / "1").symlink_to(tmp_path / "elsewhere")
    before = contents(tmp_path)
    for destination in (run, run / "2", run / "2/default", run / "4", tmp_path / "elsewhere"):
        cli.error("convert", run, destination, "--to", "orbax", "--average", "1,2,3", "--overwrite")
    assert contents(tmp_path) == before


def test_a_lora_run_is_refused_with_a_way_that_works(tiny, tmp_path):
    base = tiny("qwen3")
    stock_peft.make_adapter(base, tmp_path / "peft", TOKENS)
    cli.convert(tmp_path / "peft", tmp_path / "run", "--config", base)
    assert_mentions(
        cli.refusal(tmp_path / "run", tmp_path / "out", "--average", "0"), "LoRA factors", "--adapter"
    )
    for step in (1, 2):
        flags = "--adapter", tmp_path / "run/0", "--to", "orbax", "--dtype", "float32"
        cli.convert(base, tmp_path / f"merged/{step}", *flags)
    cli.convert(tmp_path / "merged", tmp_path / "out", "--average", "last:2", "--to", "hf")
    assert cli.report("diff", tmp_path / "merged/1", tmp_path / "out")["equal"]


def test_an_adapter_is_merged_into_the_unrounded_mean(tiny, tmp_path):
    run, _ = imported_run(tiny("qwen3"), tmp_path)
    stock_peft.make_adapter(tiny("qwen3"), tmp_path / "peft", TOKENS)
    flags = "--adapter", tmp_path / "peft"
    cli.convert(run, tmp_path / "mean", "--average", "last:3", "--dtype", "float32")
    cli.convert(tmp_path / "mean", tmp_path / "exact", "--to", "hf", *flags)
    cli.convert(run, tmp_path / "out", "--average", "last:3", *flags)
    exact = read_weights(tmp_path / "exact")
    for name, array in read_weights(tmp_path / "out").items():
        assert_rounded_once(array, np.float64(exact[name]), 3e-7)


@pytest.mark.parametrize("memory", ["24MiB", "256MiB"])
def test_a_run_in_a_bucket_is_downloaded_once(s3, tmp_path, memory):
    trees = {step: dict(w=random_array(step, (2048, 1500))) for step in STEPS}
    run = saved_run(s3 / "run", trees)
    stored = sum(step["bytes"] for step in tensorferry.steps(run)["steps"])
    before = s3.proxy.downloaded.bytes
    cli.convert(run, tmp_path / "out.safetensors", "--average", "last:3", "--memory", memory)
    assert s3.proxy.downloaded.bytes - before <= 1.1 * stored
    assert_rounded_once(
        read_weights(tmp_path / "out.safetensors")["w"], mean_of(each["w"] for each in trees.values())
    )


def test_a_stopped_mean_goes_on_only_with_its_own_steps(tmp_path):
    trees = {step: dict(w=np.resize(random_array(step, 100_003), (8192, 4096))) for step in (1, 2)}
    run, out = saved_run(tmp_path / "run", trees), tmp_path / "out"
    flags = "--to", "safetensors", "--average", "last:2"
    stopped(run, out, *flags)
    saved_run(run, {3: trees[1]})
    assert_mentions(cli.error("convert", run, out, *flags, "--resume"), "--average was 1,2 and is 2,3")
    assert 0 < resumed_share(cli.convert(run, out, "--to", "safetensors", "--average", "1,2", "--resume")) < 1
    assert_rounded_once(read_weights(out)["w"][::97], mean_of(tree["w"][::97] for tree in trees.values()))
