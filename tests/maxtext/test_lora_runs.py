"""LoRA and QLoRA through the launcher, with real MaxText, Tunix and qwix."""

import functools
import itertools
import json
import os
import pickle
import shutil

import jax
import jax.numpy as jnp
import maxtext.trainers.post_train.sft.train_sft  # noqa: F401  Imported once, for all children.
import numpy as np
import pyarrow.parquet
import pytest
import qwix
from flax import nnx

import tensorferry
from support import launched, stock_peft, stock_transformers
from support.conditions import assert_mentions
from support.families import FAMILIES, TOKENS
from support.forked import forked
from support.launched import SFT, TRAIN
from support.stock_maxtext import FLOAT32
from support.weights import digests, flatten

full = pytest.mark.full
SHARDED = dict(devices=4, ici_fsdp_parallelism=4)
DATA_PARALLEL = dict(devices=4, ici_fsdp_parallelism=1, ici_data_parallelism=4)
UNSCANNED = dict(scan_layers=False)
LAYOUT_FAMILIES = ["gemma2", "gemma3", "gemma4-moe", "deepseek2", "gpt-oss", "llama4", "mixtral"]
# Gemma 4 takes long to compile.
LIGHT = {"remat_policy": "none", "lora.lora_module_path": "decoder/layers/(self_attention/out|mlp/wi_0)"}


def lora(qtype=None, tile=None, rank=4, alpha=12, **more):
    flags = dict(
        enable_lora=True, lora_rank=rank, lora_alpha=alpha, lora_weight_qtype=qtype, lora_tile_size=tile
    )
    return {f"lora.{name}": value for name, value in (flags | more).items()}


@pytest.fixture
def model_flags(tiny, tmp_path):
    """The flags of a run on a tiny model of that family, which is converted to tmp_path/base."""

    def flags_of(family, scan_layers=True, **more):
        layout = "scanned" if scan_layers else "unscanned"
        flags = launched.flags_of(tensorferry.convert(tiny(family), tmp_path / "base", layout=layout))
        flags |= launched.grain_data(tmp_path) | dict(steps=6)
        # Rows that all differ, of so few tokens that there is something to learn.
        rows = np.random.default_rng(0).integers(3, 8, (400, 15)).tolist()
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), flags["grain_train_files"])
        return flags | dict(use_sft=False) | more

    return flags_of


def watch(entry, file, with_logits=False):
    """In the child: pickles the model's weights as they are at each step, and its logits at the last."""
    from tensorferry.maxtext import _training, _tunix

    def keep(state, logits=None):
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state))
        weights = flatten(nnx.to_pure_dict(nnx.filter_state(state.get("model", state), nnx.Param)))
        shards = {name: weight.addressable_shards[0].data.shape for name, weight in weights.items()}
        file.write_bytes(pickle.dumps((jax.device_get(weights), shards, logits)))

    @functools.wraps(_tunix.CheckpointManager.save)
    def save(self, step, model, *args, stock=_tunix.CheckpointManager.save, **keywords):
        logits = None
        if with_logits and keywords.get("force"):
            ids, positions = np.asarray(TOKENS), np.arange(len(TOKENS[0]))[None]
            forward = nnx.jit(lambda model: model(ids, positions, np.ones_like(ids), enable_dropout=False))
            logits = np.asarray(forward(model))
        keep(nnx.state(model), logits)
        return stock(self, step, model, *args, **keywords)

    def as_stored(state, stock=_training.to_checkpoint_dict):
        if isinstance(state, nnx.State) and isinstance(jax.tree.leaves(state)[0], jax.Array):
            keep(state)
        return stock(state)

    if entry == SFT:
        _tunix.CheckpointManager.save = save
    else:
        _training.to_checkpoint_dict = as_stored


def run_watched(entry, folder, with_logits=False, **flags):
    file = folder / "seen.pickle"
    run = launched.run(entry, folder, before=functools.partial(watch, entry, file, with_logits), **flags)
    return run, *pickle.loads(file.read_bytes())


