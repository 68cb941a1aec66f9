"""Tunix's own Llama 3, Qwen3 and Gemma 3, against Tunix, transformers and PEFT."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import tensorferry
from support import cli, stock_peft, stock_transformers, stock_tunix
from support.families import TOKENS
from support.forked import forked
from support.logits import assert_close
from support.weights import assert_same_weights, digests, edited, read_config, read_weights, write_model

full = functools.partial(pytest.param, marks=pytest.mark.full)
# Tunix gives every Llama this rotary embedding.
AS_IN_TUNIX = dict(rope_theta=1e6, rope_scaling=None)
MODELS = {
    "llama": ("llama3.1", dict(num_hidden_layers=2, **AS_IN_TUNIX)),
    "llama-tied": ("llama3.1-tied", dict(num_hidden_layers=2, **AS_IN_TUNIX)),
    "llama-scaled": ("llama3.1", dict(num_hidden_layers=2)),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3-moe", {}),
    "gemma3": ("gemma3", dict(num_hidden_layers=6)),
    "gemma3-qkv": ("gemma3", dict(num_hidden_layers=6, num_key_value_heads=6)),
    "gemma3-vision": ("gemma3-vision", {}),
}


@pytest.fixture(scope="module")
def model(tiny):
    return lambda name: tiny(MODELS[name][0], **MODELS[name][1])


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """trained(name) is a run of Tunix's with random weights, and their logits."""

    @functools.cache
    def make(name):
        run = tmp_path_factory.mktemp(name) / "run"
        return run, stock_tunix.make_checkpoint(model(name), run)

    return make


@pytest.fixture(scope="module")
def adapted(model, tmp_path_factory):
    """adapted(name) is the folder of make_adapter's runs, and the logits with the adapter."""

    @functools.cache
    def make(name, **rule):
        runs = tmp_path_factory.mktemp(name)
        return runs, stock_tunix.make_adapter(model(name), runs, **rule)

    return make


def tower_flag(name):
    return ["--multimodal"] * ("vision" in name)


@pytest.mark.parametrize(
    "name", [name if name in ("qwen3", "llama-scaled") else full(name) for name in MODELS]
)
def test_an_export_gives_tunixs_logits(name, model, trained, tmp_path):
    run, expected = trained(name)
    report = cli.convert(run, tmp_path / "hf", "--config", model(name), *tower_flag(name))
    assert report["to"] == "hf"
    assert bool(report["warnings"]) == (name == "llama-scaled")
    assert_close(stock_transformers.logits(tmp_path / "hf", TOKENS), expected)
    assert cli.report("diff", run, tmp_path / "hf")["equal"]
    assert cli.report("check", run, "--against", model(name))["ok"]


@pytest.mark.parametrize("name", [name if name == "qwen3" else full(name) for name in MODELS])
def test_tunix_loads_an_import_and_it_comes_back_bit_for_bit(name, model, tmp_path):
    report = cli.convert(
        model(name), tmp_path / "wide", "--to", "tunix", "--dtype", "float32", *tower_flag(name)
    )
    assert (report["to"], report["destination"]) == ("tunix", str(tmp_path / "wide/0/model_params"))
    assert bool(report["warnings"]) == (name == "llama-scaled")
    ours, theirs = stock_tunix.restored_arrays(model(name), tmp_path / "wide")
    assert digests(ours) == digests(theirs)

    cli.convert(model(name), tmp_path / "tunix", "--to", "tunix", *tower_flag(name))
    assert not cli.convert(tmp_path / "tunix", tmp_path / "back")["warnings"]
    assert_same_weights(tmp_path / "back", model(name))
    assert read_config(tmp_path / "back") == read_config(model(name))
    cli.convert(model(name), tmp_path / "tunix", "--to", "tunix", "--overwrite")


def test_allow_inexact_keeps_the_config_that_tunix_did_not_follow(model, trained, tmp_path):
    base = model("llama-scaled")
    report = cli.convert(trained("llama-scaled")[0], tmp_path / "hf", "--config", base, "--allow", "inexact")
    assert "rotary base of 1000000" in report["warnings"][0]
    assert read_config(tmp_path / "hf")["rope_scaling"] == read_config(base)["rope_scaling"]


@pytest.mark.full
def test_tunixs_rotary_base_replaces_the_rope_parameters_of_transformers_5(model, trained, tmp_path):
    run, expected = trained("llama-scaled")
    config = write_model(
        tmp_path / "new", stock_transformers.respelled_config(model("llama-scaled")), {"a": np.ones(1)}
    )
    assert read_config(config)["rope_parameters"]["rope_type"] == "llama3"
    cli.convert(run, tmp_path / "hf", "--config", config / "config.json")
    assert_close(stock_transformers.logits(tmp_path / "hf", TOKENS), expected)


