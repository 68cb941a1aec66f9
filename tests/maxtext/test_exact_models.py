"""The printed arguments compute the model of transformers under the launcher, and stop stock MaxText."""

import functools
import re

import jax
import numpy as np
import pytest
from maxtext.configs import pyconfig
from maxtext.inference.maxengine import maxengine

from support import cli, launched, stock_maxtext, stock_transformers
from support.conditions import full
from support.families import FAMILIES, TOKENS, decoder
from support.forked import forked
from support.launcher_models import LONG, MODELS, changed
from tensorferry.maxtext import _plan
from tensorferry.maxtext._arithmetic import dotted
from tensorferry.maxtext._launch import patch_maxtext

QUICK = ("llama3.2", "ministral", "olmo3", "deepseek2-236b")
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """models(name) is the folder of one of MODELS."""

    @functools.cache
    def model(name):
        return stock_transformers.make_model(tmp_path_factory.mktemp(name) / "hf", MODELS[name])

    return model


def launch():
    launched.prepare(ours=True)
    patch_maxtext()


@forked
def launcher_logits(args, ids, **flags):
    launch()
    cache = launched.SHORT["jax_cache_dir"]
    return stock_maxtext.logits.__wrapped__(
        args, ids, max_target_length=len(ids[0]), jax_cache_dir=cache, **flags
    )


def arguments(model, folder, *flags):
    report = cli.convert(model, folder / "maxtext", *flags)
    assert report["warnings"] == []
    return report["maxtext_args"]


def only_stock(args):
    return [arg for arg in args if not arg.startswith("tensorferry.")]


def gap(logits, expected):
    difference = np.abs(logits - expected).max()
    print(f"largest difference: {difference:.1e}")
    return difference


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (name, layout) if name in QUICK and layout == "scanned" else full(name, layout)
        for name in MODELS
        for layout in ("scanned", "unscanned")
    ],
)
def test_the_launcher_meets_the_logits_of_transformers_at_2000_positions(models, tmp_path, name, layout):
    args = arguments(models(name), tmp_path, "--layout", layout)
    assert only_stock(args) != args
    assert gap(launcher_logits(args, LONG), stock_transformers.logits(models(name), LONG)) < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("name", [name if name == "llama3.2" else full(name) for name in MODELS])
def test_without_the_launchers_arguments_it_is_another_model(models, tmp_path, name):
    args = only_stock(arguments(models(name), tmp_path))
    # The closest that stock MaxText comes to Llama 3's scaling is its own.
    flags = dict(rope_use_scale=True) if name in ("llama3.2", "llama4-scout") else {}
    logits = stock_maxtext.logits(args, LONG, max_target_length=len(LONG[0]), **flags)
    assert gap(logits, stock_transformers.logits(models(name), LONG)) > 10 * TOLERANCE


@pytest.mark.parametrize("name", [name if name in (*QUICK, "ministral3") else full(name) for name in MODELS])
def test_our_forward_pass_meets_them_too(models, tmp_path, name):
    reference = stock_transformers.record(models(name), tmp_path / "logits.safetensors", [LONG[0][:200]])
    cli.convert(models(name), tmp_path / "maxtext")
    cli.run("verify", tmp_path / "maxtext", "--logits", reference)


@pytest.mark.full
def test_llama_3_scaling_holds_under_the_other_ordering(models, tmp_path):
    args = arguments(models("llama3.2"), tmp_path, "--model", "llama3.3-70b")
    assert not any(arg.startswith("model_name=llama3.1") for arg in args)
    assert gap(launcher_logits(args, LONG), stock_transformers.logits(models("llama3.2"), LONG)) < TOLERANCE