@forked
def as_the_run_should_hold(base, weights, qtype, weight_dtype):
    """The base checkpoint's weights, quantized by eager qwix where the run's are."""
    expected = {}
    for name, stored in flatten(tensorferry.restore(base)["params"]["params"]).items():
        weight = np.asarray(stored, jnp.dtype(weight_dtype))
        if name in weights:
            expected[name] = weight
            continue
        scale = weights[f"{name}/array/scale"]
        tiles = dict(enumerate(np.floor_divide(weight.shape, scale.shape).tolist()))
        array = qwix.quantize(jnp.asarray(weight, scale.dtype), qtype, tiled_axes=tiles)
        expected |= {f"{name}/array/{part}": np.asarray(getattr(array, part)) for part in ("qvalue", "scale")}
    return expected


def case(entry, family, adapter, *more, marks=full):
    flags = functools.reduce(dict.__or__, more, {})
    name = [family, "sft" if entry == SFT else "train", adapter["lora.lora_weight_qtype"] or "lora"]
    name += [f"{key}={value}" for key, value in flags.items() if key not in LIGHT]
    return pytest.param(entry, family, adapter | flags, marks=marks, id="-".join(name))


@pytest.mark.parametrize(
    ("entry", "family", "flags"),
    [
        case(SFT, "gemma4", lora()),
        case(SFT, "gemma4", lora("nf4", 2)),
        case(SFT, "gemma4", lora("int4", 2), SHARDED, LIGHT),
        case(SFT, "gemma4", lora(), DATA_PARALLEL, LIGHT),
        case(SFT, "qwen3", lora(), SHARDED),
        case(SFT, "qwen3", lora("nf4", 2)),
        case(SFT, "qwen3", lora("float8_e4m3fn"), DATA_PARALLEL, UNSCANNED),
        case(TRAIN, "llama2", lora(), DATA_PARALLEL, dict(dropout_rate=0.1)),
        case(TRAIN, "llama2", lora("nf4", 8), SHARDED, marks=()),
        case(TRAIN, "llama2", lora("int8"), UNSCANNED, dict(dtype="float32")),
    ],
)
def test_a_resumed_adapter_has_the_uninterrupted_losses(tmp_path, model_flags, entry, family, flags):
    flags = model_flags(family, **flags)
    whole, weights, shards, _ = run_watched(entry, tmp_path / "whole", **flags)
    losses = list(whole.losses.values())
    assert len(losses) == 6
    assert np.mean(losses[-2:]) < np.mean(losses[:2])

    shutil.copytree(whole.checkpoints / "2", tmp_path / "resumed/run/checkpoints/2")
    resumed, weights_after, *_ = run_watched(entry, tmp_path / "resumed", **flags)
    assert list(resumed.losses.values()) == losses[2 if entry == SFT else 3 :]
    assert digests(weights_after) == digests(weights)

    base = {name: weight for name, weight in weights.items() if "_lora_" not in name}
    qtype, dtype = flags["lora.lora_weight_qtype"], flags.get("weight_dtype", "float32")
    assert digests(base) == digests(as_the_run_should_hold(tmp_path / "base", base, qtype, dtype))
    adapted = {name.removesuffix("_lora_b") for name in weights if name.endswith("_lora_b")}
    assert all(np.any(weights[f"{name}_lora_b"] != 0) for name in adapted)
    assert {f"{name}/array/qvalue" in base for name in adapted} == {qtype is not None}
    kernel = min(adapted) + "/array/qvalue" * bool(qtype)
    assert base[kernel].size == np.prod(shards[kernel]) * flags.get("ici_fsdp_parallelism", 1)

    stored = flatten(tensorferry.open(whole.checkpoints))
    assert {name.removesuffix("/value") for name in stored} & weights.keys() == weights.keys() - base.keys()
    record = json.loads((whole.checkpoints / "2/_CHECKPOINT_METADATA").read_text())["custom_metadata"]["lora"]
    assert (record["lora_rank"], record["lora_alpha"], record["lora_weight_qtype"]) == (4, 12, qtype)
    assert record["base"]["path"] == flags["load_parameters_path"]