@pytest.mark.parametrize("name", ["llama-scaled", full("gemma3")])
def test_it_goes_to_maxtext_and_runs(name, model, trained, tmp_path):
    run, _ = trained(name)
    cli.convert(run, tmp_path / "hf", "--config", model(name))
    direct = cli.convert(run, tmp_path / "direct", "--config", model(name), "--to", "maxtext")
    assert cli.imported(tmp_path / "hf", tmp_path / "by-hf") == cli.digests(tmp_path / "direct")
    assert "rope_max_timescale=1000000" in direct["maxtext_args"]
    assert cli.report("diff", run, tmp_path / "direct")["equal"]
    cli.convert(tmp_path / "direct", tmp_path / "again", "--to", "tunix")
    assert cli.report("diff", run, tmp_path / "again", "--atol", "1e-6")["equal"]
    assert cli.report("verify", run, "--config", tmp_path / "hf", "--against", tmp_path / "hf")["ok"]


def test_a_misfit_is_told_in_tunixs_names(model, trained, tiny, tmp_path):
    run, _ = trained("qwen3")
    deeper = edited(model("qwen3"), tmp_path / "deeper", num_hidden_layers=4)
    assert "layers/3/attn/q_proj/w" in cli.refusal(run, tmp_path / "out", "--config", deeper)
    missing = cli.report("check", run, "--against", deeper, status=1)["missing"]
    assert {each["name"].split("/")[1] for each in missing} == {"3"}
    assert "--config" in cli.refusal(run, tmp_path / "out")
    assert "mistral has no names for Tunix" in cli.refusal(tiny("mistral"), tmp_path / "out", "--to", "tunix")
    assert "the gemma library" in cli.refusal(model("qwen3"), tmp_path / "out", "--to", "gemma")
    assert "one layout" in cli.refusal(
        model("qwen3"), tmp_path / "out", "--to", "tunix", "--layout", "scanned"
    )


def test_a_plain_copy_keeps_the_tree(trained, tmp_path):
    run, _ = trained("qwen3")
    cli.convert(run, tmp_path / "copy", "--to", "orbax")
    assert cli.digests(tmp_path / "copy") == cli.digests(run)


@pytest.mark.parametrize("name", ["gemma3", *map(full, ["llama", "llama-scaled", "qwen3", "gemma3-qkv"])])
def test_an_adapter_is_merged_into_any_base(name, model, adapted, tmp_path):
    runs, expected = adapted(name)
    flags = (
        "--to",
        "hf",
        "--lora-alpha",
        "6",
        "--dtype",
        "float32",
        "--config",
        model(name),
        *tower_flag(name),
    )
    cli.convert(model(name), tmp_path / "hf", "--adapter", runs / "adapter", *flags)
    assert_close(stock_transformers.logits(tmp_path / "hf", TOKENS), expected)
    cli.convert(model(name), tmp_path / "maxtext", *tower_flag(name))
    sources = dict(
        both=[runs / "both"],
        tunix=[runs / "base", "--adapter", runs / "adapter"],
        maxtext=[tmp_path / "maxtext", "--adapter", runs / "adapter"],
    )
    for kind, (source, *more) in sources.items():
        cli.convert(source, tmp_path / f"from-{kind}", *more, *flags)
        assert cli.report("diff", tmp_path / "hf", tmp_path / f"from-{kind}", "--atol", "1e-5")["equal"], kind
        assert read_config(tmp_path / f"from-{kind}").get("rope_theta") == read_config(tmp_path / "hf").get(
            "rope_theta"
        )


@pytest.mark.parametrize("name", ["gemma3", *map(full, ["llama", "qwen3", "gemma3-qkv"])])
def test_an_adapter_goes_to_peft_and_back(name, model, adapted, tmp_path):
    runs, expected = adapted(name)
    assert cli.report("inspect", runs / "adapter")["adapter"]["form"] == "tunix"
    assert cli.report("check", runs / "adapter", "--against", model(name))["ok"]
    assert "--lora-alpha" in cli.refusal(runs / "adapter", tmp_path / "peft", "--config", model(name))
    cli.convert(runs / "adapter", tmp_path / "peft", "--config", model(name), "--lora-alpha", "6")
    assert_close(stock_peft.logits(model(name), tmp_path / "peft", TOKENS), expected)
    assert cli.report("diff", runs / "adapter", tmp_path / "peft")["equal"]
    cli.convert(tmp_path / "peft", tmp_path / "back", "--to", "tunix")
    assert cli.digests(tmp_path / "back") == cli.digests(runs / "adapter")

    flags = ("--config", model(name), "--lora-alpha", "6", "--to", "maxtext")
    cli.convert(runs / "adapter", tmp_path / "direct", *flags)
    assert cli.imported(tmp_path / "peft", tmp_path / "by-peft") == cli.digests(tmp_path / "direct")