@pytest.mark.full
def test_the_manuals_recipe_for_phi_3_has_its_window_and_turns_part_of_a_head(tmp_path):
    page = (cli.ROOT / "docs/recipes.md").read_text()
    (tmp_path / "phi3.yaml").write_text(re.search(r"(?s)# phi3.yaml\n(.*?)```", page)[1])
    config = decoder("phi3", 64, 4, 2, 80, 2, sliding_window=7, partial_rotary_factor=0.75)
    model = stock_transformers.make_model(tmp_path / "hf", config)
    args = arguments(model, tmp_path, "--recipe", tmp_path / "phi3.yaml")
    assert gap(launcher_logits(args, LONG), stock_transformers.logits(model, LONG)) < TOLERANCE
    reference = stock_transformers.record(model, tmp_path / "logits.safetensors", TOKENS)
    cli.run("verify", tmp_path / "maxtext", "--logits", reference)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek2-236b", dict(sparse_matmul=True)),
        ("qwen3-moe-unnormalized", dict(sparse_matmul=True)),
        ("gpt-oss-alpha", dict(sparse_matmul=True)),
        ("llama3.2", dict(shard_mode="explicit", devices=2)),
        ("ministral", dict(shard_mode="explicit", devices=2)),
        ("ministral3", dict(shard_mode="explicit", devices=2)),
    ],
)
def test_the_patches_hold_on_maxtexts_other_paths(models, tmp_path, name, flags):
    ids = TOKENS * flags.get("devices", 1)
    logits = launcher_logits(arguments(models(name), tmp_path), ids, **flags)
    assert gap(logits, stock_transformers.logits(models(name), ids)) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_stock_maxtext_computes_gets_none_of_them(tiny, tmp_path, family):
    args = arguments(tiny(family), tmp_path, "--dry-run")
    assert only_stock(args) == args


def test_stock_maxtext_rejects_them(models, tmp_path):
    with pytest.raises(ChildProcessError, match="ValueError: 'tensorferry' not in"):
        stock_maxtext.logits(arguments(models("llama3.2"), tmp_path), TOKENS)


@pytest.mark.full
@pytest.mark.parametrize(
    ("config", "tolerance"),
    [
        (changed("llama2", hidden_act="gelu"), 3 * TOLERANCE),
        (changed("llama2", hidden_act="mish"), TOLERANCE),
        (changed("deepseek3", rms_norm_eps=1e-5), TOLERANCE),
    ],
    ids=["gelu", "mish", "latent-epsilon"],
)
def test_what_counts_as_exact_runs_in_stock_maxtext(tmp_path, config, tolerance):
    model = stock_transformers.make_model(tmp_path / "hf", config)
    logits = stock_maxtext.logits(arguments(model, tmp_path), TOKENS)
    assert gap(logits, stock_transformers.logits(model, TOKENS)) < tolerance


@forked
def decoded_logits(args, prompt, count):
    """The logits of each step of MaxText's greedy decoding, and the tokens that it chose."""
    launch()
    # Without JetStream, MaxText returns the tokens in a stand-in that JAX does not know.
    jax.tree_util.register_pytree_node(
        maxengine.engine_api.ResultTokens, lambda _: ((), None), lambda *_: None
    )
    flags = dict(max_prefill_predict_length=16, max_target_length=32, mla_naive_kvcache=False)
    engine = maxengine.MaxEngine(
        pyconfig.initialize(stock_maxtext.command_line(args, **stock_maxtext.FLOAT32 | flags))
    )
    key = jax.random.PRNGKey(0)
    params = engine.load_params(key)
    padded = np.array(prompt + [0] * (16 - len(prompt)), np.int32)
    prefix, _ = engine.prefill(params=params, padded_tokens=padded, true_length=len(prompt), rng=key)
    state = engine.insert(prefix, engine.init_decode_state(key), slot=0)
    tokens, logits = [], []
    for _ in range(count):
        tokens.append(int(state["tokens"][0, 0]))
        state, _ = engine.generate(params, state, rng=key)
        logits.append(np.asarray(state["logits"][0, 0]))
    return np.stack(logits), tokens


@pytest.mark.full
@pytest.mark.parametrize("layout", ["scanned", "unscanned"])
@pytest.mark.parametrize(
    "name", ["llama3.2", "mistral-v0.1", "ministral", "ministral3", "olmo3", "deepseek2-236b"]
)
def test_decoding_meets_them_past_the_window(models, tmp_path, name, layout):
    prompt = TOKENS[0][:11]
    logits, tokens = decoded_logits(arguments(models(name), tmp_path, "--layout", layout), prompt, 12)
    expected = stock_transformers.logits(models(name), [prompt + tokens])[0, len(prompt) :]
    assert gap(logits, expected) < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("extra", [{}, dict(gradient_accumulation_steps=2)], ids=["plain", "accumulated"])