@full
def test_accumulated_gradients_are_those_of_the_larger_batch(tmp_path, model_flags):
    flags = model_flags("llama2", **lora("int8"), dtype="float32", steps=3, gradient_clipping_threshold=0.1)
    whole = launched.run(TRAIN, tmp_path / "whole", **flags)
    halves = dict(per_device_batch_size=1, gradient_accumulation_steps=2)
    assert launched.run(TRAIN, tmp_path / "halves", **flags | halves).losses == pytest.approx(
        whole.losses, 1e-5
    )


def note_the_adapter(file):
    """In the child: traces the model that pre-training is about to load, and stops."""
    from tensorferry.maxtext import _training

    def stop(config, mesh, init_state_fn, is_training):
        model = nnx.eval_shape(init_state_fn).model
        ids = np.zeros((1, config.max_target_length), np.int32)
        nnx.eval_shape(lambda model: model(ids, ids, ids, enable_dropout=False), model)
        factors = flatten(nnx.to_pure_dict(nnx.state(model, nnx.LoRAParam)))
        file.write_text(json.dumps({name: factor.shape for name, factor in factors.items()}))
        raise SystemExit(0)

    _training.get_abstract_state = stop


@full
@pytest.mark.parametrize(
    ("family", "scan_layers", "qtype"),
    [*itertools.product(LAYOUT_FAMILIES, [True, False], ["int8"]), ("gemma3", True, None)],
)
def test_maxtexts_own_pattern_adapts_every_layer(tmp_path, model_flags, family, scan_layers, qtype):
    flags = model_flags(family, scan_layers, **lora(qtype))
    launched.run(TRAIN, tmp_path, before=functools.partial(note_the_adapter, tmp_path / "shapes"), **flags)
    shapes = json.loads((tmp_path / "shapes").read_text())
    stacks = [np.prod(shape[1:-1]) for name, shape in shapes.items() if name.endswith("/query/kernel_lora_a")]
    assert sum(stacks) == FAMILIES[family].get("text_config", FAMILIES[family])["num_hidden_layers"]


@full
@pytest.mark.parametrize(("family", "layout"), [("llama3.1", {}), ("qwen3", UNSCANNED)])
def test_peft_gives_maxtexts_logits_from_the_export_of_a_run(tmp_path, tiny, model_flags, family, layout):
    flags = model_flags(family, **layout | lora() | FLOAT32 | dict(steps=3, max_target_length=24))
    run, _, _, logits = run_watched(SFT, tmp_path / "sft", with_logits=True, **flags)
    tensorferry.convert(run.checkpoints, tmp_path / "peft", to="peft")
    assert np.abs(logits - stock_transformers.logits(tiny(family), TOKENS)).max() > 0.1
    np.testing.assert_allclose(stock_peft.logits(tiny(family), tmp_path / "peft", TOKENS), logits, atol=1e-4)


@full
@pytest.mark.parametrize(("entry", "layout"), [(SFT, {}), (TRAIN, UNSCANNED)])
def test_a_run_starts_from_a_peft_folder_and_gives_it_back(tmp_path, tiny, model_flags, entry, layout):
    base, options = tiny("llama3.1"), dict(target_modules=["q_proj", "v_proj"], use_rslora=True)
    expected = stock_peft.make_adapter(base, tmp_path / "peft", TOKENS, **options)
    start = {"lora.lora_restore_path": tmp_path / "peft", "learning_rate": 1e-20, "steps": 1}
    flags = model_flags("llama3.1", **layout | lora(rank=0, alpha=0) | FLOAT32 | start)
    run = launched.run(entry, tmp_path, **flags)
    tensorferry.convert(run.checkpoints, tmp_path / "back")
    np.testing.assert_allclose(stock_peft.logits(base, tmp_path / "back", TOKENS), expected, atol=1e-4)