@pytest.mark.full
def test_peft_cannot_hold_an_adapter_that_tunix_trained_with_another_rotary_base(model, adapted, tmp_path):
    flags = ("--config", model("llama-scaled"), "--lora-alpha", "6")
    adapter = adapted("llama-scaled")[0] / "adapter"
    assert "rotary base of 1000000" in cli.refusal(adapter, tmp_path / "peft", *flags)
    assert "rotary base of 1000000" in cli.refusal(adapter, tmp_path / "out", *flags, "--to", "maxtext")
    assert cli.convert(adapter, tmp_path / "peft", *flags, "--allow", "inexact")["warnings"]


@pytest.mark.full
@pytest.mark.parametrize(("name", "rank"), [("qwen3", 4), ("gemma3", 8), ("gemma3-qkv", 12)])
def test_tunix_loads_an_adapter_of_pefts(name, rank, model, tmp_path):
    """Where keys and values are one weight, their ranks add up."""
    expected = stock_peft.make_adapter(model(name), tmp_path / "peft", TOKENS)
    notes = cli.convert(tmp_path / "peft", tmp_path / "run", "--to", "tunix", "--config", model(name))[
        "notes"
    ]
    (note,) = (note for note in notes if "qwix" in note)
    assert f"rank={rank}, alpha={2 * rank} " in note
    rule = dict(rank=rank, alpha=2.0 * rank, module_path=note.split("'")[1])
    assert_close(stock_tunix.logits_with_adapter(model(name), tmp_path / "run", **rule), expected)
    flags = ("--to", "hf", "--adapter", tmp_path / "peft", "--dtype", "float32")
    cli.convert(model(name), tmp_path / "base", "--to", "tunix")
    cli.convert(tmp_path / "base", tmp_path / "merged", *flags)
    assert_close(stock_transformers.logits(tmp_path / "merged", TOKENS), expected)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "qtype", "tile"), [("llama", "nf4", 4), ("llama", "int4", None), ("gemma3", "int4", 2)]
)
def test_a_qlora_adapter_is_merged_onto_the_base_as_qwix_quantized_it(
    name, qtype, tile, model, adapted, tmp_path
):
    runs, expected = adapted(name, weight_qtype=qtype, tile_size=tile)
    flags = ("--to", "hf", "--lora-alpha", "6", "--dtype", "float32", "--config", model(name))
    flags += ("--quantize", f"{qtype}:{tile}" if tile else qtype)
    for kind, base in dict(hf=model(name), tunix=runs / "base").items():
        cli.convert(base, tmp_path / kind, "--adapter", runs / "adapter", *flags)
        assert_close(stock_transformers.logits(tmp_path / kind, TOKENS), expected)
    if qtype != "nf4":
        assert "quantized" in cli.refusal(runs / "both", tmp_path / "out", *flags)


@forked
def restored(folder, source, **options):
    model = stock_tunix.random_model(folder)
    nnx.update(model, tensorferry.restore(source, nnx.state(model), **options))
    return stock_tunix.arrays_of(model), stock_tunix.arrays_of(stock_tunix.loaded_model(folder))


@pytest.mark.parametrize("name", [name if name == "gemma3-vision" else full(name) for name in MODELS])
def test_a_model_is_restored_from_a_hugging_face_folder(name, model):
    ours, theirs = restored(model(name), model(name))
    assert digests(ours) == digests(theirs)


@pytest.mark.full
def test_a_model_is_restored_from_maxtexts_checkpoint_and_the_gemma_librarys(model, tmp_path):
    for name, to in (("qwen3", "maxtext"), ("gemma3", "gemma")):
        cli.convert(model(name), tmp_path / to, "--to", to)
        ours, theirs = restored(model(name), tmp_path / to)
        assert digests(ours) == digests(theirs)


@forked
def export_live(folder, out):
    model = stock_tunix.random_model(folder)
    tensorferry.convert(nnx.state(model), out, config=folder)
    return dict(tensorferry.hf_weights(nnx.state(model), config=folder))