def test_windows_that_alternate_train_alike_in_both_layouts_and_resume(models, grain, tmp_path, extra):
    flags = (
        stock_maxtext.parse(arguments(models("ministral"), tmp_path)) | grain | extra | stock_maxtext.FLOAT32
    )
    unscanned = launched.run(
        launched.TRAIN, tmp_path / "unscanned", steps=4, **flags | dict(scan_layers=False)
    )
    first = launched.run(launched.TRAIN, tmp_path / "scanned", steps=3, **flags)
    resumed = launched.run(launched.TRAIN, tmp_path / "scanned", steps=4, **flags)
    assert first.losses | resumed.losses == pytest.approx(unscanned.losses, abs=1e-4)
    assert not any("slides" in name for name in cli.digests(resumed.checkpoints / "3"))
    stock = {key: value for key, value in flags.items() if not key.startswith("tensorferry.")}
    without = launched.run(launched.TRAIN, tmp_path / "stock", ours=False, steps=1, **stock)
    assert without.losses[0] != pytest.approx(first.losses[0], abs=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("entry", [launched.TRAIN, launched.SFT], ids=["train", "sft"])
def test_lora_adapts_scanned_layers_whose_windows_alternate(models, grain, tmp_path, entry):
    flags = stock_maxtext.parse(arguments(models("ministral"), tmp_path)) | grain | stock_maxtext.FLOAT32
    flags |= dict(use_sft=False, steps=3)
    lora = {"lora.enable_lora": True, "lora.lora_rank": 4, "lora.lora_alpha": 8}
    adapted = launched.run(entry, tmp_path / "adapted", **flags | lora)
    frozen = launched.run(entry, tmp_path / "frozen", **flags | dict(scan_layers=False, learning_rate=0))
    losses, unchanged = list(adapted.losses.values()), list(frozen.losses.values())
    assert losses[0] == pytest.approx(unchanged[0], abs=1e-4)
    assert losses[-1] != pytest.approx(unchanged[-1], abs=1e-4)


@forked
def taken(*command_lines):
    """What the launcher has taken once it has made a config of each line."""
    launch()
    for line in command_lines:
        pyconfig.initialize(stock_maxtext.command_line(line.split()))
    return dotted({"tensorferry": _plan.latest().settings})


def test_the_arguments_are_known_by_their_full_names():
    line = "tensorferry.rope.factor=32 tensorferry.query_scale=null tensorferry.sliding_layers=[0,1]"
    line += " tensorferry.rope.rope_type=linear"
    assert taken(line, line) == {
        "tensorferry.rope.factor": 32,
        "tensorferry.rope.rope_type": "linear",
        "tensorferry.sliding_layers": [0, 1],
    }


@pytest.mark.full
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["tensorferry.rope.factr=2"], "did you mean tensorferry.rope.factor"),
        (["tensorferry=1"], "no argument tensorferry\n"),
        (["tensorferry.query_scale=big"], "must be a number above 0"),
        (["tensorferry.rope.factor=2"], "lack tensorferry.rope.rope_type"),
        (
            ["tensorferry.swiglu_alpha=1"],
            "decoder_block=llama2, MaxText would ignore tensorferry.swiglu_alpha",
        ),
        (
            ["tensorferry.sliding_layers=all use_ragged_attention=true"],
            "use_ragged_attention=True, MaxText would",
        ),
        (["tensorferry.query_scale=2 attention=vllm_rpa"], "attention=vllm_rpa, MaxText would"),
        (["tensorferry.query_scale=2", ""], "a process of its own"),
    ],
)
def test_an_argument_that_cannot_apply_stops_the_launcher(monkeypatch, lines, message):
    monkeypatch.delitem(stock_maxtext.LOCAL, "attention")
    with pytest.raises(ChildProcessError, match=message):
        taken(*lines)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("ministral", {"tensorferry.sliding_layers": "[0,1]"}, "2 entries, and the model has 6 layers"),
        full("ministral", dict(prefetch_fsdp_weights=True), "scan_layers=false"),
        full("mistral-v0.1", dict(sliding_window_size=0), "needs the window's size"),
        full("llama-fractional-theta", dict(rope_max_timescale=10000), "a rotary base of 10000"),
        full(
            "llama-dynamic", {"tensorferry.rope.original_max_position_embeddings": 8}, "max_target_length=8"
        ),
    ],
)
def test_a_model_that_the_patch_does_not_fit_stops_it(models, tmp_path, name, flags, message):
    with pytest.raises(ChildProcessError, match=message):
        launcher_logits(arguments(models(name), tmp_path), TOKENS, **flags)