@full
@pytest.mark.parametrize("entry", [TRAIN, SFT])
def test_another_base_or_alpha_is_refused_unless_allowed(tmp_path, tiny, model_flags, entry):
    flags = model_flags("llama2", **lora(), dtype="float32")
    launched.run(entry, tmp_path, **flags | dict(steps=2))
    sibling = tensorferry.restore(tmp_path / "base")
    sibling["params"]["params"]["decoder"]["layers"]["mlp"]["wo"]["kernel"][5, 1, 7] += 1
    tensorferry.save(tmp_path / "sibling", sibling)
    other = dict(load_parameters_path=tmp_path / "sibling", steps=3)
    refused = launched.run(entry, tmp_path, status=2, **flags | other)
    assert_mentions(refused.log, "sibling", ": wo/kernel differ", "TENSORFERRY_LORA_ALLOW=base")
    assert not refused.losses
    other |= lora(alpha=64)
    assert_mentions(launched.run(entry, tmp_path, status=2, **flags | other).log, "alpha is 12.0", "64.0")

    def allow():
        os.environ["TENSORFERRY_LORA_ALLOW"] = "alpha,base"

    assert len(launched.run(entry, tmp_path, before=allow, **flags | other).losses) == 1


@full
def test_fine_tuning_has_stock_maxtexts_losses_and_either_resumes_the_other(tmp_path, model_flags):
    flags = model_flags("qwen3", **lora(), dtype="float32")
    stock = launched.run(SFT, tmp_path / "stock", ours=False, **flags)
    ours = launched.run(SFT, tmp_path / "ours", **flags | dict(steps=4))
    assert ours.losses == pytest.approx({step: stock.losses[step] for step in ours.losses}, rel=1e-6)
    assert len(launched.run(SFT, tmp_path / "ours", ours=False, **flags).losses) == 2
    shutil.rmtree(stock.checkpoints / "6")
    resumed = launched.run(SFT, tmp_path / "stock", **flags)
    assert list(resumed.losses.values()) == pytest.approx(list(stock.losses.values())[4:], rel=1e-6)
    assert_mentions(resumed.log, "records no alpha or base")


@full
@pytest.mark.parametrize(("entry", "item"), [(TRAIN, "items"), (SFT, "model_params")])
def test_lora_restore_path_starts_ours_and_stock_maxtext_from_a_saved_adapter(
    tmp_path, model_flags, entry, item
):
    flags = model_flags("llama2", **lora(), dtype="float32")
    first = launched.run(entry, tmp_path / "first", **flags)
    start = {"lora.lora_restore_path": first.checkpoints / str(first.steps[-1]) / item, "steps": 1}
    stock = launched.run(SFT, tmp_path / "stock", ours=False, **flags | start)
    (loss,) = stock.losses.values()
    assert loss < next(iter(first.losses.values())) - 0.01
    # Rank and alpha come from the record, and the layers are restacked.
    start |= lora(rank=0, alpha=0) | UNSCANNED
    ours = launched.run(entry, tmp_path / "ours", **flags | start)
    assert list(ours.losses.values()) == pytest.approx([loss], rel=1e-5)
    # A run that resumes keeps its own adapter.
    whole = launched.run(entry, tmp_path / "whole", **flags | start | dict(steps=3))
    resumed = launched.run(entry, tmp_path / "ours", **flags | start | dict(steps=3))
    assert list(resumed.losses.values()) == list(whole.losses.values())[1:]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (lora(lora_module_path="decoder/layers/mlp/w0"), ["matches no module", "decoder/layers/mlp/wo"]),
        pytest.param(lora(alpha=0), ["lora.lora_alpha above 0"], marks=full),
        pytest.param(lora("fp8"), ["lora_weight_qtype=fp8", "float8_e4m3fn"], marks=full),
        pytest.param(lora("nf4", 5), ["lora_tile_size=5 does not divide"], marks=full),
    ],
)
def test_flags_that_make_no_adapter_stop_the_run(tmp_path, flags, words):
    run = launched.run(TRAIN, tmp_path, status=2, steps=1, **launched.sized("llama2-7b") | flags)
    assert_mentions(run.log, *words)