def test_a_live_model_is_exported_like_its_checkpoint(model, trained, tmp_path):
    yielded = export_live(model("qwen3"), tmp_path / "live")
    cli.convert(trained("qwen3")[0], tmp_path / "saved", "--config", model("qwen3"))
    assert_same_weights(tmp_path / "live", tmp_path / "saved")
    assert digests(yielded) == digests(read_weights(tmp_path / "saved"))


@forked
def export_beside_its_base(folder):
    rule = stock_tunix.lora_rule()
    tree = dict(actor=stock_tunix.with_lora(stock_tunix.random_model(folder), rule))
    tensorferry.hf_weights(tree | dict(model=stock_tunix.random_model(folder)), config=folder, lora=rule)


@pytest.mark.full
def test_a_base_under_the_usual_name_does_not_pass_for_the_adapted_model(model):
    with pytest.raises(ChildProcessError, match="2 models"):
        export_beside_its_base(model("qwen3"))


def test_a_target_that_asks_for_the_reference_model_gets_no_other(trained, tmp_path):
    policy = tensorferry.restore(trained("qwen3")[0])
    reference = jax.tree.map(np.negative, policy)
    tensorferry.save(tmp_path / "state", dict(policy=policy, reference=reference))
    blank = jax.tree.map(np.zeros_like, policy)
    restored = tensorferry.restore(tmp_path / "state", dict(reference=blank), partial=True)
    jax.tree.map(np.testing.assert_array_equal, restored["reference"], reference)
    with pytest.raises(tensorferry.MismatchError):
        tensorferry.restore(tmp_path / "state", dict(average=blank))


@forked
def restored_with_lora(folder, adapter):
    """The logits with the base alone, and then with a PEFT adapter."""
    rule = stock_tunix.lora_rule(rank=4, alpha=8.0)
    model = stock_tunix.with_lora(stock_tunix.random_model(folder), rule)
    nnx.update(model, tensorferry.restore(folder, nnx.state(model)))
    base = stock_tunix.logits_of(model)
    loaded = tensorferry.load_state(nnx.state(model), hf_path=folder, adapter_path=adapter, lora=rule)
    factors = tensorferry.restore(adapter, nnx.state(model, nnx.LoRAParam), config=folder)
    nnx.update(model, loaded.state)
    with_adapter = stock_tunix.logits_of(model)
    nnx.update(model, factors)
    np.testing.assert_array_equal(stock_tunix.logits_of(model), with_adapter)
    return base, with_adapter


@pytest.mark.full
def test_a_model_with_lora_is_restored_from_hugging_face_folders(model, tmp_path):
    expected = stock_peft.make_adapter(model("qwen3"), tmp_path / "peft", TOKENS)
    base, with_adapter = restored_with_lora(model("qwen3"), tmp_path / "peft")
    assert_close(base, stock_transformers.logits(model("qwen3"), TOKENS))
    assert_close(with_adapter, expected)


@forked
def train_with_our_manager(folder, run, **fields):
    rule = stock_tunix.lora_rule(**fields)
    model = stock_tunix.with_lora(stock_tunix.random_model(folder), rule)
    loaded = tensorferry.load_state(nnx.state(model), hf_path=folder, lora=rule)
    nnx.update(model, loaded.state)
    stock_tunix.randomize(model, nnx.LoRAParam, 0.1)
    with tensorferry.CheckpointManager(run) as manager:
        manager.save(1, nnx.state(model), lora=loaded.lora)
    return stock_tunix.logits_of(model)


@pytest.mark.full
@pytest.mark.parametrize(("name", "rule"), [("qwen3", {}), ("gemma3", dict(weight_qtype="nf4", tile_size=2))])
def test_our_managers_adapter_knows_its_alpha_and_its_base(name, rule, model, tmp_path):
    expected = train_with_our_manager(model(name), tmp_path / "run", **rule)
    flags = ("--adapter", tmp_path / "run", "--to", "hf", "--dtype", "float32")
    cli.convert(model(name), tmp_path / "merged", *flags)
    assert_close(stock_transformers.logits(tmp_path / "merged", TOKENS), expected)

    def change(weights):
        weights["model.layers.1.self_attn.v_proj.weight"][0, 0] += 1

    other = edited(model(name), tmp_path / "other", change)
    for to in ("maxtext", "tunix"):
        cli.convert(model(name), tmp_path / to, "--to", to)
        cli.convert(tmp_path / to, tmp_path / f"merged-{to}", *flags)
        cli.convert(other, tmp_path / f"other-{to}", "--to", to)
    for base in (other, tmp_path / "other-maxtext", tmp_path / "other-tunix"):
        assert "trained on other weights" in cli.refusal(base, tmp_path / "out", *flags)
